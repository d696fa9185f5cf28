"""A network's weights as a model holds them: in safetensors, and each tensor once."""

import json

import safetensors.torch
import torch

from nnseg_ext.networks.build import Weights

# nnU-Net's networks hold most layers under two or four names.
OTHER_NAMES = "other_names"


def packed(weights: Weights, half: bool = False) -> bytes:
    """With `half`, kernels are rounded to float16, as a GPU rounds them anyway."""
    first: dict[object, str] = {}
    names = {key: first.setdefault((own.data_ptr(), own.shape), key) for key, own in weights.items()}
    tensors = {
        key: own.to(torch.float16 if half and own.ndim > 3 else own.dtype, copy=True).contiguous()
        for key, own in weights.items()
        if names[key] == key
    }
    others = json.dumps({key: name for key, name in names.items() if key != name}).encode()
    return safetensors.torch.save(
        tensors | {OTHER_NAMES: torch.frombuffer(bytearray(others), dtype=torch.uint8)}
    )


def unpacked(content: bytes) -> Weights:
    tensors = safetensors.torch.load(content)
    others = json.loads(tensors.pop(OTHER_NAMES).numpy().tobytes()) if OTHER_NAMES in tensors else {}
    tensors = {key: own.float() if own.is_floating_point() else own for key, own in tensors.items()}
    return tensors | {key: tensors[name] for key, name in others.items()}
