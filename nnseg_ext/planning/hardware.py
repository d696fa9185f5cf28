"""How fast a network trains and predicts on a device."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Protocol

import torch

from nnseg_ext.data.artifacts import remembered
from nnseg_ext.data.files import digest
from nnseg_ext.networks.configuration import Configuration


@dataclass(frozen=True)
class Speed:
    step: float
    """Seconds for one training step."""
    tile: float
    """Seconds to predict one patch."""


class Hardware(Protocol):
    name: str
    is_gpu: bool
    memory_gb: float

    def speed(
        self,
        configuration: Configuration,
        channels: int,
        classes: int,
        stock: bool = False,
        marginal: bool = False,
    ) -> Speed:
        """With `stock`, as nnU-Net's own trainer would run it, and with `marginal`, for undrawn structures.

        Raises `MemoryShortError` if a step does not fit.
        """
        ...


def local_hardware(device: torch.device, patience: float = 0) -> Hardware:
    """It times the training loop's own parts, which lie in a later layer."""
    return resolve_name("nnseg_ext.training.timing:LocalHardware")(device, patience)


@dataclass
class RememberedHardware:
    """Timings vary. With the first of each kept, equal stages get equal plans, now and later."""

    timed: Hardware
    folder: Path
    anywhere: bool = False
    """Whether the first device's timings also serve on another, which otherwise is timed anew."""

    def __post_init__(self) -> None:
        timed = self.timed
        self.folder = self.folder if self.anywhere else self.folder / digest(timed.name)
        self.name, self.is_gpu, self.memory_gb = remembered(
            self.folder / "device", None, lambda: (timed.name, timed.is_gpu, timed.memory_gb)
        )

    @property
    def has_timings(self) -> bool:
        return len(list(self.folder.iterdir())) > 1

    def speed(
        self,
        configuration: Configuration,
        channels: int,
        classes: int,
        stock: bool = False,
        marginal: bool = False,
    ) -> Speed:
        sizes = [configuration.to_json()["architecture"], configuration.patch_size, configuration.batch_size]
        return remembered(
            self.folder / digest([sizes, channels, classes, stock, *[marginal] * marginal]),
            None,
            partial(self.timed.speed, configuration, channels, classes, stock, marginal),
        )
