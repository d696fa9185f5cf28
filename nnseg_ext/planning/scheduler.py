"""Each stage's recipe for the time that the planner gives it, with the reasons."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from nnseg_ext.data.dataset import Dataset
from nnseg_ext.data.files import digest
from nnseg_ext.networks.build import NETWORKS
from nnseg_ext.planning.configurations import SIZES, Configuration
from nnseg_ext.planning.effects import WITH_IMAGENET
from nnseg_ext.planning.experts import NARROW_VOXELS, TRUE_LABEL_STEPS, Group, group_experts, zoomed
from nnseg_ext.planning.fingerprint import CaseFacts, Fingerprint
from nnseg_ext.planning.hardware import Hardware
from nnseg_ext.planning.plans import (
    ISOTROPIC,
    LOCATOR,
    REFINER,
    TEACHER,
    Expert,
    Recipe,
)
from nnseg_ext.planning.recipes import LONG_RUN_STEPS, make_recipe
from nnseg_ext.planning.settings import (
    MethodName,
    NetworkSettings,
    Settings,
    StageSettings,
    StudentSettings,
    TeacherSettings,
    format_duration,
)
from nnseg_ext.planning.sizing import Sized
from nnseg_ext.planning.start import Start
from nnseg_ext.planning.structures import mirrored_pairs

# The methods that learn from unlabelled scans, and their step in plain steps.
SEMI_SUPERVISED = {
    "teacher_student": 1.0,
    "entropy_min": 1.05,
    "mean_teacher": 1.2,
    "cross_pseudo": 2.0,
    "bidirectional": 2.0,
}
# With a better teacher this loses Dice.
WEAK_TEACHER_STEPS, WARY_STUDENT = 400, {"pseudo_weight": 0.3, "handover": 1.0}
# A U-Net that sees each labelled voxel this often learns its shapes by heart. Before that, bends slow it,
# or help some structures at the cost of others.
STRONG_BEND_VIEWS = 400
NNUNET_RECIPE = {"optimizer": "sgd", "mirror": True, "deep_supervision": True}


@dataclass(frozen=True)
class Scheduler:
    dataset: Dataset
    fingerprint: Fingerprint
    settings: Settings
    hardware: Hardware
    method: MethodName
    decide: Callable[[str, str, str], None]
    """Records a topic, the choice and its reason."""
    start: Start | None = None

    @cached_property
    def sided(self) -> list[str]:
        """The structures whose name says left or right, or that have a counterpart on the other side."""
        names, paired = (
            self.dataset.names,
            mirrored_pairs([facts.shapes for facts in self.fingerprint.labelled]),
        )
        return [name for name, label in names.classes.items() if label in paired or name in names.sided()]

    def network(self, name: str, size: Sized, seconds: float, unlabelled: list[CaseFacts]) -> Recipe:
        stages = {
            TEACHER: self.settings.teacher,
            ISOTROPIC: self.settings.student,
            LOCATOR: self.settings.locator,
        }
        given: NetworkSettings = stages[name]
        configuration, labelled = size.configuration, self.fingerprint.labelled
        patch, step_seconds = configuration["patch_size"], size.speed.step
        if name == TEACHER:
            patches = sum(size.tiles(f.extent, f.annotated_slices, self.settings.tile_step) for f in labelled)
        else:
            patches = sum(size.scan_tiles(facts, self.settings.tile_step) for facts in labelled + unlabelled)
        if name == ISOTROPIC:
            step_seconds *= SEMI_SUPERVISED.get(self.method, 1)
        if name == ISOTROPIC and self.method == "nnunet":
            given, channels = (
                given.model_copy(update=NNUNET_RECIPE),
                len(self.fingerprint.cases[0].hounsfield),
            )
            step_seconds = self.hardware.speed(configuration, channels, self.dataset.names.ignore, True).step
        network, weights, goes_on = "unet", "random", self.start is not None and name in self.start.networks
        if isinstance(given, TeacherSettings | StudentSettings):
            network = given.network
            if goes_on and len(patch) == (2 if name == TEACHER else 3):
                network = next(
                    key
                    for key, path in NETWORKS.items()
                    if path == configuration["architecture"]["network_class_name"]
                )
            weights = given.weights if network in WITH_IMAGENET else weights
        if weights not in ("random", "imagenet") and not goes_on:
            from nnseg_ext.networks.imagenet import check_weights  # Loads timm, which is slow.

            check_weights(network, Path(weights))
        if name == TEACHER and not given.optimizer:
            # nnU-Net's SGD makes Swin networks diverge.
            given = given.model_copy(update={"optimizer": "muon" if network == "swin_light" else "adamw"})
        recipe = make_recipe(
            given,
            seconds,
            step_seconds,
            math.ceil(patches / configuration["batch_size"]),
            patch,
            sided=bool(self.sided),
            deep_supervision=given.deep_supervision
            and "strides" in configuration["architecture"]["arch_kwargs"],
            start="imagenet" if weights != "random" else "transformer" if network in SIZES else "random",
        ).model_copy(
            update={"weights": "random", "start": self._start_name(name)} if goes_on else {"weights": weights}
        )
        if self.method == "classical":
            self.decide(
                "atlases", f"{configuration['spacing'][0]:g} mm", "the spacing that a network would get"
            )
            return recipe.model_copy(update={"expected_seconds": 0, "mirror_axes": ()})
        if name == ISOTROPIC and network in ("unet", "resenc") and self.method != "nnunet":
            recipe = self._bend_more(recipe, size)
        role = {TEACHER: "teacher", ISOTROPIC: "generalist", LOCATOR: "locator"}[name]
        origin = " from trained weights" if goes_on else "" if weights == "random" else " from ImageNet"
        choice = (
            f"{network}{origin}, {configuration['spacing'][0]:g} mm, "
            f"patch {' x '.join(map(str, patch))}, width {size.width}, batch {configuration['batch_size']}; "
            f"{_schedule(recipe)}"
        )
        reason = f"{step_seconds:.2f} s a step, so {format_duration(recipe.expected_seconds)}"
        self.decide(f"{role} ({name})", choice, reason + _limit(recipe, given))
        return recipe

    def _start_name(self, stage: str) -> str:
        assert self.start is not None
        return digest([self.start.identity, stage, list(self.dataset.names.structures), self.settings.seed])

    def _bend_more(self, recipe: Recipe, size: Sized) -> Recipe:
        configuration, labelled = size.configuration, self.fingerprint.labelled
        patches = recipe.steps * configuration["batch_size"] / (2 if self.method in SEMI_SUPERVISED else 1)
        view = np.multiply(configuration["patch_size"], configuration["spacing"])
        views = patches / sum(np.maximum(facts.extent / view, 1).prod() for facts in labelled)
        is_set = "distort" in self.settings.student.model_fields_set
        if is_set or views < STRONG_BEND_VIEWS or recipe.steps >= LONG_RUN_STEPS:
            return recipe
        self.decide("augmentation", "stronger bends", f"each labelled scan is seen about {views:.0f} times")
        return recipe.model_copy(update={"distort": "strong"})

    def trust_less(self, student: Recipe, teacher: Recipe) -> Recipe:
        if (
            teacher.steps >= WEAK_TEACHER_STEPS
            or teacher.start
            or self.settings.student.model_fields_set & WARY_STUDENT.keys()
        ):
            return student
        reason = f"a teacher with under {WEAK_TEACHER_STEPS} steps is soon worse than its student"
        self.decide("trust", "pseudo-labels count less, and give way to entropy minimisation", reason)
        return student.model_copy(update=WARY_STUDENT)

    def _follower_recipe(
        self, given: StageSettings, size: Sized, seconds: float, patches: int, parent: Recipe, start: str
    ) -> Recipe:
        """For a stage with the generalist's network."""
        patch = size.configuration["patch_size"]
        return make_recipe(
            given,
            seconds,
            size.speed.step,
            math.ceil(patches / size.configuration["batch_size"]),
            patch,
            sided=bool(self.sided),
            deep_supervision=parent.deep_supervision,
            start="random" if start == "random" else "generalist",
            new_head=start != "generalist",
            parent=parent,
        )

    def refiner(self, size: Sized, seconds: float, parent: Recipe) -> Recipe:
        given, patches = (
            self.settings.refiner,
            sum(size.scan_tiles(f, self.settings.tile_step) for f in self.fingerprint.labelled),
        )
        recipe = self._follower_recipe(given, size, seconds, patches, parent, "generalist")
        reason = format_duration(recipe.expected_seconds) + _limit(recipe, given)
        self.decide(f"refiner ({REFINER})", _schedule(recipe), reason)
        return recipe

    def experts(
        self, organs: list[str], size: Sized, seconds: float, parent: Recipe
    ) -> Iterator[tuple[str, Configuration, Recipe]]:
        given, spacing = self.settings.expert, size.configuration["spacing"][0]
        labels = {organ: self.dataset.names.classes[organ] for organ in organs}
        trained = {
            organ: found.configuration
            for organ, label in labels.items()
            if self.start and (found := self.start.expert(label, self.dataset.names))
        }
        if trained and not given.zoom:
            # A shorter round would else give up the finer grid that the experts know.
            given = given.model_copy(
                update={"zoom": round(spacing / min(own["spacing"][0] for own in trained.values()), 1)}
            )
        for group in group_experts(labels, self.fingerprint, spacing, given, seconds / size.speed.step):
            own, recipes = zoomed(size.configuration, group.zoom), []
            own_size = Sized(size.configuration | own, size.speed)
            for organ in group.organs:
                expert = Expert(organ=organ, label=labels[organ], start=given.start)
                recipes.append(self._expert_recipe(expert, own_size, group.share * seconds, parent))
                configuration = {"inherits_from": ISOTROPIC, "expert": expert.model_dump(), **own}
                before = trained.get(organ)
                if before and (before["spacing"], before["expert"]["start"]) == (
                    own_size.configuration["spacing"],
                    given.start,
                ):
                    recipes[-1] = recipes[-1].model_copy(
                        update={"start": self._start_name(f"expert {organ}")}
                    )
                yield f"expert_{self.dataset.names.slugs[organ]}", configuration, recipes[-1]
            self._explain_experts(group, own_size, recipes)

    def _expert_recipe(self, expert: Expert, size: Sized, seconds: float, parent: Recipe) -> Recipe:
        given, labelled = self.settings.expert, self.fingerprint.labelled
        patches = sum(
            size.tiles(shape.extent, round(shape.extent[0] / facts.grid.spacing[0]), self.settings.tile_step)
            for facts in labelled
            if (shape := facts.shapes.get(expert.label))
        )
        recipe = self._follower_recipe(given, size, seconds, patches, parent, expert.start)
        brief = expert.start != "random" and recipe.steps < TRUE_LABEL_STEPS
        if brief and all(f.complete for f in labelled) and "pseudo_weight" not in given.model_fields_set:
            return recipe.model_copy(update={"pseudo_weight": 0.0})
        return recipe

    def _explain_experts(self, group: Group, size: Sized, recipes: list[Recipe]) -> None:
        longest = max(recipes, key=lambda recipe: recipe.steps)
        start = {
            "generalist": "the generalist",
            "new_head": "the generalist with a random head",
            "random": "random weights",
        }[self.settings.expert.start]
        start = "their trained weights" if all(recipe.start for recipe in recipes) else start
        choice = f"{', '.join(group.organs)}: {size.configuration['spacing'][0]:g} mm, from {start}"
        choice += "" if longest.pseudo_weight else ", on true labels alone"
        reason = f"under {NARROW_VOXELS} of the generalist's voxels wide; " if group.zoom > 1 else ""
        reason += f"{format_duration(sum(recipe.expected_seconds for recipe in recipes))} in all"
        self.decide(
            "experts", f"{choice}; up to {_schedule(longest)}", reason + _limit(longest, self.settings.expert)
        )

    def explain_mirroring(self, recipes: dict[str, Recipe]) -> None:
        if not any(recipe.mirror_axes for recipe in recipes.values()):
            self.decide("mirroring", "none", "it pays off in long runs only, unless set")
        elif self.sided:
            self.decide(
                "mirroring", "never left to right, and small turns", f"{', '.join(self.sided)} have a side"
            )
        else:
            self.decide("mirroring", "along every axis", "no structure has a side")


def _schedule(recipe: Recipe) -> str:
    return f"{recipe.steps} steps of {recipe.optimizer} at {recipe.learning_rate:g}"


def _limit(recipe: Recipe, given: StageSettings) -> str:
    full = recipe.epochs == given.epochs and given.steps_per_epoch in ("pass", recipe.steps_per_epoch)
    return "; its full length" if full else "; cut to its share of the budget"
