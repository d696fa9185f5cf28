"""How fast a network trains and predicts on the device, by trying it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import torch
from torch.utils.flop_counter import FlopCounterMode

from nnseg_ext.data.artifacts import remembered
from nnseg_ext.data.files import digest
from nnseg_ext.errors import enough_memory
from nnseg_ext.networks.build import build_network
from nnseg_ext.networks.configuration import Configuration
from nnseg_ext.networks.devices import low_precision, mixed_precision
from nnseg_ext.networks.muon import Muon, is_kernel
from nnseg_ext.networks.speed import for_training

# Cropping, augmentation and the loss, which the trial leaves out.
STEP_OVERHEAD = 1.25
# A CPU is slow to try a step past this, so its time is worked out from a matrix product's.
MAX_CPU_TRIAL_FLOPS = 5e11
CONVOLUTION_EFFICIENCY = 0.6
TRIAL_SECONDS = 0.6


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

    def speed(self, configuration: Configuration, channels: int, classes: int, stock: bool = False) -> Speed:
        """With `stock`, as nnU-Net's own trainer would run it."""
        ...


class LocalHardware:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_gpu = device.type == "cuda"
        self.name, self.memory_gb = f"{device.type}, {torch.get_num_threads()} threads", float("inf")
        if self.is_gpu:
            properties = torch.cuda.get_device_properties(device)
            self.name, self.memory_gb = properties.name, properties.total_memory / 2**30
        self.name += f", {str(low_precision(device) or torch.float32).removeprefix('torch.')}"
        self._known: dict[str, Speed] = {}

    def speed(self, configuration: Configuration, channels: int, classes: int, stock: bool = False) -> Speed:
        shape = (configuration.batch_size, channels, *configuration.patch_size)
        key = repr((configuration.architecture, shape, classes, stock))
        if key not in self._known:
            arguments = configuration, shape, classes, stock and not self.is_gpu
            self._known[key] = self._extrapolate(*arguments) or self._try(*arguments)
        return self._known[key]

    def _extrapolate(
        self, configuration: Configuration, shape: tuple[int, ...], classes: int, plain: bool
    ) -> Speed | None:
        if self.is_gpu:
            return None
        network = build_network(configuration, shape[1], classes).to("meta")
        with torch.device("meta"), FlopCounterMode(display=False) as counter:
            network(torch.empty(shape))
        # The backward pass costs two forward ones.
        if (flops := 3 * counter.get_total_flops()) < MAX_CPU_TRIAL_FLOPS:
            return None
        matrix = torch.ones(2048, 2048, device=self.device)
        with mixed_precision(self.device, not plain):
            rate = 2 * len(matrix) ** 3 / _seconds(lambda: matrix @ matrix)
        step = flops / (rate * CONVOLUTION_EFFICIENCY)
        return Speed(step, step / (3 * shape[0]))

    def _try(self, configuration: Configuration, shape: tuple[int, ...], classes: int, plain: bool) -> Speed:
        network = build_network(configuration, shape[1], classes)
        network = network.to(self.device) if plain else for_training(network, self.device)
        groups = [
            {
                "params": [each for each in network.parameters() if is_kernel(each) == kind],
                "orthogonal": kind and not plain,
            }
            for kind in (False, True)
        ]
        optimizer = Muon(groups, fused=True)
        patches = torch.randn(shape, device=self.device)

        def step() -> torch.Tensor:
            optimizer.zero_grad()
            with mixed_precision(self.device, not plain):
                loss = -network(patches).float().log_softmax(dim=1)[:, 0].mean()
            loss.backward()
            optimizer.step()
            return loss

        with enough_memory(
            f"Batches of shape {shape} on {self.name}", "Free it, or --set a smaller patch, batch or width."
        ):
            seconds = _seconds(step)
        return Speed(seconds * STEP_OVERHEAD, seconds / (3 * shape[0]))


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

    def speed(self, configuration: Configuration, channels: int, classes: int, stock: bool = False) -> Speed:
        sizes = [configuration.to_json()["architecture"], configuration.patch_size, configuration.batch_size]
        return remembered(
            self.folder / digest([sizes, channels, classes, stock]),
            None,
            partial(self.timed.speed, configuration, channels, classes, stock),
        )


def _seconds(work: Callable[[], torch.Tensor]) -> float:
    """The fastest of a few runs, as the first two or three pay for choosing kernels and mapping memory."""
    times: list[float] = []
    while len(times) < 4 or (sum(times[1:]) < TRIAL_SECONDS and len(times) < 10):
        start = time.perf_counter()
        work().sum().item()  # Waits for the device.
        times.append(time.perf_counter() - start)
    return min(times)
