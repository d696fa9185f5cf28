"""The experts: the generalist, tuned to one organ inside its atlas region."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from statistics import median
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import torch
from pydantic import Field

from nnseg_ext.atlas.atlas import Placement
from nnseg_ext.data.volumes import Volume
from nnseg_ext.geometry.grid import Box
from nnseg_ext.inference.labelling import Labelling, fuse, spread
from nnseg_ext.inference.model import Experts, ScanCache
from nnseg_ext.inference.segmenter import Segmenter
from nnseg_ext.networks.build import start_at_priors
from nnseg_ext.networks.configuration import Configuration, Expert, ExpertStart
from nnseg_ext.planning.plans import ISOTROPIC, LOCATOR, PLANS_NAME
from nnseg_ext.planning.settings import (
    StageSettings,
    format_duration,
)
from nnseg_ext.stages.atlas import ATLAS, organs_of
from nnseg_ext.stages.base import Planned
from nnseg_ext.stages.network import NetworkStage

if TYPE_CHECKING:
    from nnseg_ext.planning.fingerprint import Fingerprint
    from nnseg_ext.planning.planner import Planner
    from nnseg_ext.planning.plans import Plans, Recipe
    from nnseg_ext.planning.sizing import Sized
    from nnseg_ext.planning.start import Start
    from nnseg_ext.training.patches import Patches
    from nnseg_ext.training.trainer import StageTrainer

# An organ that is fewer of the generalist's voxels wide gains from a finer grid. Wider ones do not.
NARROW_VOXELS = 20
MIN_ZOOM, ZOOM = 1.2, 1.5
# In mm. Below it, a grid that is finer than the scans' own gains nothing.
COARSE_SPACING = 2.5
# With fewer steps, an expert does not get used to the finer grid.
ZOOM_STEPS = 60
# How much longer a narrow organ's expert trains. The generalist has little left to learn of the others.
NARROW_TIME = 3
# A longer run on true labels alone could forget what the unlabelled scans taught the generalist.
TRUE_LABEL_STEPS = 1000

# Of the student's steps in a round. An expert with fewer would fall behind it.
OWN_START_SHARE = 0.1

_STARTS = {
    "generalist": "the {}",
    "new_head": "the {} with a random head",
    "random": "random weights",
}


class ExpertSettings(StageSettings):
    start: ExpertStart = "generalist"
    zoom: Annotated[float, Field(ge=1, le=3)] | None = None


class OrganExpert(NetworkStage):
    title = section = "expert"
    configuration, trainer = "expert_", "nnUNetTrainerAtlasExpert"
    settings_type, round_share, takes_pseudo_labels = ExpertSettings, 0.57, True

    @classmethod
    def is_wanted(cls, planner: Planner) -> bool:
        return bool(planner.experts)

    @classmethod
    def share(cls, planner: Planner, given: ExpertSettings) -> float:
        return given.share * planner.expert_worth

    @classmethod
    def plan(cls, planner: Planner, given: ExpertSettings, seconds: float) -> Planned:
        size, names = planner.sized[cls.title], planner.dataset.names
        labels, spacing = (
            {organ: names.classes[organ] for organ in planner.experts},
            size.configuration.spacing[-1],
        )
        trained = {
            organ: found.configuration
            for organ, label in labels.items()
            if planner.start and (found := planner.start.expert(label, names))
        }
        if trained and not given.zoom:
            # A shorter round would else give up the finer grid that the experts know.
            finest = min(own.spacing[-1] for own in trained.values())
            given = given.model_copy(update={"zoom": round(spacing / finest, 1)})
        for group in group_experts(labels, planner.fingerprint, spacing, given, seconds / size.speed.step):
            entries, recipes = _zoomed(size.configuration, group.zoom, planner.fingerprint), []
            own = size.updated(**entries)
            for organ in group.organs:
                expert = Expert(organ=organ, label=labels[organ], start=given.start)
                recipe, before = (
                    _recipe(planner, given, expert, own, group.share * seconds),
                    trained.get(organ),
                )
                if (
                    before
                    and before.expert
                    # On the same grid, a student that has learnt much since is the better start.
                    and (group.zoom > 1 or recipe.steps >= OWN_START_SHARE * planner.recipes[ISOTROPIC].steps)
                    and (before.spacing, before.expert.start) == (own.configuration.spacing, given.start)
                ):
                    recipe = planner.scheduler.going_on(recipe, f"expert {organ}")
                recipes.append(recipe)
                name = f"{cls.configuration}{names.slugs[organ]}"
                yield name, {"inherits_from": ISOTROPIC, "expert": expert.model_dump(), **entries}, recipe
            _explain(planner, given, group, own, recipes)

    @classmethod
    def goes_on(cls, planner: Planner, start: Start) -> bool:
        names = planner.dataset.names
        return all(start.expert(names.classes[organ], names) for organ in planner.experts)

    @classmethod
    def names(cls, plans: Plans) -> list[str]:
        return list(map(plans.expert_configuration, plans.pipeline.experts))

    @classmethod
    def reads_unlabelled(cls, plans: Plans, name: str) -> bool:
        """One that gives pseudo-labels no weight fills its batches with true labels."""
        return bool(plans.recipes[name].pseudo_weight)

    @classmethod
    def weights_to_predict(cls, name: str) -> list[str]:
        return [LOCATOR, name]

    @property
    def expert(self) -> Expert:
        own = self.fold.plans.configurations[self.name].expert
        assert own is not None
        return own

    @property
    def role(self) -> str:
        return f"{self.expert.organ} expert"

    @property
    def needs(self) -> list[str]:
        return [*super().needs, *[ISOTROPIC] * (self.expert.start != "random"), ATLAS]

    def start_weights(self, network: Any) -> None:
        if self.expert.start == "random":
            share = self.fold.plans.pipeline.class_shares[self.expert.label]
            start_at_priors(network, torch.tensor([1 - share, share]))
        else:
            network.start_from(
                self.fold.networks[ISOTROPIC].weights(), with_head=self.expert.start == "generalist"
            )

    def training_patches(self, trainer: StageTrainer) -> Patches:
        patches = super().training_patches(trainer)
        # The first process builds the atlas, and the others read it.
        if trainer.local_rank == 0:
            self.fold.atlas(trainer.device)
        trainer.wait_for_all()
        return self._focused(patches)

    def validation_patches(self, trainer: StageTrainer) -> Patches:
        return self._focused(trainer.patches(self.fold.split.validation))

    def validated_classes(self) -> list[int]:
        return [self.expert.label]

    def predict(
        self, segmenter: Segmenter, scan: Volume, soft: bool
    ) -> tuple[np.ndarray, torch.Tensor | None]:
        label, locator = self.expert.label, self.fold.networks[LOCATOR].segmenter(segmenter.device)
        atlas = self.fold.atlas(segmenter.device)
        assert atlas is not None
        claims = list(Experts(locator, atlas, {label: segmenter}).claims(ScanCache(scan), [label]))
        organ = torch.from_numpy(spread(claims, scan.grid.shape))
        classes = fuse(Labelling.empty(scan.grid.shape), (), claims)
        return classes, torch.stack([1 - organ, organ]) if soft else None

    def _focused(self, patches: Patches) -> Patches:
        atlas, label = self.fold.atlas(patches.device), self.expert.label
        # Pseudo-labels complete a partly labelled case, so they show its organs' centres better.
        pools = {name: pool for pool in (patches.labelled, patches.others) if pool for name in pool.names}

        @cache
        def region(name: str) -> Box | None:
            """Where the atlas puts the organ, going by the case's own labels."""
            if atlas is None or label not in atlas.maps:
                return None
            seen = organs_of(case := pools[name].case(name), list(atlas.maps))
            placement = Placement(seen[label].centre) if label in seen else atlas.place(seen).get(label)
            found = placement and atlas.maps[label].region(case.frame, placement)
            return found.box if found else None

        return patches.focused(label, region)


@dataclass(frozen=True)
class Group:
    """Experts that share a grid."""

    organs: list[str]
    zoom: float
    share: float
    """Of the experts' time, for each of them."""


def group_experts(
    labels: dict[str, int], fingerprint: Fingerprint, spacing: float, given: ExpertSettings, steps: float
) -> list[Group]:
    """`labels` has each organ's class. `spacing` is the generalist's, and `steps` is for all experts."""

    def width(label: int) -> float:
        return median(facts.shapes[label].width for facts in fingerprint.labelled if label in facts.shapes)

    narrow = [name for name, label in labels.items() if width(label) < NARROW_VOXELS * spacing]
    wide = [name for name in labels if name not in narrow]
    share = 1 / (NARROW_TIME * len(narrow) + len(wide))
    full_length = math.inf if given.steps_per_epoch == "pass" else given.epochs * given.steps_per_epoch
    finer = (
        ZOOM
        if spacing >= COARSE_SPACING
        else min(ZOOM, math.floor(10 * spacing / fingerprint.spacing.min()) / 10)
    )
    pays = finer >= MIN_ZOOM and min(NARROW_TIME * share * steps, full_length) >= ZOOM_STEPS
    if (zoom := given.zoom or (finer if pays else 1)) == 1:
        return [Group(list(labels), 1, 1 / len(labels))]
    return [each for each in (Group(narrow, zoom, NARROW_TIME * share), Group(wide, 1, share)) if each.organs]


def _zoomed(generalist: Configuration, zoom: float, fingerprint: Fingerprint) -> dict[str, Any]:
    """What an expert's configuration adds to the generalist's, for the same patch on a finer grid."""
    if zoom == 1:
        return {}
    # Thick slices have nothing between them.
    zooms = [
        1 if min(generalist.spacing) < mm <= 1.01 * native else zoom
        for mm, native in zip(
            generalist.spacing, fingerprint.spacing[-len(generalist.spacing) :], strict=True
        )
    ]
    return {
        "data_identifier": f"{PLANS_NAME}_{ISOTROPIC}_zoomed",
        "spacing": [round(mm / own, 2) for mm, own in zip(generalist.spacing, zooms, strict=True)],
        "median_image_size_in_voxels": [
            round(n) for n in np.multiply(generalist.median_image_size_in_voxels, zooms)
        ],
    }


def _recipe(planner: Planner, given: ExpertSettings, expert: Expert, size: Sized, seconds: float) -> Recipe:
    labelled = planner.fingerprint.labelled
    patches = sum(
        size.tiles(shape.extent, round(shape.extent[0] / facts.grid.spacing[0]), planner.settings.tile_step)
        for facts in labelled
        if (shape := facts.shapes.get(expert.label))
    )
    recipe = planner.scheduler.fine_tuning(
        given, size, seconds, patches, planner.recipes[ISOTROPIC], expert.start
    )
    if expert.start == "generalist" and not given.learning_rate and recipe.steps < ZOOM_STEPS:
        # So few steps at the full rate would only shake it.
        rate = round(recipe.learning_rate * recipe.steps / ZOOM_STEPS, 6)
        recipe = recipe.model_copy(
            update={"learning_rate": rate, "head_learning_rate": given.head_learning_rate or rate}
        )
    brief = expert.start != "random" and recipe.steps < TRUE_LABEL_STEPS
    if brief and all(f.complete for f in labelled) and "pseudo_weight" not in given.model_fields_set:
        return recipe.model_copy(update={"pseudo_weight": 0.0})
    return recipe


def _explain(
    planner: Planner, given: ExpertSettings, group: Group, size: Sized, recipes: list[Recipe]
) -> None:
    longest = max(recipes, key=lambda recipe: recipe.steps)
    start = (
        "their trained weights"
        if all(recipe.start for recipe in recipes)
        else _STARTS[given.start].format(planner.role)
    )
    choice = f"{', '.join(group.organs)}: {size.configuration.resolution}, from {start}"
    choice += "" if longest.pseudo_weight else ", on true labels alone"
    reason = f"under {NARROW_VOXELS} of the {planner.role}'s voxels wide; " if group.zoom > 1 else ""
    reason += f"{format_duration(sum(recipe.expected_seconds for recipe in recipes))} in all"
    planner.decide("experts", f"{choice}; up to {longest.summary}", f"{reason}; {longest.limit(given)}")
