"""How fast a network trains on this machine, by taking real steps on a made-up case."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from nnseg_ext.data.annotation import undecided_table
from nnseg_ext.errors import enough_memory
from nnseg_ext.geometry.frame import Frame
from nnseg_ext.geometry.grid import whole
from nnseg_ext.networks.build import build_network
from nnseg_ext.networks.catalogue import is_nnunets
from nnseg_ext.networks.configuration import Configuration
from nnseg_ext.networks.devices import low_precision, mixed_precision
from nnseg_ext.networks.speed import for_training
from nnseg_ext.planning.case_store import StoredCase
from nnseg_ext.planning.hardware import Speed
from nnseg_ext.planning.recipes import make_recipe
from nnseg_ext.planning.settings import StageSettings
from nnseg_ext.training.methods import Method
from nnseg_ext.training.patches import Patches
from nnseg_ext.training.pool import Pool
from nnseg_ext.training.update import Update

# A CPU is slow to try a step past this, so its time is worked out from a matrix product's.
MAX_CPU_TRIAL_FLOPS = 5e11
CONVOLUTION_EFFICIENCY = 0.6
# The first runs pay for choosing kernels and mapping memory.
WARM_UP_RUNS, TRIAL_RUNS, TRIAL_SECONDS = 2, (3, 9), 0.6
# A GPU works on one batch while the next is made, so its steps are timed several at once.
GPU_STEPS_PER_RUN = 6
# A thread that had its processor for less of the time was held up by other work.
UNDISTURBED_SHARE = 0.8
# A step costs this many forward passes of its batch.
PASSES_PER_STEP = 3.75


@dataclass
class LocalHardware:
    device: torch.device
    patience: float = 0
    """Seconds that it waits, in all, for other work to leave the processor."""
    _known: dict[str, Speed] = field(default_factory=dict)

    def __post_init__(self) -> None:
        device = self.device
        self.is_gpu = device.type == "cuda"
        self.name, self.memory_gb = f"{device.type}, {torch.get_num_threads()} threads", float("inf")
        if self.is_gpu:
            properties = torch.cuda.get_device_properties(device)
            self.name, self.memory_gb = properties.name, properties.total_memory / 2**30
        self.name += f", {str(low_precision(device) or torch.float32).removeprefix('torch.')}"

    def speed(
        self,
        configuration: Configuration,
        channels: int,
        classes: int,
        stock: bool = False,
        marginal: bool = False,
    ) -> Speed:
        shape = (configuration.batch_size, channels, *configuration.patch_size)
        key, plain = (
            repr((configuration.architecture, shape, classes, stock, marginal)),
            stock and not self.is_gpu,
        )
        if key not in self._known:
            try:
                with enough_memory(
                    f"Batches of shape {shape} on {self.name}",
                    "Free it, or --set a smaller patch, batch or width.",
                ):
                    step = self._extrapolate(configuration, channels, classes, plain) or self._try(
                        configuration, channels, classes, stock, marginal
                    )
            finally:
                # A worker may be about to start on this GPU.
                if self.is_gpu:
                    torch.cuda.empty_cache()
            self._known[key] = Speed(step, step / (PASSES_PER_STEP * shape[0]))
        return self._known[key]

    def _extrapolate(
        self, configuration: Configuration, channels: int, classes: int, plain: bool
    ) -> float | None:
        if self.is_gpu or (flops := step_flops(configuration, channels, classes)) < MAX_CPU_TRIAL_FLOPS:
            return None
        matrix = torch.ones(2048, 2048, device=self.device)
        with mixed_precision(self.device, not plain):
            rate = 2 * len(matrix) ** 3 / self._seconds(lambda _: matrix @ matrix)
        return flops / (rate * CONVOLUTION_EFFICIENCY)

    def _try(
        self, configuration: Configuration, channels: int, classes: int, stock: bool, marginal: bool
    ) -> float:
        plain = stock and not self.is_gpu
        patch, deep = list(configuration.patch_size), is_nnunets(configuration)
        given = StageSettings(share=1, epochs=1, optimizer="sgd" if stock else "muon")
        recipe = make_recipe(given, np.inf, 1, 1, patch, sided=False, deep_supervision=deep)
        network = build_network(configuration, channels, classes, deep)
        network = network.to(self.device) if plain else for_training(network, self.device)
        update = Update([network], Method(recipe.ce_weight), recipe, self.device, not plain)
        case = _made_up_case(patch, channels, classes)
        pool = Pool([""], lambda _: case, self.device, {"": undecided_table(classes, [1] * marginal)})
        patches = Patches(
            pool, None, patch, configuration.halo, configuration.batch_size, classes, recipe, 0, self.device
        )
        count = GPU_STEPS_PER_RUN if self.is_gpu else 1

        def steps(run: int) -> torch.Tensor:
            return torch.stack([update(patches.batch(run * count + each), 0) for each in range(count)])

        return self._seconds(steps) / count

    def _seconds(self, work: Callable[[int], torch.Tensor]) -> float:
        times: list[float] = []
        while len(counted := times[WARM_UP_RUNS:]) < TRIAL_RUNS[sum(counted) < TRIAL_SECONDS]:
            start, own = time.perf_counter(), time.thread_time()
            work(len(times)).sum().item()  # Waits for the device.
            seconds, own = time.perf_counter() - start, time.thread_time() - own
            if self.device.type == "cpu" and own < UNDISTURBED_SHARE * seconds and self.patience > 0:
                self.patience -= seconds
            else:
                times.append(seconds)
        return median(counted)


def step_flops(configuration: Configuration, channels: int, classes: int) -> int:
    """The backward pass costs two forward ones."""
    network = build_network(configuration, channels, classes).to("meta")
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        network(torch.empty(configuration.batch_size, channels, *configuration.patch_size))
    return 3 * counter.get_total_flops()


def _made_up_case(patch: list[int], channels: int, classes: int) -> StoredCase:
    shape, random = (1, *patch)[-3:], np.random.default_rng(0)
    return StoredCase(
        random.standard_normal((channels, *shape), np.float32),
        random.integers(classes, size=(1, *shape), dtype=np.uint8),
        Frame(shape, (1, 1, 1), whole(shape), shape),
        {},
        np.zeros((1, 3), int),
    )
