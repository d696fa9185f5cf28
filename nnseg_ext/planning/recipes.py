"""Steps, optimiser and mirroring for the time that a stage has."""

import math
from collections.abc import Sequence
from typing import Literal

from nnseg_ext.planning.plans import Recipe
from nnseg_ext.planning.settings import Optimizer, StageSettings, Training

# nnU-Net's SGD and mirroring pay off over long runs. In short ones Muon without mirroring learns far more.
LONG_RUN_STEPS = 25_000
MIN_EPOCHS = 10
# Slices turned upside down are as costly to learn as mirrored ones, and have left and right swapped.
SMALL_ROTATION = 30

Start = Literal["random", "transformer", "imagenet", "generalist"]
"""`transformer` is random weights too, in a network that a U-Net's rate would derail."""
SGD_RATES: dict[Start, float] = {"random": 1e-2, "transformer": 1e-2, "imagenet": 1e-2, "generalist": 1e-3}
# For a short run and for a long one.
ADAM_RATES: dict[Start, tuple[float, float]] = {
    "random": (5e-3, 1e-3),
    "transformer": (1e-3, 3e-4),
    "imagenet": (1.5e-4, 1e-4),
    "generalist": (5e-4, 1e-4),
}
# The networks that get Muon bear higher rates than Adam's in a short run.
MUON_RATES = ADAM_RATES | {"random": (1e-2, 1e-3), "imagenet": (3e-4, 1e-4), "generalist": (2e-3, 1e-4)}
# Adam moves a weight by about its rate each step. At the body's rate, a new head would need thousands of
# steps before a small organ's logit could pass the background's.
NEW_HEAD_RATE = 1.5e-2


def make_recipe(
    given: StageSettings,
    seconds: float,
    step_seconds: float,
    steps_per_pass: int,
    patch: Sequence[int],
    sided: bool,
    deep_supervision: bool,
    start: Start = "random",
    new_head: bool = True,
    parent: Recipe | None = None,
) -> Recipe:
    """`parent` is the recipe of the network that this one starts from, and sets its defaults.

    `sided` structures are never mirrored along the last axis, which runs from left to right.
    """
    epochs = given.epochs
    per_epoch = steps_per_pass if given.steps_per_epoch == "pass" else given.steps_per_epoch
    if epochs * per_epoch * step_seconds > seconds:
        steps = max(int(seconds / step_seconds), 1)
        epochs = min(epochs, steps, max(math.ceil(steps / per_epoch), MIN_EPOCHS))
        per_epoch = steps // epochs

    is_long = epochs * per_epoch >= LONG_RUN_STEPS
    usual: Optimizer = "sgd" if is_long else "muon" if start == "random" else "adamw"
    optimizer = given.optimizer or (parent.optimizer if parent else usual)
    rates = (MUON_RATES if optimizer == "muon" else ADAM_RATES)[start]
    rate = given.learning_rate or (SGD_RATES[start] if optimizer == "sgd" else rates[is_long])
    fast_head = new_head and optimizer != "sgd" and not is_long and given.learning_rate is None
    mirror = given.mirror if given.mirror is not None else bool(parent.mirror_axes) if parent else is_long
    training = given.model_dump(include=set(Training.model_fields))
    if parent and parent.distort == "strong" and "distort" not in given.model_fields_set:
        training["distort"] = "strong"
    return Recipe(
        **training,
        epochs=epochs,
        steps_per_epoch=per_epoch,
        optimizer=optimizer,
        learning_rate=rate,
        head_learning_rate=given.head_learning_rate or (NEW_HEAD_RATE if fast_head else rate),
        mirror_axes=tuple(range(len(patch) - sided)) if mirror else (),
        max_rotation=min(_nnunet_rotation(patch), 180 if is_long and not sided else SMALL_ROTATION),
        deep_supervision=deep_supervision,
        expected_seconds=round(epochs * per_epoch * step_seconds, 1),
    )


def is_flat(patch: Sequence[int]) -> bool:
    """nnU-Net turns and scales such a 3D patch within its slices only."""
    return len(patch) == 3 and max(patch) > 3 * patch[0]


def _nnunet_rotation(patch: Sequence[int]) -> float:
    if len(patch) == 2:
        return 15 if max(patch) > 1.5 * min(patch) else 180
    return 180 if is_flat(patch) else 30
