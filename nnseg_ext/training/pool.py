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
# Of a GPU's free memory, for each pool. A stage has three at most.
GPU_SHARE = 0.25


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
    streams: bool = False
    """Whether it has found that its cases do not fit."""

    def case(self, name: str) -> StoredCase:
        if name in self._held:
            return self._held[name]
        case = self.load(name)
        samples = sum(each.nbytes for each in (case.annotated, *case.structures.values()))
        size = 4 * math.prod(case.image.shape) + math.prod(case.labels.shape) + samples
        # Holding a few of a large pool would cost memory and save hardly a read.
        self.streams = self.streams or max(size * len(self.names), self._bytes + size) > _room(
            self.device, self._bytes
        )
        if not self.streams:
            image, labels = (
                torch.from_numpy(each).to(self.device) for each in (case.image[:], case.labels[:])
            )
            case = self._held[name] = replace(case, image=image, labels=labels.to(torch.uint8))
            self._bytes += size
        return case


@dataclass(frozen=True)
class Crop:
    """A box of a case's image or labels, which may reach beyond them."""

    inside: torch.Tensor | np.ndarray
    padding: list[int]

    @classmethod
    def read(cls, source: Any, corner: Sequence[int], size: Sequence[int]) -> "Crop":
        inside, padding = [], []
        for first, edge, length in zip(corner, size, source.shape[1:], strict=True):
            inside.append(slice(max(first, 0), min(first + edge, length)))
            padding += [max(first + edge - length, 0), max(-first, 0)]
        return cls(source[(slice(None), *inside)], padding[::-1])

    def on(self, device: torch.device, fill: int) -> torch.Tensor:
        part, cuda = self.inside, device.type == "cuda"
        if isinstance(part, np.ndarray):
            part = torch.from_numpy(part)
            # From pinned memory, the copy overlaps the step that the GPU is still working on.
            part = (part.pin_memory() if cuda else part).to(device, non_blocking=cuda)
        return functional.pad(part, self.padding, value=fill)


def _room(device: torch.device, held: int) -> float:
    """What is free is asked anew for each case, as the network and other processes take their part."""
    return GPU_SHARE * (torch.cuda.mem_get_info(device)[0] + held) if device.type == "cuda" else HOST_BYTES
