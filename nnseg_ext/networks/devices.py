"""The device that networks run on, and its fastest safe number format."""

import logging
from contextlib import AbstractContextManager
from functools import cache

import torch
from torch.nn import functional

from nnseg_ext.errors import InputError

log = logging.getLogger(__name__)


def choose_device(name: str | None = None) -> torch.device:
    """`cuda`, `mps` or `cpu`; by default the first of these that is present and, for `mps`, can train."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    available = [kind for kind, found in present.items() if found]
    if name is not None and name not in available:
        raise InputError(
            f"The device '{name}' is not present; choose from {', '.join(available)}. "
            "To pick one of several GPUs, set CUDA_VISIBLE_DEVICES."
        )
    kind = name or available[0]
    if kind == "cpu" or (fault := _fault(kind)) is None:
        return torch.device(kind)
    if kind == "mps" and not name:
        return torch.device("cpu")
    raise InputError(
        f"torch {torch.__version__} cannot work on this {kind} device ({fault}). Install a torch that was "
        "built for it, or add --device cpu."
    )


@cache
def _fault(kind: str) -> str | None:
    """Why the device cannot run the rarer operations that training needs, if it cannot."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            kernel = torch.ones(1, 1, 2, 2, 2, device=kind, requires_grad=True)
            grid = kernel.new_zeros(1, 2, 2, 2, 3)
            patch = functional.grid_sample(kernel.detach(), grid, "nearest", "border", align_corners=False)
            patch = functional.interpolate(patch, scale_factor=2, mode="trilinear")
            functional.conv_transpose3d(functional.conv3d(patch, kernel), kernel).sum().backward()
            if kind == "mps":
                torch.optim.AdamW([kernel], fused=True).step()
            kernel.sum().item()
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[0]
        if kind == "mps":
            log.warning(f"This torch cannot train on the Apple GPU ({cause}).")
        return cause
    return None


def low_precision(device: torch.device) -> torch.dtype | None:
    """A processor without bfloat16 instructions would emulate them, far slower than float32."""
    if device.type == "cuda":
        return torch.float16
    # torch can be held to an older instruction set than the processor's.
    allowed = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return torch.bfloat16 if allowed and torch.cpu._is_avx512_bf16_supported() else None


def full_precision() -> AbstractContextManager[None]:
    """A GPU's float32 convolutions would else round to TF32."""
    cudnn = torch.backends.cudnn
    return cudnn.flags(cudnn.enabled, cudnn.benchmark, deterministic=cudnn.deterministic, allow_tf32=False)


def mixed_precision(device: torch.device, enabled: bool = True) -> torch.autocast:
    dtype = low_precision(device) if enabled else None
    return torch.autocast(device.type, dtype=dtype, enabled=dtype is not None)
