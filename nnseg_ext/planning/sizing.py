"""The largest network, patch and resolution that a stage's time can still train."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window

from nnseg_ext.networks.swin_unet import SIZE_MULTIPLE
from nnseg_ext.planning.configurations import NNUNET_WIDTH, Configuration, ConfigurationPlanner
from nnseg_ext.planning.fingerprint import Fingerprint
from nnseg_ext.planning.hardware import Hardware, Speed
from nnseg_ext.planning.plans import ISOTROPIC, LOCATOR
from nnseg_ext.planning.settings import Settings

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
LOCATOR_LADDER = ((8, 24**3, 0), (8, 32**3, 400), (16, 32**3, 800), (16, 48**3, 2000), (16, 64**3, 4000))
# Slice edge in pixels, batch, and steps as above.
SWIN_LADDER = ((64, 4, 0), (96, 4, 400), (128, 4, 600), (224, 4, 1000), (224, 12, 4000), (448, 12, 10_000))
SWIN_WINDOW, SWIN_NATIVE_SIZE = 7, 224

# The share of a median scan that a patch must show for its network to tell where it is.
MIN_PATCH_VIEW, MIN_LOCATOR_VIEW = 0.05, 0.25
# A token spans four pixels, so enlarged slices give finer outlines.
MAX_ENLARGEMENT = 2


@dataclass(frozen=True)
class Sized:
    configuration: Configuration
    width: int
    speed: Speed

    def tiles(self, extent: np.ndarray, step: float) -> int:
        """How many patches cover a box of this size in mm, or one slice of it for a 2D network."""
        patch = [edge - 2 * self.configuration.get("halo", 0) for edge in self.configuration["patch_size"]]
        shape = np.maximum(np.round(extent[-len(patch) :] / self.configuration["spacing"]), patch)
        return math.prod(map(len, compute_steps_for_sliding_window(shape.tolist(), patch, step)))


@dataclass(frozen=True)
class Sizer:
    planner: ConfigurationPlanner
    fingerprint: Fingerprint
    settings: Settings
    hardware: Hardware
    channels: int
    classes: int

    def teacher(self, seconds: float) -> Sized:
        return self._climb(self._swins(), seconds)

    def student(self, seconds: float) -> Sized:
        return self._climb(self._students(), seconds)

    def locator(self, seconds: float, student: Sized) -> Sized:
        return self._climb(self._locators(2 * student.configuration["spacing"][0]), seconds)

    def _climb(self, rungs: Iterable[tuple[Configuration, int, int]], seconds: float) -> Sized:
        chosen: list[Sized] = []
        for configuration, width, steps in rungs:
            # A larger rung is no faster, so this one need not be tried.
            if chosen and chosen[-1].speed.step * steps > seconds:
                break
            speed = self.hardware.speed(configuration, self.channels, self.classes)
            if chosen and speed.step * steps > seconds:
                break
            chosen.append(Sized(configuration, width, speed))
        return chosen[-1]

    def _spacing(self, size: float | Sequence[int], view: float, finest: float) -> float:
        voxels = math.prod(size) if isinstance(size, Sequence) else min(size, 128**3)
        return round(max(finest, float(np.cbrt(view * self.fingerprint.extent.prod() / voxels))), 2)

    def _students(self) -> Iterator[tuple[Configuration, int, int]]:
        given = self.settings.student
        native = float(np.cbrt(self.fingerprint.spacing.prod()))
        for rung_width, voxels, steps in UNET_LADDER:
            width, size = given.width or rung_width, given.patch or voxels
            spacing = self.settings.spacing or self._spacing(size, MIN_PATCH_VIEW, native)
            if given.network == "unpadded":
                configuration = self.planner.unpadded(
                    ISOTROPIC, spacing, width, given.patch or (116, 132, 132)
                )
            else:
                configuration = self.planner.unet(ISOTROPIC, spacing, width, size)
            batch = given.batch or (configuration["batch_size"] if size == math.inf else 2)
            yield configuration | {"batch_size": batch}, width, steps

    def _locators(self, finest: float) -> Iterator[tuple[Configuration, int, int]]:
        given = self.settings.locator
        for rung_width, voxels, steps in LOCATOR_LADDER:
            width, size = given.width or rung_width, given.patch or voxels
            spacing = given.spacing or self._spacing(size, MIN_LOCATOR_VIEW, finest)
            yield (
                self.planner.unet(LOCATOR, spacing, width, size) | {"batch_size": given.batch or 2},
                width,
                steps,
            )

    def _swins(self) -> Iterator[tuple[Configuration, int, int]]:
        given, view = self.settings.teacher, self.fingerprint.extent[1:]
        finest = self.fingerprint.spacing[1:].min() / MAX_ENLARGEMENT
        for edge, batch, steps in SWIN_LADDER:
            fitting = math.ceil(100 * max(finest, view.max() / max(given.patch or [edge]))) / 100
            spacing = given.spacing or fitting
            patch = given.patch or [
                min(edge, math.ceil(mm / spacing / SIZE_MULTIPLE) * SIZE_MULTIPLE) for mm in view
            ]
            # A window that does not divide the slice would spend attention on padding.
            window = given.window or SWIN_WINDOW + any(length % SWIN_NATIVE_SIZE for length in patch)
            configuration = self.planner.swin(spacing, given.width, patch, window)
            yield configuration | {"batch_size": given.batch or batch}, given.width, steps
