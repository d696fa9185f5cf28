"""Seconds for one training step, with loading and augmentation. `speed.py` runs this for each trainer.

Prints them as JSON. For our trainers it also times steps on a batch that is ready, which shows how much of
a step is spent on data.
"""

import json
import os
import time
from collections.abc import Callable
from types import SimpleNamespace

import torch
import typer
from nnunetv2.run.run_training import get_trainer_from_args

from nnseg_ext.planning.plans import ISOTROPIC, PLANS_NAME

MIN_STEPS = 3
SECONDS = {"cpu": 15, "cuda": 5}


def mean_seconds(step: Callable[[int], object], seconds: float, device: torch.device) -> float:
    """After a step that pays for choosing kernels, and on a GPU a few more."""

    def now() -> float:
        torch.zeros(1, device=device).item()  # Waits for the device.
        return time.perf_counter()

    for number in range(1 if device.type == "cpu" else 10):
        step(number)
    started, steps = now(), 0
    while steps < MIN_STEPS or time.perf_counter() - started < seconds:
        step(steps := steps + 1)
    return (now() - started) / steps


def main(dataset: str, trainer_name: str, device_name: str) -> None:
    device = torch.device(device_name)
    seconds = SECONDS.get(device.type, SECONDS["cpu"])
    torch.backends.cudnn.benchmark = True
    trainer = get_trainer_from_args(dataset, ISOTROPIC, "all", trainer_name, PLANS_NAME, device=device)
    if trainer_name == "nnUNetTrainer":
        trainer.on_train_start()
        torch.set_num_threads(os.cpu_count() or 1)  # As nnUNetv2_train does on a CPU.
        trainer.on_train_epoch_start()
        times = [mean_seconds(lambda _: trainer.train_step(next(trainer.dataloader_train)), seconds, device)]
        for loader in (trainer.dataloader_train, trainer.dataloader_val):
            loader._finish()
    else:
        trainer.initialize()
        patches, length = trainer.training_patches(), trainer.recipe.steps
        batch = patches.batch(0)
        times = [
            mean_seconds(lambda step, source=source: trainer.step(source, step % length), seconds, device)  # type: ignore[misc]
            for source in (patches, SimpleNamespace(batch=lambda _: batch))
        ]
    print(f"seconds: {json.dumps(times)}")


if __name__ == "__main__":
    typer.run(main)
