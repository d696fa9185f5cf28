"""Every stage through nnU-Net's own executables."""

import json

import numpy as np
import pytest
import torch
from nnunetv2.ensembling.ensemble import merge_files
from nnunetv2.evaluation.evaluate_predictions import compute_metrics
from nnunetv2.imageio.nibabel_reader_writer import NibabelIOWithReorient
from nnunetv2.run.run_training import run_training
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from support import CPU, DATASET, execute, planned, stored

from nnseg_ext.inference.checkpoints import FINAL, LATEST, read_checkpoint
from nnseg_ext.inference.predict import predict

LINES = [
    ("2d", "nnUNetTrainerSwinTeacher"),
    ("3d_iso", "nnUNetTrainerStudent"),
    ("3d_iso", "nnUNetTrainerGeneralist"),
    ("3d_locator", "nnUNetTrainerLocator"),
    ("expert_liver", "nnUNetTrainerAtlasExpert"),
]


def train(fold, configuration, trainer, *options, name=0, check=True):
    arguments = (501, configuration, name, "-p", "nnsegPlans", "-tr", trainer, "-device", "cpu", *options)
    return execute("nnUNetv2_train", *arguments, workspace=fold.workspace, check=check)


def train_here(fold, configuration, trainer, **options):
    """What the executable calls, without its ten seconds of imports."""
    with fold.workspace.activated():
        run_training("501", configuration, 0, trainer, "nnsegPlans", device=CPU, **options)


def results(fold, configuration, trainer):
    return fold.workspace.results / DATASET / f"{trainer}__nnsegPlans__{configuration}"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, cohort):
    fold = planned(tmp_path_factory.mktemp("executables"), cohort.sources)
    # These two make pseudo-labels and an atlas, so they load most of the package.
    for line in LINES:
        (train if line in (LINES[1], LINES[4]) else train_here)(fold, *line)
    return fold


@pytest.mark.parametrize("line", LINES, ids=[trainer for _, trainer in LINES])
def test_line_trains_continues_and_validates(trained, line, capsys):
    folder = results(trained, *line) / "fold_0"
    final = (folder / FINAL).read_bytes()
    epochs = 4 if "Generalist" in line[1] else 2
    assert read_checkpoint(folder / FINAL)["current_epoch"] == epochs

    def again(**options):
        train_here(trained, *line, **options)
        return capsys.readouterr().out

    # Make it look as if the run had been stopped after its first epoch.
    checkpoint = torch.load(folder / FINAL, weights_only=False)
    checkpoint |= {
        "current_epoch": 1,
        "logging": {key: log[:1] for key, log in checkpoint["logging"].items()},
    }
    torch.save(checkpoint, folder / LATEST)
    (folder / FINAL).unlink()
    output = again(continue_training=True)
    assert f"Epoch 2 of {epochs}" in output and "Epoch 1 of" not in output
    assert (folder / FINAL).read_bytes() != final and not (folder / LATEST).exists()

    (folder / "validation" / "summary.json").unlink()
    assert "Epoch" not in again(only_run_validation=True, export_validation_probabilities=True)
    summary = json.loads((folder / "validation" / "summary.json").read_text())
    assert len(summary["metric_per_case"]) == len(trained.split.validation)
    for case, scored in zip(trained.split.validation, summary["metric_per_case"], strict=True):
        liver, files = (
            trained.dataset.names.classes["liver"],
            (scored["reference_file"], scored["prediction_file"]),
        )
        expected = compute_metrics(*files, NibabelIOWithReorient(), [liver], trained.dataset.names.ignore)
        assert scored["metrics"][str(liver)]["Dice"] == pytest.approx(expected["metrics"][liver]["Dice"])
        probabilities = np.load(folder / "validation" / f"{case}.npz")["probabilities"]
        assert probabilities.shape[1:] == stored(scored["reference_file"]).shape[::-1]
        np.testing.assert_allclose(probabilities.sum(axis=0), 1, atol=1e-4)


def test_nnunet_can_ensemble_our_probabilities(trained, tmp_path):
    train(trained, *LINES[2], "--npz", name="all")
    folder = results(trained, *LINES[2]) / "fold_all" / "validation"
    assert len(list(folder.glob("*.npz"))) == 4
    labels = PlansManager(trained.plans.to_json()).get_label_manager(trained.dataset.description)
    merge_files(
        [str(folder / "phantom00.npz")], str(tmp_path / "merged"), ".nii.gz", NibabelIOWithReorient(), labels
    )
    assert np.mean(stored(tmp_path / "merged.nii.gz") == stored(folder / "phantom00.nii.gz")) > 0.99


@pytest.mark.parametrize("line", LINES[:2], ids=["teacher", "student"])
def test_stock_predictor_runs_it_and_agrees_with_ours(trained, tmp_path, line):
    scans = trained.workspace.raw / DATASET / "imagesUnlabeled"
    execute(
        *(
            "nnUNetv2_predict",
            "-i",
            scans,
            "-o",
            tmp_path / "stock",
            "-d",
            501,
            "-c",
            line[0],
            "-tr",
            line[1],
        ),
        *("-p", "nnsegPlans", "-f", 0, "-device", "cpu", "-npp", 0, "-nps", 0),
        workspace=trained.workspace,
    )
    for ours in predict(results(trained, *line), scans, tmp_path / "ours", exact=True, device="cpu"):
        theirs = trained.dataset.user_names.decode(stored(tmp_path / "stock" / ours.name))
        # nnU-Net adds up its tiles in float16, which decides some near ties of these untrained networks.
        assert np.mean(stored(ours) == theirs) > 0.999


def test_a_stage_names_the_command_that_must_come_first(trained):
    refusal = train(trained, *LINES[1], name=1, check=False)
    assert refusal.returncode == 1 and "Traceback" not in refusal.stderr
    assert f"nnUNetv2_train {DATASET} 2d 1 -p nnsegPlans -tr nnUNetTrainerSwinTeacher" in refusal.stderr
