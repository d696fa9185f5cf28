"""The largest network, patch and resolution that a stage's time can still train."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window

from nnseg_ext.errors import InputError, MemoryShortError
from nnseg_ext.networks.catalogue import NETWORKS, Sizes, Unpadded, network_name
from nnseg_ext.networks.configuration import Configuration
from nnseg_ext.planning.configurations import NNUNET_WIDTH, ConfigurationPlanner, ResidualPlanner
from nnseg_ext.planning.fingerprint import CaseFacts, Fingerprint
from nnseg_ext.planning.hardware import Hardware, Speed
from nnseg_ext.planning.settings import NetworkSettings, Pretrained
from nnseg_ext.planning.start import Start

# Base features, patch voxels, and the steps below which the rung before does better. The last is nnU-Net's.
UNET_LADDER = (
    (8, 24**3, 0),
    (8, 32**3, 400),
    (16, 32**3, 800),
    (16, 48**3, 1500),
    (16, 48 * 64 * 64, 2500),
    (24, 80**3, 4000),
    (NNUNET_WIDTH, 96**3, 6000),
    (NNUNET_WIDTH, math.inf, 10_000),
)
# What more time buys after that: base features, the share of a scan that a patch must show, and steps.
LARGE_LADDER = (
    (NNUNET_WIDTH, 0.025, 30_000),
    (NNUNET_WIDTH, 0.0125, 60_000),
    (NNUNET_WIDTH, 0, 120_000),
    (48, 0, 250_000),
    (64, 0, 250_000),
)
# Slice edge in pixels, batch, and steps as above.
SWIN_LADDER = ((64, 4, 0), (96, 4, 400), (128, 4, 600), (224, 4, 1000), (224, 12, 4000), (448, 12, 10_000))
# A 2D U-Net gets the voxels of two 3D patches, in this many slices or, if they are small, more.
SLICE_BATCH = (8, 32)

# The share of a median scan that a patch must show for its network to tell where it is.
MIN_PATCH_VIEW = 0.05
# A token spans four pixels, so enlarged slices give finer outlines.
MAX_ENLARGEMENT = 2

_KEPT_KEYS = ("architecture", "patch_size", "halo", "spacing", "normalization_schemes", "use_mask_for_norm")

# What each setting decides of a configuration.
_SET_BY: dict[str, Callable[[Configuration], object]] = {
    "network": network_name,
    "spacing": lambda own: own.spacing,
    "patch": lambda own: own.patch_size,
    "width": lambda own: own.width,
    "window": lambda own: own.architecture.arch_kwargs.get("window"),
}

Ladder = Sequence[tuple[int, float, int]]
Rungs = Iterator[tuple[Configuration, int]]
"""Ever larger configurations, each with the steps that it needs to be worth choosing."""


@dataclass(frozen=True)
class Sized:
    configuration: Configuration
    speed: Speed

    def tiles(self, extent: np.ndarray, slices: int, step: float) -> int:
        """How many patches cover a box of this size in mm. A 2D network sees `slices` of it."""
        patch = [edge - 2 * self.configuration.halo for edge in self.configuration.patch_size]
        shape = np.maximum(np.round(extent[-len(patch) :] / self.configuration.spacing), patch)
        tiles = math.prod(map(len, compute_steps_for_sliding_window(shape.tolist(), patch, step)))
        return tiles * slices if len(patch) == 2 else tiles

    def scan_tiles(self, scans: Sequence[CaseFacts], step: float) -> int:
        return sum(self.tiles(facts.extent, facts.shape[0], step) for facts in scans)

    def updated(self, **entries: Any) -> "Sized":
        return Sized(self.configuration.updated(**entries), self.speed)


@dataclass(frozen=True)
class Sizer:
    dataset_name: str
    fingerprint: Fingerprint
    hardware: Hardware
    channels: int
    classes: int
    start: Start | None = None
    marginal: bool = False
    """Whether the loss must pass over structures that were not drawn, which takes more memory."""
    budgeted: bool = False

    def choose(
        self, name: str, given: NetworkSettings, spacing: float | None, rungs: Rungs, seconds: float
    ) -> Sized:
        """The largest rung that `seconds` can train. Trained weights keep their network and grid."""
        if self.start is None or name not in self.start.networks:
            return self._climb(rungs, seconds)
        (planned, _), trained = next(rungs), self.start.networks[name].configuration
        entries = {key: value for key, value in planned.to_json().items() if key != "halo"}
        entries |= {key: value for key, value in trained.to_json().items() if key in _KEPT_KEYS}
        shape = np.maximum(np.round(self.fingerprint.extent[-len(trained.spacing) :] / trained.spacing), 1)
        kept = Configuration.model_validate(entries).updated(
            median_image_size_in_voxels=shape.astype(int).tolist(),
            batch_size=given.batch or trained.batch_size,
        )
        fixed = given.model_fields_set | ({"spacing"} if spacing else set())
        if differing := [key for key, of in _SET_BY.items() if key in fixed and of(planned) != of(kept)]:
            raise InputError(
                f"{name}: the setting {differing[0]} cannot take effect, as the network of "
                f"{self.start.title} is kept. Leave it out, or start anew with --fresh and no --start-from."
            )
        return Sized(kept, self._speed(kept))

    def rungs(self, name: str, section: str, given: Pretrained, spacing: float | None) -> Rungs:
        """For the network that `given` names."""
        spec = NETWORKS[given.network]
        if spec.dimensions == 2 and isinstance(spec.layout, Sizes):
            yield from self._slice_rungs(name, section, given, spec.layout, spacing)
            return
        native = float(np.cbrt(self.fingerprint.spacing.prod()))
        planner = self._planner
        if spec.layout == "residual":
            planner = ResidualPlanner(self.dataset_name, self.fingerprint, self.hardware.memory_gb)
        ladder = [(width, voxels, MIN_PATCH_VIEW, steps) for width, voxels, steps in UNET_LADDER]
        ladder += [(width, math.inf, view, steps) for width, view, steps in LARGE_LADDER]
        keeps_slices = spec.is_nnunets and spec.dimensions == 3 and not any(self.fingerprint.hounsfield)
        for rung_width, voxels, view, steps in ladder:
            # Without a budget, a run is as large as nnU-Net's.
            if rung_width > NNUNET_WIDTH and not (spec.is_nnunets and self.budgeted):
                return
            width, size = given.width or rung_width, given.patch or voxels
            mm = spacing or self._spacing(size, view, native)
            grid = self._along_slices(mm) if keeps_slices and not spacing else mm
            configuration = planner.unet(name, grid, width, size)
            patch, batch = configuration.patch_size, configuration.batch_size if size == math.inf else 2
            if isinstance(spec.layout, Unpadded):
                configuration = planner.own(name, given.network, mm, width, given.patch or spec.layout.patch)
            elif isinstance(spec.layout, Sizes):
                width = given.width or spec.layout.published_width * rung_width // NNUNET_WIDTH
                configuration = planner.own(name, given.network, mm, width, patch)
            elif spec.dimensions == 2:
                room = batch * math.prod(patch)
                configuration = planner.unet(name, mm, width, room / SLICE_BATCH[0], dimensions=2)
                batch = min(room // math.prod(configuration.patch_size), SLICE_BATCH[1])
            yield configuration.updated(batch_size=given.batch or batch), steps

    def unet_rungs(
        self,
        name: str,
        given: NetworkSettings,
        spacing: float | None,
        ladder: Ladder,
        view: float,
        finest: float,
    ) -> Rungs:
        """Plain U-Nets whose patch shows the share `view` of a median scan, at `finest` mm or more."""
        for rung_width, voxels, steps in ladder:
            size = given.patch or voxels
            unet = self._planner.unet(
                name, spacing or self._spacing(size, view, finest), given.width or rung_width, size
            )
            yield unet.updated(batch_size=given.batch or 2), steps

    @cached_property
    def _planner(self) -> ConfigurationPlanner:
        return ConfigurationPlanner(self.dataset_name, self.fingerprint, self.hardware.memory_gb)

    def _speed(self, configuration: Configuration) -> Speed:
        return self.hardware.speed(configuration, self.channels, self.classes, False, self.marginal)

    def _climb(self, rungs: Rungs, seconds: float) -> Sized:
        chosen: list[Sized] = []
        for configuration, steps in rungs:
            # A larger rung is no faster, so this one need not be tried.
            if chosen and chosen[-1].speed.step * steps > seconds:
                break
            try:
                speed = self._speed(configuration)
            except MemoryShortError:
                if not chosen:
                    raise
                break
            if chosen and speed.step * steps > seconds:
                break
            chosen.append(Sized(configuration, speed))
        return chosen[-1]

    def _spacing(self, size: float | Sequence[int], view: float, finest: float) -> float:
        voxels = math.prod(size) if isinstance(size, Sequence) else min(size, 128**3)
        return round(max(finest, float(np.cbrt(view * self.fingerprint.extent.prod() / voxels))), 2)

    def _along_slices(self, edge: float) -> list[float]:
        """Voxels as large as that cube, but no thinner than the slices, for more detail within those."""
        native = self.fingerprint.spacing
        # The finest axes get one common edge, and those that are coarser already stay as they are.
        thickest = np.sort(native)[::-1]
        common = min((edge**3 / thickest[:kept].prod()) ** (1 / (3 - kept)) for kept in range(3))
        return np.maximum(native, common).round(2).tolist()

    def _slice_rungs(
        self, name: str, section: str, given: Pretrained, sizes: Sizes, spacing: float | None
    ) -> Rungs:
        view = self.fingerprint.extent[1:]
        width, given_patch = given.width or sizes.published_width, given.patch and given.patch[-2:]
        if NETWORKS[given.network].imagenet and given.weights != "random" and width != sizes.published_width:
            raise InputError(
                f"ImageNet weights need {section}.width={sizes.published_width}, or set "
                f"{section}.weights=random."
            )
        finest = self.fingerprint.spacing[1:].min() / MAX_ENLARGEMENT
        for edge, batch, steps in SWIN_LADDER:
            mm = spacing or math.ceil(100 * max(finest, view.max() / max(given_patch or [edge]))) / 100
            patch = given_patch or [min(edge, math.ceil(length / mm)) for length in view]
            configuration = self._planner.own(name, given.network, mm, width, patch, given.window)
            yield configuration.updated(batch_size=given.batch or batch), steps
