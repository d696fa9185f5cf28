"""Steps, optimiser and mirroring for the time that a stage has."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from nnseg_ext.planning.plans import Recipe
from nnseg_ext.planning.settings import Optimizer, StageSettings, Training

# The steps of a short run and of nnU-Net's. Between them, learning rates fall evenly on a log scale.
RUN_STEPS = (5_000, 250_000)
MIN_EPOCHS = 10
# Slices turned upside down are as costly to learn as mirrored ones, and have left and right swapped.
ROTATION, NARROW_ROTATION = 30, 15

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

    def by_length(short: float, long: float) -> float:
        log_rate = np.interp(math.log(epochs * per_epoch), np.log(RUN_STEPS), np.log([short, long]))
        return float(f"{math.exp(log_rate):.3g}")

    usual: Optimizer = "muon" if start == "random" else "adamw"
    optimizer = given.optimizer or (parent.optimizer if parent else usual)
    rates = (MUON_RATES if optimizer == "muon" else ADAM_RATES)[start]
    rate = given.learning_rate or (SGD_RATES[start] if optimizer == "sgd" else by_length(*rates))
    fast_head = new_head and optimizer != "sgd" and given.learning_rate is None
    mirror = given.mirror if given.mirror is not None else bool(parent and parent.mirror_axes)
    training = given.model_dump(include=set(Training.model_fields))
    if parent and parent.distort == "strong" and "distort" not in given.model_fields_set:
        training["distort"] = "strong"
    return Recipe(
        **training,
        epochs=epochs,
        steps_per_epoch=per_epoch,
        optimizer=optimizer,
        learning_rate=rate,
        head_learning_rate=given.head_learning_rate
        or (by_length(NEW_HEAD_RATE, rates[1]) if fast_head else rate),
        mirror_axes=tuple(range(len(patch) - sided)) if mirror else (),
        max_rotation=NARROW_ROTATION if len(patch) == 2 and max(patch) > 1.5 * min(patch) else ROTATION,
        deep_supervision=deep_supervision,
        expected_seconds=round(epochs * per_epoch * step_seconds, 1),
    )


def is_flat(patch: Sequence[int]) -> bool:
    """nnU-Net turns and scales such a 3D patch within its slices only."""
    return len(patch) == 3 and max(patch) > 3 * patch[0]
