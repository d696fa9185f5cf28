"""The same networks, in the form that the device runs fastest. Their weights keep their names."""

import ctypes
import platform
from functools import cache

import torch
from torch import nn
from torch.nn import functional

from nnseg_ext.networks import devices
from nnseg_ext.networks.winograd import WinogradConv

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
# With fewer channels, torch's batch norm is five times as slow.
VECTOR_CHANNELS = 16
_PRODUCTS = (nn.Linear, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class SampleNorm(nn.Module):
    """Instance norm, as batch norm of each sample alone, which needs no change of memory layout."""

    def __init__(self, original: nn.InstanceNorm2d | nn.InstanceNorm3d) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = original.weight, original.bias, original.eps

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        def normalise(sample: torch.Tensor) -> torch.Tensor:
            return functional.batch_norm(sample, None, None, self.weight, self.bias, True, 0.0, self.eps)

        if features.shape[1] < VECTOR_CHANNELS and features.dtype == torch.float32:
            return self._by_rows(features)
        if len(features) == 1:
            return normalise(features)
        return torch.cat([normalise(sample) for sample in features.split(1)])

    def _by_rows(self, features: torch.Tensor) -> torch.Tensor:
        """On whole rows of voxels with their channels, which fill the processor's vectors."""
        last = features.movedim(1, -1)
        width, channels = last.shape[-2:]

        def mean(rows: torch.Tensor) -> torch.Tensor:
            return rows.mean(dim=1).view(-1, width, channels).mean(dim=1, keepdim=True).repeat(1, 1, width)

        rows = last.reshape(len(last), -1, width * channels)
        rows = rows - mean(rows)
        scale = (mean(rows * rows) + self.eps).rsqrt()
        if self.weight is None:
            return (rows * scale).view(last.shape).movedim(-1, 1)
        rows = torch.addcmul(self.bias.repeat(width), rows, scale * self.weight.repeat(width))
        return rows.view(last.shape).movedim(-1, 1)


def for_training(network: nn.Module, device: torch.device) -> nn.Module:
    if device.type == "cpu":
        reuse_freed_memory()
    return _laid_out(network, device)


def _laid_out(network: nn.Module, device: torch.device) -> nn.Module:
    """A processor's convolutions want channels last, and would else reorder every layer's features."""
    if device.type != "cpu":
        return network.to(device)
    # nnU-Net's networks hold each layer under two names, and both get the replacement.
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.InstanceNorm2d | nn.InstanceNorm3d) and not layer.track_running_stats:
                setattr(parent, name, SampleNorm(layer))
            # Its rounding errors would be too large in bfloat16.
            elif WinogradConv.can_replace(layer) and not devices.low_precision(device):
                setattr(parent, name, WinogradConv(layer))  # type: ignore[arg-type]
        if isinstance(parent, _PRODUCTS) and parent.weight.ndim > 2:
            layout = torch.channels_last if parent.weight.ndim == 4 else torch.channels_last_3d
            parent.weight.data = parent.weight.data.to(memory_format=layout)
    return network


def for_prediction(network: nn.Module, device: torch.device, exact: bool) -> nn.Module:
    if exact:
        return network.to(device).eval()
    if dtype := devices.low_precision(device):
        # Once, where mixed precision would do it for every tile.
        for layer in network.modules():
            if type(layer) in _PRODUCTS:
                layer.to(dtype)
    return _laid_out(network, device).eval()


@cache
def reuse_freed_memory() -> None:
    """glibc gives each large block back to the system, and getting it again takes half a network's time.

    This lasts as long as the process, so only training and the commands ask for it.
    """
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_MAX, 0)
        library.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
