"""Steps, optimiser and mirroring for the time that a stage has."""

import math

from nnseg_ext.planning.plans import Recipe
from nnseg_ext.planning.settings import Optimizer, StageSettings, Training

# nnU-Net's SGD and mirroring pay off over long runs. In short ones AdamW without mirroring learns far more.
LONG_RUN_STEPS = 25_000
MIN_EPOCHS = 10
RATES: dict[Optimizer, float] = {"sgd": 1e-2, "adam": 3e-3, "adamw": 3e-3}
# Shares of those rates for a network that starts from trained weights.
SHORT_FINE_TUNING, LONG_FINE_TUNING = 1 / 6, 1 / 30


def make_recipe(
    given: StageSettings,
    seconds: float,
    step_seconds: float,
    steps_per_pass: int,
    mirror_axes: tuple[int, ...],
    deep_supervision: bool,
    pretrained: bool = False,
    parent: Recipe | None = None,
) -> Recipe:
    """`parent` is the recipe of the network that this one starts from, and sets its defaults."""
    epochs = given.epochs
    per_epoch = steps_per_pass if given.steps_per_epoch == "pass" else given.steps_per_epoch
    if epochs * per_epoch * step_seconds > seconds:
        steps = max(int(seconds / step_seconds), 1)
        epochs = min(epochs, steps, max(math.ceil(steps / per_epoch), MIN_EPOCHS))
        per_epoch = steps // epochs

    is_long = epochs * per_epoch >= LONG_RUN_STEPS
    optimizer = given.optimizer or (parent.optimizer if parent else "sgd" if is_long else "adamw")
    rate = RATES[optimizer]
    if pretrained or parent:
        rate *= LONG_FINE_TUNING if is_long else SHORT_FINE_TUNING
    mirror = given.mirror if given.mirror is not None else bool(parent.mirror_axes) if parent else is_long
    return Recipe(
        **given.model_dump(include=set(Training.model_fields)),
        epochs=epochs,
        steps_per_epoch=per_epoch,
        optimizer=optimizer,
        learning_rate=given.learning_rate or float(f"{rate:.2g}"),
        mirror_axes=mirror_axes if mirror else (),
        deep_supervision=deep_supervision,
        expected_seconds=round(epochs * per_epoch * step_seconds, 1),
    )
