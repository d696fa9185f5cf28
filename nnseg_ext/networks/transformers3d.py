"""The 3D transformers of the first paper's ablation, from MONAI. Each takes patches of `size`."""

from collections.abc import Sequence

import torch
from monai.networks import nets
from monai.networks.nets.swin_unetr import BasicLayer, PatchMergingV2
from torch import nn

from nnseg_ext.networks.head import Head
from nnseg_ext.networks.swin_unet import BLOCKS_PER_LEVEL, HEADS, TOKEN_SIZE

WINDOW = 4
# UNETR's published transformer is this many times as wide as its finest convolutions.
HIDDEN_PER_WIDTH = 48


class _Headed(nn.Module):
    """A MONAI network, with its last layer under the name that nnU-Net and our optimisers look for."""

    def __init__(self, body: nn.Module, width: int, classes: int) -> None:
        super().__init__()
        body.out = nn.Identity()
        self.body = body
        self.head = Head(nn.Conv3d(width, classes, 1))

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(patches))


class SwinUNETR(_Headed):
    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        size: Sequence[int],
        width: int,
        deep_supervision: bool = False,
    ) -> None:
        super().__init__(nets.SwinUNETR(input_channels, num_classes, feature_size=width), width, num_classes)


class UNETR(_Headed):
    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        size: Sequence[int],
        width: int,
        deep_supervision: bool = False,
    ) -> None:
        hidden = HIDDEN_PER_WIDTH * width
        super().__init__(
            nets.UNETR(input_channels, num_classes, tuple(size), width, hidden, 4 * hidden),
            width,
            num_classes,
        )
        # MONAI gives each block these and never calls them, which distributed training refuses.
        for name, weight in self.named_parameters():
            weight.requires_grad_("cross_attn" not in name)


class _ChannelNorm(nn.LayerNorm):
    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return super().forward(features.movedim(1, -1)).movedim(-1, 1)


def _level(level: int, width: int, merge: bool = False) -> BasicLayer:
    """With `merge`, it only halves the grid."""
    blocks = 0 if merge else BLOCKS_PER_LEVEL
    return BasicLayer(
        width * 2**level,
        blocks,
        HEADS[level],
        (WINDOW,) * 3,
        [0.0] * blocks,
        qkv_bias=True,
        downsample=PatchMergingV2 if merge else None,  # type: ignore[arg-type]
    )


def _expansion(width: int, out: int, factor: int) -> nn.Sequential:
    expand = nn.ConvTranspose3d(width, out, factor, factor, bias=False)
    # Start as plain enlargement, as the 2D network does.
    expand.weight.data[...] = expand.weight.data[..., :1, :1, :1].clone()
    return nn.Sequential(expand, _ChannelNorm(out))


class SwinUNet3D(nn.Module):
    """Swin-Unet with every window, merging and expansion in three dimensions."""

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        size: Sequence[int],
        width: int,
        deep_supervision: bool = False,
    ) -> None:
        super().__init__()
        levels = range(len(HEADS) - 1)
        widths = [width * 2**level for level in levels]
        self.embed = nn.Sequential(
            nn.Conv3d(input_channels, width, TOKEN_SIZE, TOKEN_SIZE), _ChannelNorm(width)
        )
        self.top = _level(0, width)
        self.encoder = nn.ModuleList(
            nn.Sequential(_level(level, width, merge=True), _level(level + 1, width)) for level in levels
        )
        self.expansions = nn.ModuleList(_expansion(2 * each, each, 2) for each in widths)
        self.decoder = nn.ModuleList(
            nn.Sequential(nn.Conv3d(2 * widths[level], widths[level], 1), _level(level, width))
            for level in levels
        )
        self.to_voxels = _expansion(width, width, TOKEN_SIZE)
        self.head = Head(nn.Conv3d(width, num_classes, 1))

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        skips = [self.top(self.embed(patches))]
        for level in self.encoder:
            skips.append(level(skips[-1]))
        features = skips.pop()
        for index, skip in reversed(list(enumerate(skips))):
            features = self.decoder[index](torch.cat([self.expansions[index](features), skip], dim=1))
        return self.head(self.to_voxels(features))
