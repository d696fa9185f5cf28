"""The last steps of the generalist and the experts, on the validation patients too."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from nnseg_ext.planning.catalogue import METHODS, MethodSpec
from nnseg_ext.planning.plans import FINAL_PREFIX, ISOTROPIC
from nnseg_ext.planning.settings import StageSettings, format_duration
from nnseg_ext.stages.base import Planned
from nnseg_ext.stages.expert import OrganExpert
from nnseg_ext.stages.network import NetworkStage

if TYPE_CHECKING:
    from nnseg_ext.planning.planner import Planner
    from nnseg_ext.planning.plans import Plans
    from nnseg_ext.training.patches import Patches
    from nnseg_ext.training.trainer import StageTrainer

# Of the learning rate and, at most, the steps of the training that it follows.
RATE_SHARE, LENGTH_SHARE = 0.3, 0.25


class Refit(NetworkStage):
    """The model gets these weights. Selection and later rounds use the earlier ones, to stay honest."""

    title = section = "final"
    configuration, trainer = FINAL_PREFIX, "nnUNetTrainerFinal"
    carries_over = False

    @classmethod
    def is_wanted(cls, planner: Planner) -> bool:
        asked = planner.refits if planner.settings.refit is None else planner.settings.refit
        own_loop = planner.method in (METHODS["supervised"], METHODS["teacher_student"])
        return asked and planner.validates and own_loop and not planner.settings.refine

    @classmethod
    def plan(cls, planner: Planner, given: StageSettings, seconds: float) -> Planned:
        parents = {
            name: recipe
            for name, recipe in planner.recipes.items()
            if name == ISOTROPIC or name.startswith(OrganExpert.configuration)
        }
        theirs = sum(recipe.expected_seconds for recipe in parents.values())
        share = min(seconds / max(theirs, 0.1), LENGTH_SHARE)
        planner.decide(
            "final training",
            f"{share:.0%} more steps, on the validation patients too",
            f"{format_duration(share * theirs)}; no drawing is left unused",
        )
        for name, parent in parents.items():
            steps, rate = (
                math.ceil(share * parent.steps),
                given.learning_rate or RATE_SHARE * parent.learning_rate,
            )
            epochs = math.ceil(steps / parent.steps_per_epoch)
            own = {
                "epochs": epochs,
                "steps_per_epoch": steps // epochs,
                "learning_rate": rate,
                "head_learning_rate": rate,
                "start": None,
                "patience": None,
                "expected_seconds": round(share * parent.expected_seconds, 1),
            }
            yield f"{FINAL_PREFIX}{name}", {"inherits_from": name}, parent.model_copy(update=own)

    @classmethod
    def names(cls, plans: Plans) -> list[str]:
        return [name for name in plans.configurations if name.startswith(FINAL_PREFIX)]

    @property
    def parent(self) -> NetworkStage:
        return self.fold.networks[self.name.removeprefix(FINAL_PREFIX)]

    @property
    def role(self) -> str:
        return f"final {self.parent.role}"

    @property
    def needs(self) -> list[str]:
        return [*self.parent.needs, self.parent.name]

    @property
    def method(self) -> MethodSpec:
        return self.parent.method

    @property
    def training_cases(self) -> list[str]:
        return self.fold.split.train + self.fold.split.validation

    def start_weights(self, network: Any) -> None:
        network.load_state_dict(self.parent.weights())

    def training_patches(self, trainer: StageTrainer) -> Patches:
        return self.parent.training_patches(trainer)

    def validation_patches(self, trainer: StageTrainer) -> Patches | None:
        return None
