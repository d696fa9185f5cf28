"""The original 3D U-Net (Cicek et al., 2016), whose output is smaller than its input."""

import torch
from torch import nn
from torch.nn import functional

POOLINGS = 3
# Voxels lost on each side: a 132-voxel edge gives 44.
HALO = 44
# The edges for which every pooling meets an even size, and some output remains.
EDGES = range(2 * HALO + 4, 1024, 2**POOLINGS)


def _convolutions(channels: int, middle: int, out: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv3d(channels, middle, 3, bias=False),
        nn.BatchNorm3d(middle),
        nn.ReLU(inplace=True),
        nn.Conv3d(middle, out, 3, bias=False),
        nn.BatchNorm3d(out),
        nn.ReLU(inplace=True),
    )


class UnpaddedDecoder(nn.Module):
    def __init__(self, classes: int, widths: list[int]) -> None:
        super().__init__()
        self.upsamplings = nn.ModuleList(nn.ConvTranspose3d(2 * w, 2 * w, 2, stride=2) for w in widths)
        self.levels = nn.ModuleList(_convolutions(3 * w, w, w) for w in widths)
        self.seg_layers = nn.ModuleList([nn.Conv3d(widths[0], classes, 1)])

    def forward(self, skips: list[torch.Tensor]) -> torch.Tensor:
        features = skips[-1]
        for level in reversed(range(POOLINGS)):
            features = self.upsamplings[level](features)
            trim = [(a - b) // 2 for a, b in zip(features.shape[2:], skips[level].shape[2:], strict=True)]
            skip = functional.pad(skips[level], [side for edge in trim[::-1] for side in (edge, edge)])
            features = self.levels[level](torch.cat([features, skip], dim=1))
        return self.seg_layers[0](features)


class UnpaddedUNet(nn.Module):
    """(batch, channel, z, y, x) to the logits of the centre, `HALO` voxels in from each side."""

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        width: int = 32,
        dropout: float = 0.5,
        deep_supervision: bool = False,
    ) -> None:
        super().__init__()
        widths = [2 * width * 2**level for level in range(POOLINGS + 1)]
        self.encoder = nn.ModuleList(
            _convolutions(channels, out // 2, out)
            for channels, out in zip([input_channels, *widths], widths, strict=False)
        )
        self.dropout = nn.Dropout(dropout)
        self.decoder = UnpaddedDecoder(num_classes, widths[:-1])

    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        skips: list[torch.Tensor] = []
        for level in self.encoder:
            skips.append(level(functional.max_pool3d(skips[-1], 2) if skips else tiles))
        return self.decoder([*skips[:-1], self.dropout(skips[-1])])
