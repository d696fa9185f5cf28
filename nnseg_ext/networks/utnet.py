"""UTNet (Gao et al., 2021): a residual U-Net whose levels attend to a small grid of keys."""

from collections.abc import Sequence

import torch
from timm.layers import RelPosBias
from torch import nn
from torch.nn import functional

from nnseg_ext.networks.head import Head

LEVELS, HEADS, KEY_GRID = 5, 4, 8


class Residual(nn.Module):
    def __init__(self, channels: int, out: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(_activated(channels, out, 3), _activated(out, out, 3))
        self.shortcut = nn.Identity() if channels == out else _activated(channels, out, 1)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.shortcut(features) + self.branch(features)


def _activated(channels: int, out: int, kernel: int) -> nn.Sequential:
    return nn.Sequential(
        nn.BatchNorm2d(channels), nn.ReLU(True), nn.Conv2d(channels, out, kernel, padding="same", bias=False)
    )


def _separable(channels: int, out: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False),
        nn.Conv2d(channels, out, 1, bias=False),
    )


class GridAttention(nn.Module):
    """Each pixel attends to an 8 x 8 summary of the context, so the cost is linear in the pixels."""

    def __init__(self, channels: int, context: int) -> None:
        super().__init__()
        self.queries = nn.Sequential(nn.BatchNorm2d(channels), _separable(channels, channels))
        self.memory = nn.Sequential(nn.BatchNorm2d(context), _separable(context, 2 * channels))
        self.bias = RelPosBias((KEY_GRID, KEY_GRID), HEADS)
        self.out = _separable(channels, channels)
        self.feed_forward = _activated(channels, channels, 1)

    def forward(self, features: torch.Tensor, context: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        summary = functional.interpolate(self.memory(context), (KEY_GRID, KEY_GRID), mode="bilinear")
        queries, keys, values = (
            each.flatten(2).unflatten(1, (HEADS, -1)).mT
            for each in (self.queries(features), *summary.chunk(2, dim=1))
        )
        rows, columns = (
            torch.arange(edge, device=features.device) * KEY_GRID // edge for edge in features.shape[2:]
        )
        bias = self.bias.get_bias()[:, :, (rows[:, None] * KEY_GRID + columns).flatten()]
        attended = functional.scaled_dot_product_attention(queries, keys, values, bias.to(queries.dtype))
        features = residual + self.out(attended.mT.reshape(features.shape))
        return features + self.feed_forward(features)


class UTNet(nn.Module):
    """(batch, channel, h, w), in multiples of 16, to logits of that size."""

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        size: Sequence[int] = (),
        width: int = 32,
        deep_supervision: bool = False,
    ) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(LEVELS)]
        self.top = nn.Sequential(nn.Conv2d(input_channels, width, 3, padding=1), Residual(width, width))
        self.downs = nn.ModuleList(Residual(each, 2 * each) for each in widths[:-1])
        self.self_attentions = nn.ModuleList(GridAttention(each, each) for each in widths[1:])
        self.narrowings = nn.ModuleList(nn.Conv2d(2 * each, each, 1) for each in widths[:-1])
        self.cross_attentions = nn.ModuleList(GridAttention(each, 2 * each) for each in widths[:-1])
        self.ups = nn.ModuleList(Residual(2 * each, each) for each in widths[:-1])
        self.head = Head(nn.Conv2d(width, num_classes, 1))

    def forward(self, slices: torch.Tensor) -> torch.Tensor:
        skips = [self.top(slices)]
        for down, attend in zip(self.downs, self.self_attentions, strict=True):
            features = down(functional.max_pool2d(skips[-1], 2))
            skips.append(attend(features, features, features))
        features = skips.pop()
        for level, skip in reversed(list(enumerate(skips))):
            enlarged = functional.interpolate(
                self.narrowings[level](features), scale_factor=2, mode="bilinear"
            )
            features = self.ups[level](
                torch.cat([self.cross_attentions[level](skip, features, enlarged), skip], dim=1)
            )
        return self.head(features)
