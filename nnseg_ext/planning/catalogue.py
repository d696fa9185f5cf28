"""The tables of stages and methods. A new one is a file, and a line here."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from nnseg_ext.planning.plans import Plans
    from nnseg_ext.stages.base import Stage

# Each after those that it needs.
STAGES = [
    "nnseg_ext.stages.teacher:Teacher",
    "nnseg_ext.stages.teacher_3d:Teacher3D",
    "nnseg_ext.stages.pseudo_labels:PseudoLabels",
    "nnseg_ext.stages.student:Student",
    "nnseg_ext.stages.classical:Classical",
    "nnseg_ext.stages.refiner:Refiner",
    "nnseg_ext.stages.locator:Locator",
    "nnseg_ext.stages.atlas:OrganAtlas",
    "nnseg_ext.stages.expert:OrganExpert",
    "nnseg_ext.stages.refit:Refit",
]


@dataclass(frozen=True)
class MethodSpec:
    """A way to make the generalist."""

    trainer: str | None
    """Its name for `nnUNetv2_train -tr`. None if it trains no network."""
    loss: str = "nnseg_ext.training.methods:Method"
    reads: Literal["scans", "pseudo_labels"] | None = None
    """What it takes of unlabelled scans, which then fill up to half of each batch."""
    step_cost: float = 1
    """In supervised steps."""
    title: str | None = None
    loop: str = "nnseg_ext.training.trainer:StageTrainer"
    stock_recipe: Mapping[str, Any] = field(default_factory=dict)
    """If nnU-Net's own loop runs it, the settings that this fixes."""


_COMPARATORS = "nnseg_ext.training.comparators"
METHODS = {
    "teacher_student": MethodSpec(
        "nnUNetTrainerStudent",
        "nnseg_ext.training.methods:PseudoLabelled",
        "pseudo_labels",
        title="teacher and student",
    ),
    "supervised": MethodSpec("nnUNetTrainerGeneralist", title="supervised generalist"),
    "entropy_min": MethodSpec("nnUNetTrainerEntropyMin", f"{_COMPARATORS}:EntropyMin", "scans", 1.05),
    "mean_teacher": MethodSpec("nnUNetTrainerMeanTeacher", f"{_COMPARATORS}:MeanTeacher", "scans", 1.2),
    "cross_pseudo": MethodSpec("nnUNetTrainerCrossPseudo", f"{_COMPARATORS}:CrossTeaching", "scans", 2),
    "bidirectional": MethodSpec("nnUNetTrainerBidirectional", f"{_COMPARATORS}:Bidirectional", "scans", 2),
    "nnunet": MethodSpec(
        "nnUNetTrainerStock",
        loop="nnseg_ext.training.stock:StockTrainer",
        stock_recipe={"optimizer": "sgd", "mirror": True, "deep_supervision": True},
    ),
    "classical": MethodSpec(None),
}


def stage_types() -> list[type["Stage"]]:
    return list(map(resolve_name, STAGES))


def graph(plans: "Plans") -> dict[str, type["Stage"]]:
    """The stages of these plans by name, each after those that it needs."""
    return {name: kind for kind in stage_types() for name in kind.names(plans)}
