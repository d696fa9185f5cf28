"""The refiner: the second of a coarse-to-fine pair of networks (Roth et al., 2017)."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from scipy import ndimage

from nnseg_ext.data.artifacts import Key, remembered
from nnseg_ext.data.volumes import Volume
from nnseg_ext.errors import InputError
from nnseg_ext.geometry.grid import Box, bounding_box
from nnseg_ext.inference.segmenter import RULED_OUT, Options, Segmenter
from nnseg_ext.planning.plans import ISOTROPIC
from nnseg_ext.planning.preprocessing import Prepared
from nnseg_ext.planning.settings import (
    StageSettings,
    format_duration,
)
from nnseg_ext.stages.base import Planned
from nnseg_ext.stages.network import NetworkStage

if TYPE_CHECKING:
    from nnseg_ext.inference.folder import Trained
    from nnseg_ext.planning.planner import Planner
    from nnseg_ext.training.patches import Patches
    from nnseg_ext.training.trainer import StageTrainer

REFINER = "3d_refine"
DILATION_VOXELS = 3


class Refiner(NetworkStage):
    """Goes on from the generalist, on the voxels near what that finds."""

    title = section = "refiner"
    configuration, trainer = REFINER, "nnUNetTrainerRefiner"
    is_base, carries_over = True, False

    @classmethod
    def is_wanted(cls, planner: Planner) -> bool:
        if planner.settings.refine and not planner.method.trainer:
            raise InputError(f"The method {planner.method_name} has no network to refine.")
        return planner.settings.refine

    @classmethod
    def plan(cls, planner: Planner, given: StageSettings, seconds: float) -> Planned:
        size, parent = planner.sized[cls.title], planner.recipes[ISOTROPIC]
        patches = size.scan_tiles(planner.fingerprint.labelled, planner.settings.tile_step)
        recipe = planner.scheduler.fine_tuning(given, size, seconds, patches, parent, "generalist")
        reason = f"{format_duration(recipe.expected_seconds)}; {recipe.limit(given)}"
        planner.decide(f"refiner ({REFINER})", recipe.summary, reason)
        yield REFINER, {"inherits_from": ISOTROPIC}, recipe

    @classmethod
    def weights_to_predict(cls, name: str) -> list[str]:
        return [name, ISOTROPIC]

    @classmethod
    def load(cls, trained: Trained, name: str, options: Options) -> Refined:
        return Refined.of_pair(trained.segmenter(ISOTROPIC, options), trained.segmenter(name, options))

    @property
    def needs(self) -> list[str]:
        return [ISOTROPIC]

    def start_weights(self, network: Any) -> None:
        network.load_state_dict(self.fold.networks[ISOTROPIC].weights())

    def training_patches(self, trainer: StageTrainer) -> Patches:
        patches, store, folder = super().training_patches(trainer), trainer.store, self.folder / ".candidates"
        first, key = self.fold.networks[ISOTROPIC].segmenter(trainer.device), Key.of(self.key().parts)

        def save(name: str) -> None:
            case = store.load(name)
            labels, near = case.labels[0], candidates(first, case.prepared())
            # What the first stage missed still teaches the second.
            store.save_labels(
                np.where(near | (labels > 0), labels, store.ignore).astype(np.uint8), folder / name
            )

        for name in patches.labelled.names[trainer.local_rank :: trainer.processes]:
            remembered(folder / f"{name}.source", key, partial(save, name))
        trainer.wait_for_all()
        return replace(
            patches, labelled=replace(patches.labelled, load=lambda name: store.load(name, folder / name))
        )

    def predict(
        self, segmenter: Segmenter, scan: Volume, soft: bool
    ) -> tuple[np.ndarray, torch.Tensor | None]:
        first = self.fold.networks[ISOTROPIC].segmenter(segmenter.device)
        return super().predict(Refined.of_pair(first, segmenter), scan, soft)


def candidates(first: Segmenter, prepared: Prepared) -> np.ndarray:
    """The voxels that the second network looks at: any near a structure that the first found."""
    return ndimage.maximum_filter(first.classes(prepared) > 0, 2 * DILATION_VOXELS + 1)


@dataclass(frozen=True, eq=False)
class Refined(Segmenter):
    first: Segmenter

    @classmethod
    def of_pair(cls, first: Segmenter, second: Segmenter) -> Refined:
        return cls(second.preprocessor, second.window, first)

    def region(self, prepared: Prepared, box: Box | None = None) -> tuple[Iterator[torch.Tensor], Box]:
        """It chooses its own box, around the candidates, and rules out every structure beyond them."""
        mask = candidates(self.first, prepared)
        own = bounding_box(mask, margin=1) or (slice(0, 1),) * 3

        def slabs() -> Iterator[torch.Tensor]:
            outside = torch.from_numpy(~mask[own]).to(prepared.image.device)
            for slab in self.slabs(prepared, own):
                here, outside = outside[: slab.shape[1]], outside[slab.shape[1] :]
                yield torch.cat([slab[:1], torch.where(here, slab[:1] + RULED_OUT, slab[1:])])

        return slabs(), own
