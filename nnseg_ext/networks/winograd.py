"""A 3 x 3 x 3 convolution with half the multiplications, by Winograd's minimal filtering along z.

In float32 a processor's convolutions already run at its peak, so only less arithmetic makes them faster. A
run of m slices takes m + 2 convolutions in 2D, in place of 3 m (Lavin and Gray, 2016). The result is the same
but for rounding. Doing so along y too would lose more in memory traffic than it saves.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight

# By the slices in a run: where the polynomials are evaluated, besides infinity. The first is 1, so that a
# bias added there reaches every slice.
POINTS = {4: (1, 0, -1, 0.5, -2), 6: (1, 0, -1, 2, -2, 0.5, -0.5)}
# With fewer, the transforms take what the convolutions save.
MIN_CHANNELS = 16
# Likewise of a sample's voxels times both numbers of channels, for the instruction sets that were measured.
MIN_PRODUCTS = {"AVX2": 5e6, "AVX512": 2e7}.get(torch.backends.cpu.get_cpu_capability(), math.inf)


class _Transforms(NamedTuple):
    """Each has a row for each point."""

    features: torch.Tensor
    kernel: torch.Tensor
    result: torch.Tensor


class WinogradConv(nn.Module):
    def __init__(self, original: nn.Conv3d) -> None:
        super().__init__()
        self.weight, self.bias = original.weight, original.bias

    @staticmethod
    def can_replace(layer: nn.Module) -> bool:
        return (
            math.isfinite(MIN_PRODUCTS)
            and type(layer) is nn.Conv3d
            and (layer.kernel_size, layer.groups, layer.padding_mode) == ((3, 3, 3), 1, "zeros")
            and layer.stride == layer.dilation == layer.padding == (1, 1, 1)
            and min(layer.in_channels, layer.out_channels) >= MIN_CHANNELS
        )

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        if math.prod(features.shape[1:]) * len(self.weight) < MIN_PRODUCTS:
            return functional.conv3d(features, self.weight, self.bias, padding=1)
        return _Convolution.apply(features, self.weight, self.bias)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        context.save_for_backward(features, weight)
        return _convolve(features, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (features, weight), needed = context.saved_tensors, context.needs_input_grad
        return (
            _convolve(gradient, weight.flip(2, 3, 4).transpose(0, 1), None) if needed[0] else None,
            _weight_gradient(features, weight, gradient) if needed[1] else None,
            gradient.movedim(1, -1).flatten(0, -2).sum(dim=0) if needed[2] else None,
        )


def _convolve(features: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    own = _transforms(features.shape[2])
    kernels = torch.einsum("pz,kczyx->pkyxc", own.kernel, weight).contiguous().movedim(-1, 2)
    pairs = zip(_at_points(features, own.features, 1), kernels, strict=True)
    products = [
        functional.conv2d(planes, kernel, None if point else bias, padding=1).movedim(1, -1).flatten(1)
        for point, (planes, kernel) in enumerate(pairs)
    ]
    result = features.new_empty(len(features), *features.shape[2:], len(weight))
    runs = (run for sample in result.flatten(2) for run in sample.split(own.result.shape[1]))
    for number, run in enumerate(runs):
        torch.mm(own.result.T[: len(run)], torch.stack([each[number] for each in products]), out=run)
    return result.movedim(-1, 1)


def _weight_gradient(features: torch.Tensor, weight: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    own = _transforms(features.shape[2])
    pairs = zip(_at_points(features, own.features, 1), _at_points(gradient, own.result, 0), strict=True)
    kernels = [conv2d_weight(planes, weight[:, :, 0].shape, by, padding=1) for planes, by in pairs]
    return torch.einsum("pz,pkcyx->kczyx", own.kernel, torch.stack(kernels))


def _at_points(volumes: torch.Tensor, transform: torch.Tensor, rim: int) -> torch.Tensor:
    """From (sample, channel, z, y, x) to (point, run, channel, y, x). A run has `rim` slices around it."""
    samples, depth, length = volumes.movedim(1, -1).contiguous(), volumes.shape[2], len(transform) - 2
    starts = [(sample, z - rim) for sample in samples.flatten(2) for z in range(0, depth, length)]
    planes = volumes.new_empty(len(transform), len(starts), *samples.shape[2:])
    for target, (sample, start) in zip(planes.flatten(2).unbind(1), starts, strict=True):
        first, stop = max(start, 0), min(start + transform.shape[1], depth)
        torch.mm(transform[:, first - start : stop - start], sample[first:stop], out=target)
    return planes.movedim(-1, 2)


@cache
@torch.inference_mode(False)
def _transforms(depth: int) -> _Transforms:
    """For the length of run that takes the fewest convolutions."""
    length = min(POINTS, key=lambda length: math.ceil(depth / length) * (length + 2))

    def powers(count: int) -> torch.Tensor:
        finite = torch.vander(torch.tensor(POINTS[length], dtype=torch.float64), count, increasing=True)
        return torch.cat([finite, torch.eye(count)[-1:]])

    return _Transforms(powers(length + 2).inverse().T.float(), powers(3).float(), powers(length).float())
