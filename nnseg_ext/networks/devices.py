"""The device that networks run on, and its fastest safe number format."""

import torch

from nnseg_ext.errors import InputError


def choose_device(name: str | None = None) -> torch.device:
    """`cuda`, `mps` or `cpu`; by default the first of these that is present."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    available = [kind for kind, found in present.items() if found]
    if name is not None and name not in available:
        raise InputError(
            f"The device '{name}' is not present; choose from {', '.join(available)}. "
            "To pick one of several GPUs, set CUDA_VISIBLE_DEVICES."
        )
    return torch.device(name or available[0])


def low_precision(device: torch.device) -> torch.dtype | None:
    """A processor without bfloat16 instructions would emulate them, far slower than float32."""
    if device.type == "cuda":
        return torch.float16
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return None


def mixed_precision(device: torch.device, enabled: bool = True) -> torch.autocast:
    dtype = low_precision(device) if enabled else None
    return torch.autocast(device.type, dtype=dtype, enabled=dtype is not None)
