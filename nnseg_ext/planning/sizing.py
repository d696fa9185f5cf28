"""The largest network, patch and resolution that a stage's time can still train."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window

from nnseg_ext.errors import InputError
from nnseg_ext.planning.configurations import (
    NNUNET_WIDTH,
    SIZES,
    Configuration,
    ConfigurationPlanner,
    ResidualPlanner,
)
from nnseg_ext.planning.effects import WITH_IMAGENET
from nnseg_ext.planning.fingerprint import CaseFacts, Fingerprint
from nnseg_ext.planning.hardware import Hardware, Speed
from nnseg_ext.planning.plans import ISOTROPIC, LOCATOR, TEACHER
from nnseg_ext.planning.settings import NetworkSettings, Settings, StudentSettings, TeacherSettings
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
LOCATOR_LADDER = ((8, 24**3, 0), (8, 32**3, 400), (16, 32**3, 800), (16, 48**3, 2000), (16, 64**3, 4000))
# Slice edge in pixels, batch, and steps as above.
SWIN_LADDER = ((64, 4, 0), (96, 4, 400), (128, 4, 600), (224, 4, 1000), (224, 12, 4000), (448, 12, 10_000))
# A 2D U-Net gets the voxels of two 3D patches, in this many slices or, if they are small, more.
SLICE_BATCH = (8, 32)

# The share of a median scan that a patch must show for its network to tell where it is.
MIN_PATCH_VIEW, MIN_LOCATOR_VIEW = 0.05, 0.25
# A token spans four pixels, so enlarged slices give finer outlines.
MAX_ENLARGEMENT = 2

_KEPT_KEYS = ("architecture", "patch_size", "halo", "spacing", "normalization_schemes", "use_mask_for_norm")


def _width(configuration: Configuration) -> int:
    settings = configuration["architecture"]["arch_kwargs"]
    return settings.get("width") or settings["features_per_stage"][0]


# What each setting decides of a configuration.
_SET_BY: dict[str, Callable[[Configuration], object]] = {
    "network": lambda own: (own["architecture"]["network_class_name"], len(own["patch_size"])),
    "spacing": lambda own: list(own["spacing"]),
    "patch": lambda own: list(own["patch_size"]),
    "width": _width,
    "window": lambda own: own["architecture"]["arch_kwargs"].get("window"),
}

Rungs = Iterator[tuple[Configuration, int]]
"""Ever larger configurations, each with the steps that it needs to be worth choosing."""


@dataclass(frozen=True)
class Sized:
    configuration: Configuration
    speed: Speed

    @property
    def width(self) -> int:
        return _width(self.configuration)

    def tiles(self, extent: np.ndarray, slices: int, step: float) -> int:
        """How many patches cover a box of this size in mm. A 2D network sees `slices` of it."""
        patch = [edge - 2 * self.configuration.get("halo", 0) for edge in self.configuration["patch_size"]]
        shape = np.maximum(np.round(extent[-len(patch) :] / self.configuration["spacing"]), patch)
        tiles = math.prod(map(len, compute_steps_for_sliding_window(shape.tolist(), patch, step)))
        return tiles * slices if len(patch) == 2 else tiles

    def scan_tiles(self, facts: CaseFacts, step: float) -> int:
        return self.tiles(facts.extent, facts.shape[0], step)


@dataclass(frozen=True)
class Sizer:
    dataset_name: str
    fingerprint: Fingerprint
    settings: Settings
    hardware: Hardware
    channels: int
    classes: int
    start: Start | None = None

    def teacher(self, seconds: float) -> Sized:
        given = self.settings.teacher
        return self._size(TEACHER, given, self._slice_networks(TEACHER, given, given.spacing), seconds)

    def student(self, seconds: float) -> Sized:
        given = self.settings.student
        if given.network == "swin":
            return self._size(
                ISOTROPIC, given, self._slice_networks(ISOTROPIC, given, self.settings.spacing), seconds
            )
        return self._size(ISOTROPIC, given, self._students(), seconds)

    def locator(self, seconds: float, student: Sized) -> Sized:
        return self._size(
            LOCATOR, self.settings.locator, self._locators(2 * min(student.configuration["spacing"])), seconds
        )

    @cached_property
    def _planner(self) -> ConfigurationPlanner:
        return ConfigurationPlanner(self.dataset_name, self.fingerprint, self.hardware.memory_gb)

    def _size(self, name: str, given: NetworkSettings, rungs: Rungs, seconds: float) -> Sized:
        """A network that goes on from trained weights keeps its kind, its grid and its normalisation."""
        if self.start is None or name not in self.start.networks:
            return self._climb(rungs, seconds)
        (planned, _), trained = next(rungs), self.start.networks[name].configuration
        kept = planned | {key: trained[key] for key in _KEPT_KEYS if key in trained}
        spacing = self.settings.spacing if name == ISOTROPIC else getattr(given, "spacing", None)
        fixed = given.model_fields_set | ({"spacing"} if spacing else set())
        if differing := [key for key, of in _SET_BY.items() if key in fixed and of(planned) != of(kept)]:
            raise InputError(
                f"{name}: the setting {differing[0]} cannot take effect, as the network of "
                f"{self.start.title} is kept. Leave it out, or start anew with --fresh and no --start-from."
            )
        if "halo" not in trained:
            kept.pop("halo", None)
        shape = np.maximum(np.round(self.fingerprint.extent[-len(kept["spacing"]) :] / kept["spacing"]), 1)
        kept |= {
            "median_image_size_in_voxels": shape.astype(int).tolist(),
            "batch_size": given.batch or trained.get("batch_size", 2),
        }
        return Sized(kept, self.hardware.speed(kept, self.channels, self.classes))

    def _climb(self, rungs: Rungs, seconds: float) -> Sized:
        chosen: list[Sized] = []
        for configuration, steps in rungs:
            # A larger rung is no faster, so this one need not be tried.
            if chosen and chosen[-1].speed.step * steps > seconds:
                break
            speed = self.hardware.speed(configuration, self.channels, self.classes)
            if chosen and speed.step * steps > seconds:
                break
            chosen.append(Sized(configuration, speed))
        return chosen[-1]

    def _spacing(self, size: float | Sequence[int], view: float, finest: float) -> float:
        voxels = math.prod(size) if isinstance(size, Sequence) else min(size, 128**3)
        return round(max(finest, float(np.cbrt(view * self.fingerprint.extent.prod() / voxels))), 2)

    def _students(self) -> Rungs:
        given, planner = self.settings.student, self._planner
        if given.network == "resenc":
            planner = ResidualPlanner(self.dataset_name, self.fingerprint, self.hardware.memory_gb)
        native = float(np.cbrt(self.fingerprint.spacing.prod()))
        for rung_width, voxels, steps in UNET_LADDER:
            width, size = given.width or rung_width, given.patch or voxels
            spacing = self.settings.spacing or self._spacing(size, MIN_PATCH_VIEW, native)
            configuration = planner.unet(ISOTROPIC, spacing, width, size)
            patch, batch = configuration["patch_size"], configuration["batch_size"] if size == math.inf else 2
            if given.network == "unpadded":
                configuration = planner.unpadded(ISOTROPIC, spacing, width, given.patch or (116, 132, 132))
            elif given.network == "unet2d":
                room = batch * math.prod(patch)
                configuration = planner.unet(ISOTROPIC, spacing, width, room / SLICE_BATCH[0], dimensions=2)
                batch = min(room // math.prod(configuration["patch_size"]), SLICE_BATCH[1])
            elif given.network in SIZES:
                width = given.width or SIZES[given.network].published_width * rung_width // NNUNET_WIDTH
                configuration = planner.transformer(ISOTROPIC, given.network, spacing, width, patch, None)
            yield configuration | {"batch_size": given.batch or batch}, steps

    def _locators(self, finest: float) -> Rungs:
        given = self.settings.locator
        for rung_width, voxels, steps in LOCATOR_LADDER:
            width, size = given.width or rung_width, given.patch or voxels
            spacing = given.spacing or self._spacing(size, MIN_LOCATOR_VIEW, finest)
            yield self._planner.unet(LOCATOR, spacing, width, size) | {"batch_size": given.batch or 2}, steps

    def _slice_networks(
        self, name: str, given: TeacherSettings | StudentSettings, given_spacing: float | None
    ) -> Rungs:
        sizes, view = SIZES[given.network], self.fingerprint.extent[1:]
        width, given_patch = given.width or sizes.published_width, given.patch and given.patch[-2:]
        if given.network in WITH_IMAGENET and given.weights != "random" and width != sizes.published_width:
            stage = "teacher" if name == TEACHER else "student"
            raise InputError(
                f"ImageNet weights need {stage}.width={sizes.published_width}, or set {stage}.weights=random."
            )
        finest = self.fingerprint.spacing[1:].min() / MAX_ENLARGEMENT
        for edge, batch, steps in SWIN_LADDER:
            fitting = math.ceil(100 * max(finest, view.max() / max(given_patch or [edge]))) / 100
            spacing = given_spacing or fitting
            patch = given_patch or [min(edge, math.ceil(mm / spacing)) for mm in view]
            configuration = self._planner.transformer(
                name, given.network, spacing, width, patch, given.window
            )
            yield configuration | {"batch_size": given.batch or batch}, steps
