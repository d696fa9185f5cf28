"""The 3D teacher: the student's first steps, on true labels alone."""

from __future__ import annotations

from nnseg_ext.planning.plans import TEACHER_3D
from nnseg_ext.stages.network import NetworkStage


class Teacher3D(NetworkStage):
    """The student plans it, and goes on from its weights."""

    title = "3D teacher"
    configuration, trainer = TEACHER_3D, "nnUNetTrainerTeacher3D"
    carries_over, on_demand = False, True
