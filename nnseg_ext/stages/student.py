"""The generalist: the 3D network for all structures. With pseudo-labels it is the student."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field

from nnseg_ext.errors import InputError
from nnseg_ext.networks.catalogue import NETWORKS, is_nnunets
from nnseg_ext.networks.configuration import Configuration
from nnseg_ext.planning.catalogue import METHODS, MethodSpec
from nnseg_ext.planning.plans import ISOTROPIC, TEACHER, TEACHER_3D
from nnseg_ext.planning.settings import (
    Pretrained,
    networks_for,
)
from nnseg_ext.stages.base import Planned
from nnseg_ext.stages.network import NetworkStage
from nnseg_ext.stages.teacher import teacher_worth

if TYPE_CHECKING:
    from nnseg_ext.planning.planner import Planner
    from nnseg_ext.planning.plans import Plans, Recipe
    from nnseg_ext.planning.sizing import Sized

# With a better teacher this loses Dice.
WEAK_TEACHER_STEPS, WARY_STUDENT = 400, {"pseudo_weight": 0.3, "handover": 1.0}
# A U-Net that sees each labelled voxel this often learns its shapes by heart. Before that, strong elastic
# deformation slows it, or helps some structures at the cost of others.
STRONG_DEFORMATION_VIEWS = 400


class StudentSettings(Pretrained):
    network: Annotated[str, networks_for("student")] = "unet"
    supervised_share: Annotated[float, Field(ge=0, lt=1)] = 0.4


class Student(NetworkStage):
    title = section = "student"
    configuration, settings_type, round_share = ISOTROPIC, StudentSettings, 0.35
    is_base = takes_pseudo_labels = True

    @classmethod
    def is_wanted(cls, planner: Planner) -> bool:
        if (
            planner.method.stock_recipe
            and not NETWORKS[planner.settings.section(cls.title).network].is_nnunets
        ):
            raise InputError("The method nnunet trains nnU-Net's own networks: unet, resenc or unet2d.")
        if planner.method.stock_recipe and any(
            case.note.not_annotated for case in planner.dataset.cases.values()
        ):
            raise InputError("The method nnunet would learn unannotated structures as background.")
        return planner.method.trainer is not None

    @classmethod
    def size(cls, planner: Planner, given: StudentSettings, seconds: float) -> Sized:
        sizer, spacing = planner.sizer, planner.settings.spacing
        size = sizer.choose(
            ISOTROPIC, given, spacing, sizer.rungs(ISOTROPIC, cls.title, given, spacing), seconds
        )
        return with_room_for_unlabelled(planner, size)

    @classmethod
    def reserve(cls, planner: Planner) -> float:
        """Without a teacher, `nnseg run` ends by filling in the partial labels with this network."""
        if not planner.refits or planner.method.reads == "pseudo_labels":
            return 0
        scans = [own for own in planner.fingerprint.labelled if own.case.name in planner.cohort.to_complete]
        return planner.predict_seconds(planner.sized[cls.title], scans)

    @classmethod
    def plan(cls, planner: Planner, given: StudentSettings, seconds: float) -> Planned:
        size, method, sizer = planner.sized[cls.title], planner.method, planner.sizer
        own, step = size.configuration, size.speed.step * method.step_cost
        if method.stock_recipe:
            given = given.model_copy(update=method.stock_recipe)
            step = planner.hardware.speed(own, sizer.channels, sizer.classes, True).step
        size = replace(size, speed=replace(size.speed, step=step))
        patches = size.scan_tiles(
            planner.fingerprint.labelled + planner.unlabelled, planner.settings.tile_step
        )
        recipe = planner.scheduler.network(ISOTROPIC, given, size, seconds, patches)
        if is_nnunets(own) and len(own.patch_size) == 3 and not method.stock_recipe:
            recipe = _deform_more(planner, given, own, recipe)
        planner.scheduler.explain(f"{planner.role} ({ISOTROPIC})", given, size, recipe)
        if TEACHER in planner.recipes and given.supervised_share and recipe.epochs > 1:
            share = given.supervised_share
            if "supervised_share" not in given.model_fields_set:
                share = 1 - (1 - share) * teacher_worth(planner) ** 0.5
            first = int(np.clip(round(recipe.epochs * share), 1, recipe.epochs - 1))
            teaching, recipe = recipe.with_epochs(first), recipe.with_epochs(recipe.epochs - first)
            planner.decide(
                f"3D teacher ({TEACHER_3D})",
                f"the first {teaching.steps} of those steps, on true labels alone",
                "it sees the slices above and below, so it errs in other places than the 2D teacher",
            )
            yield TEACHER_3D, {"inherits_from": ISOTROPIC}, teaching
        yield (
            ISOTROPIC,
            own.to_json(),
            _trust_less(planner, given, recipe),
        )

    @classmethod
    def names(cls, plans: Plans) -> list[str]:
        return [ISOTROPIC] if METHODS[plans.pipeline.method].trainer else []

    @property
    def method(self) -> MethodSpec:
        return METHODS[self.chosen_method or self.fold.plans.pipeline.method]

    @property
    def is_taught(self) -> bool:
        return self.method.reads == "pseudo_labels"

    @property
    def role(self) -> str:
        return self.title if self.fold.plans.pipeline.taught else "generalist"

    @property
    def _follows_3d_teacher(self) -> bool:
        return self.is_taught and TEACHER_3D in self.fold.plans.configurations

    @property
    def recipe(self) -> Recipe:
        """Another method on the same plans gets the 3D teacher's steps too, or it would be no fair match."""
        own, first = super().recipe, self.fold.plans.recipes.get(TEACHER_3D)
        return own.with_epochs(own.epochs + first.epochs) if first and not self.is_taught else own

    @property
    def start(self) -> str | None:
        return None if self._follows_3d_teacher else super().start

    def start_weights(self, network: Any) -> None:
        if self._follows_3d_teacher:
            network.load_state_dict(self.fold.networks[TEACHER_3D].weights())
        else:
            super().start_weights(network)

    def check(self) -> None:
        if self.is_taught and not self.fold.plans.pipeline.taught:
            raise InputError(
                "These plans have no teacher, so no student either. Use -tr nnUNetTrainerGeneralist."
            )
        if self.method.reads == "scans" and not self.fold.split.pseudo_labelled:
            raise InputError(
                f"{self.trainer_name} needs unlabelled scans or slices, and these plans use none."
            )


def with_room_for_unlabelled(planner: Planner, size: Sized) -> Sized:
    if planner.method.reads and size.configuration.batch_size < 2:
        raise InputError("A batch needs 2 patches or more: one labelled, one unlabelled.")
    return size


def _deform_more(planner: Planner, given: StudentSettings, own: Configuration, recipe: Recipe) -> Recipe:
    views = planner.views(own, recipe.steps * (1 - planner.unlabelled_share if planner.method.reads else 1))
    if "distort" in given.model_fields_set or views < STRONG_DEFORMATION_VIEWS:
        return recipe
    planner.decide(
        "augmentation", "stronger elastic deformation", f"each labelled scan is seen about {views:.0f} times"
    )
    return recipe.model_copy(update={"distort": "strong"})


def _trust_less(planner: Planner, given: StudentSettings, recipe: Recipe) -> Recipe:
    teacher, second = map(planner.recipes.get, (TEACHER, TEACHER_3D))
    # Pseudo-labels are better where true slices or strokes hold them in place.
    if second and (second.steps >= WEAK_TEACHER_STEPS or planner.lacks_labels or planner.cohort.partial):
        return recipe
    if (
        not teacher
        or teacher.steps >= WEAK_TEACHER_STEPS
        or teacher.start
        or given.model_fields_set & WARY_STUDENT.keys()
    ):
        return recipe
    reason = f"a teacher with under {WEAK_TEACHER_STEPS} steps is soon worse than its student"
    planner.decide("trust", "pseudo-labels count less, and give way to entropy minimisation", reason)
    return recipe.model_copy(update=WARY_STUDENT)
