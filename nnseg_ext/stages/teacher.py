"""The teacher: a 2D network that learns the annotated slices."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Annotated

from nnseg_ext.networks.catalogue import NETWORKS, network_name
from nnseg_ext.planning.plans import TEACHER
from nnseg_ext.planning.settings import (
    Edge,
    Pretrained,
    Spacing,
    networks_for,
)
from nnseg_ext.stages.base import Planned
from nnseg_ext.stages.network import NetworkStage

if TYPE_CHECKING:
    from nnseg_ext.planning.planner import Planner
    from nnseg_ext.planning.sizing import Sized
    from nnseg_ext.planning.start import Start

FEW_PATIENTS = 6


class TeacherSettings(Pretrained):
    network: Annotated[str, networks_for("teacher")] = "swin_light"
    patch: tuple[Edge, Edge] | None = None  # type: ignore[assignment]
    spacing: Spacing | None = None


def teacher_worth(planner: Planner) -> float:
    """From 0 to 1. ImageNet stands in for patients, so it adds less the more of them the 3D network sees.

    Only validation can then keep a brief teacher from doing harm.
    """
    checked = planner.validates and planner.settings.section("student").supervised_share
    return min(FEW_PATIENTS / len(planner.cohort.patients), 1) if checked else 1


class Teacher(NetworkStage):
    title = section = "teacher"
    configuration, trainer = TEACHER, "nnUNetTrainerSwinTeacher"
    settings_type, round_share, is_base = TeacherSettings, 0.05, True

    @classmethod
    def is_wanted(cls, planner: Planner) -> bool:
        """Imported pseudo-labels take its place as far as they go."""
        cases = [*planner.cohort.partial, *planner.cohort.unlabelled]
        return planner.method.reads == "pseudo_labels" and any(map(planner.dataset.needs_teacher, cases))

    @classmethod
    def share(cls, planner: Planner, given: TeacherSettings) -> float:
        """It is worth less time where its labels fill less of a batch."""
        return given.share * teacher_worth(planner) * math.sqrt(2 * planner.unlabelled_share)

    @classmethod
    def size(cls, planner: Planner, given: TeacherSettings, seconds: float) -> Sized:
        rungs = planner.sizer.rungs(TEACHER, cls.title, given, given.spacing)
        return planner.sizer.choose(TEACHER, given, given.spacing, rungs, seconds)

    @classmethod
    def plan(cls, planner: Planner, given: TeacherSettings, seconds: float) -> Planned:
        size, step = planner.sized[cls.title], planner.settings.tile_step
        patches = sum(size.tiles(f.extent, f.annotated_slices, step) for f in planner.fingerprint.labelled)
        usual = NETWORKS[network_name(size.configuration) or ""].teacher_optimizer
        given = given.model_copy(update={"optimizer": given.optimizer or usual})
        recipe = planner.scheduler.network(TEACHER, given, size, seconds, patches)
        planner.scheduler.explain(f"teacher ({TEACHER})", given, size, recipe)
        yield TEACHER, size.configuration.to_json(), recipe

    @classmethod
    def goes_on(cls, planner: Planner, start: Start) -> bool:
        return TEACHER in start.networks
