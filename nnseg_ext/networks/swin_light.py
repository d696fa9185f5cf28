"""A Swin U-Net with all of Swin-T as its encoder, and a thin convolutional decoder.

Swin-Unet drops four of Swin-T's trained blocks, and spends half its time in a decoder that a few slices
cannot train.
"""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from nnseg_ext.networks.swin_unet import HEADS, TOKEN_SIZE, SwinEncoder, SwinUNet

DEPTHS = (2, 2, 6, 2)
NORM_GROUPS = 4


class LightDecoder(nn.Module):
    starts_untrained = True
    """So the optimiser gives it a higher rate than the encoder."""

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        own = NORM_GROUPS * max(width // 6, 4)
        widths = [width * 2**level for level in range(len(HEADS))]
        self.sides = nn.ModuleList(nn.Sequential(nn.LayerNorm(each), nn.Linear(each, own)) for each in widths)
        self.levels = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(own, own, 3, padding=1, bias=False), nn.GroupNorm(NORM_GROUPS, own), nn.ReLU()
            )
            for _ in widths[1:]
        )
        self.seg_layers = nn.ModuleList([nn.Conv2d(own, classes, 1)])

    def forward(self, skips: list[torch.Tensor]) -> torch.Tensor:
        sides = [side(tokens).permute(0, 3, 1, 2) for side, tokens in zip(self.sides, skips, strict=True)]
        features = sides.pop()
        for level in self.levels:
            features = level(sides.pop() + functional.interpolate(features, scale_factor=2))
        logits = self.seg_layers[0](features).float()
        return functional.interpolate(logits, scale_factor=TOKEN_SIZE, mode="bilinear")


class LightSwinUNet(SwinUNet):
    def parts(
        self, channels: int, classes: int, width: int, size: Sequence[int], window: int, drop_path: float
    ) -> tuple[SwinEncoder, nn.Module]:
        return SwinEncoder(channels, width, size, window, drop_path, DEPTHS), LightDecoder(classes, width)
