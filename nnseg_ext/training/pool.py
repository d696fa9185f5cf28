"""The cases that patches are cut from."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from nnseg_ext.planning.case_store import StoredCase

HOST_BYTES = 2**30
# Of a GPU's memory, for each pool. The planner keeps the networks within 8 GB.
GPU_SHARE, NETWORK_BYTES = 0.35, 10 * 2**30


@dataclass
class Pool:
    """All cases stay on the device if they fit. Otherwise each patch is read from nnU-Net's files."""

    names: Sequence[str]
    load: Callable[[str], StoredCase]
    device: torch.device
    undecided: Mapping[str, np.ndarray] = field(default_factory=dict)
    """That of each case's `Annotation`."""
    _held: dict[str, StoredCase] = field(default_factory=dict)
    _bytes: int = 0

    def case(self, name: str) -> StoredCase:
        if name in self._held:
            return self._held[name]
        case = self.load(name)
        samples = sum(each.nbytes for each in (case.annotated, *case.structures.values()))
        size = 4 * math.prod(case.image.shape) + math.prod(case.labels.shape) + samples
        # Holding a few of a large pool would cost memory and save hardly a read.
        if max(size * len(self.names), self._bytes + size) <= _room(self.device):
            image, labels = (
                torch.from_numpy(each).to(self.device) for each in (case.image[:], case.labels[:])
            )
            case = self._held[name] = replace(case, image=image, labels=labels.to(torch.uint8))
            self._bytes += size
        return case

    def crop(self, source: Any, corner: Sequence[int], size: Sequence[int], fill: int) -> torch.Tensor:
        """A box of a case's image or labels, on the device. It may reach beyond them."""
        inside, padding = [], []
        for first, edge, length in zip(corner, size, source.shape[1:], strict=True):
            inside.append(slice(max(first, 0), min(first + edge, length)))
            padding += [max(first + edge - length, 0), max(-first, 0)]
        part = source[(slice(None), *inside)]
        if isinstance(part, np.ndarray):
            part = torch.from_numpy(part)
            # From pinned memory, the copy overlaps the step that the GPU is still working on.
            part = (part.pin_memory() if self.device.type == "cuda" else part).to(
                self.device, non_blocking=self.device.type == "cuda"
            )
        return functional.pad(part, padding[::-1], value=fill)


def _room(device: torch.device) -> float:
    if device.type != "cuda":
        return HOST_BYTES
    return GPU_SHARE * (torch.cuda.get_device_properties(device).total_memory - NETWORK_BYTES)
