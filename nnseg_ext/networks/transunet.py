"""TransUNet (Chen et al., 2021): a ResNet, a vision transformer on that, and a convolutional decoder."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from timm.layers import GroupNormAct, StdConv2dSame, resample_abs_pos_embed
from timm.models.resnetv2 import ResNetV2
from timm.models.vision_transformer import Block
from torch import nn
from torch.nn import functional

from nnseg_ext.networks.head import Head

TOKEN_SIZE = 16
PUBLISHED_WIDTH, LAYERS, HEADS = 96, 12, 12


def _convolution(channels: int, out: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(channels, out, 3, padding=1, bias=False), nn.BatchNorm2d(out), nn.ReLU(True)
    )


class TransUNet(nn.Module):
    """(batch, channel, *size) to logits of that size. At width 96 the encoder is R50 + ViT-B/16."""

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        size: Sequence[int] = (224, 224),
        width: int = PUBLISHED_WIDTH,
        deep_supervision: bool = False,
    ) -> None:
        super().__init__()
        scale, hidden = width / PUBLISHED_WIDTH, 8 * width
        self.resnet = ResNetV2(
            [3, 4, 9],
            num_classes=0,
            in_chans=input_channels,
            global_pool="",
            width_factor=scale,  # type: ignore[arg-type]
            stem_type="same",
            preact=False,
            conv_layer=partial(StdConv2dSame, eps=1e-8),
            norm_layer=partial(GroupNormAct, num_groups=32 if width % PUBLISHED_WIDTH == 0 else 4),
        )
        stem, *stages = (cast(int, level["num_chs"]) for level in self.resnet.feature_info)
        self.grid = [edge // TOKEN_SIZE for edge in size]
        self.embed = nn.Conv2d(stages[-1], hidden, 1)
        self.positions = nn.Parameter(0.02 * torch.randn(1, self.grid[0] * self.grid[1], hidden))
        norm: Any = partial(nn.LayerNorm, eps=1e-6)
        self.blocks = nn.Sequential(
            *(Block(hidden, HEADS, qkv_bias=True, norm_layer=norm) for _ in range(LAYERS))
        )
        self.norm = norm(hidden)

        widths = [max(round(each * scale), 8) for each in (512, 256, 128, 64, 16)]
        self.bottom = _convolution(hidden, widths[0])
        self.levels = nn.ModuleList(
            nn.Sequential(_convolution(below + skip, own), _convolution(own, own))
            for below, skip, own in zip(widths, (stages[1], stages[0], stem, 0), widths[1:], strict=False)
        )
        self.head = Head(nn.Conv2d(widths[-1], num_classes, 3, padding=1))

    def forward(self, slices: torch.Tensor) -> torch.Tensor:
        *convolutions, pool = self.resnet.stem.children()
        features = slices
        for layer in convolutions:
            features = layer(features)
        skips = [features]
        features = pool(features)
        for stage in self.resnet.stages:
            skips.append(features := stage(features))
        tokens = self.embed(skips.pop()).flatten(2).mT + self.positions
        features = self.bottom(self.norm(self.blocks(tokens)).mT.unflatten(2, self.grid))
        for level in self.levels:
            features = functional.interpolate(features, scale_factor=2, mode="bilinear")
            features = level(torch.cat([features, skips.pop()], dim=1) if skips else features)
        return self.head(features)

    def start_from_imagenet(self, hybrid: Any) -> None:
        self.resnet.load_state_dict(hybrid.patch_embed.backbone.state_dict())
        self.embed.load_state_dict(hybrid.patch_embed.proj.state_dict())
        self.blocks.load_state_dict(hybrid.blocks.state_dict())
        self.norm.load_state_dict(hybrid.norm.state_dict())
        self.positions.data.copy_(resample_abs_pos_embed(hybrid.pos_embed.data[:, 1:], self.grid, None, 0))
