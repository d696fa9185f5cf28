"""Every trainer in two gloo processes, as `nnUNetv2_train -num_gpus 2` runs it on GPUs."""

import subprocess
import sys

import torch
from support import ROOT, make_trainer
from torch import distributed

from nnseg_ext.data.workspace import Workspace
from nnseg_ext.networks import devices
from nnseg_ext.planning.plans import Plans
from nnseg_ext.training import comparators
from nnseg_ext.training.fold import Fold

COMPARATORS = ("Generalist", "EntropyMin", "MeanTeacher", "CrossPseudo", "Bidirectional", "Student")
# A stage that is trained again outdates those after it, so the last comes first.
LINES = [
    ("expert_liver", "AtlasExpert"),
    ("3d_locator", "Locator"),
    *(("3d_iso", name) for name in COMPARATORS),
    ("2d", "SwinTeacher"),
]


def last_gradients(fold, configuration, name):
    """In float32 and without random draws in the networks, which differ from process to process."""
    trainer = make_trainer(fold, configuration, f"nnUNetTrainer{name}")
    trainer.recipe = trainer.recipe.model_copy(update={"learning_rate": 0, "head_learning_rate": 0})
    trainer.initialize()
    for module in trainer.networks.modules():
        module.drop_prob = 0
    return trainer, lambda: [
        weight.grad for weight in trainer.networks.parameters() if weight.grad is not None
    ]


def test_two_processes_get_the_gradients_of_one_on_the_joined_batch(copy, monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "low_precision", lambda device: None)
    monkeypatch.setattr(comparators, "NOISE", 0)
    expected = {}
    for line in LINES:
        trainer, gradients = last_gradients(copy, *line)
        patches = trainer.training_patches()
        for step in range(trainer.recipe.steps):
            trainer.step(patches, step)
        expected[line] = gradients()

    command = [sys.executable, __file__, copy.workspace.raw.parent, tmp_path]
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'tests'}")
    processes = [subprocess.Popen([*command, str(rank)]) for rank in "01"]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for line in LINES:
        found = torch.load(tmp_path / f"{line[1]}.pt")
        assert max(gradient.abs().max() for gradient in found) > 1e-3
        torch.testing.assert_close(
            found, expected[line], atol=2e-4, rtol=1e-2, msg=lambda text, line=line: f"{line}: {text}"
        )


if __name__ == "__main__":
    from pathlib import Path

    work, results, rank = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
    torch.set_num_threads(1)
    devices.low_precision, comparators.NOISE = lambda device: None, 0
    distributed.init_process_group("gloo", f"file://{results}/meeting", world_size=2, rank=rank)
    workspace = Workspace.under(work)
    for line in LINES:
        fold = Fold(workspace, Plans.read(next(workspace.preprocessed.glob("Dataset*"))), 0)
        trainer, gradients = last_gradients(fold, *line)
        trainer.run_training()
        trainer.perform_actual_validation()
        if rank == 1:
            torch.save(gradients(), results / f"{line[1]}.pt")
    distributed.destroy_process_group()
