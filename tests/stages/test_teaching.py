"""What the student learns from its teachers, and what the final training adds."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import CPU, TINY, make_trainer, planned, stored

import nnseg_ext as nnseg
from nnseg_ext.data.names import Names
from nnseg_ext.data.phantoms import make_phantom, write_cohort
from nnseg_ext.data.volumes import write_volume
from nnseg_ext.evaluation.overlap import count_overlaps
from nnseg_ext.inference.folder import open_model
from nnseg_ext.inference.labelling import Labelling
from nnseg_ext.pipeline.work import Work
from nnseg_ext.stages.teachers import Teachers

OTHERS = [2, 3, 4, 8, 9, 11, 20]
NAMES = Names.parse({"spleen": 1, "liver": 6, "background": OTHERS})


def perfect(monkeypatch, count, spacing, names=NAMES):
    """Teachers that know the phantoms."""
    truth = {}
    for seed in range(count):
        scan, labels = make_phantom(seed, spacing)
        truth[scan.grid.shape] = names.encode(labels.voxels, "phantom")

    def label(_, scan):
        return Labelling(truth[scan.grid.shape].copy(), np.ones(scan.grid.shape, np.float32))

    monkeypatch.setattr(Teachers, "label", label)
    return truth


def test_a_student_learns_a_structure_that_only_its_pseudo_labels_show(tmp_path, monkeypatch):
    cohort = write_cohort(tmp_path / "data", full=1, sparse=0, unlabelled=2, test=1, spacing=12)
    (tmp_path / "cases.csv").write_text("case,not_annotated\nphantom00,liver\n")
    sources, truth = (
        replace(cohort.sources, names=NAMES, cases=tmp_path / "cases.csv"),
        perfect(monkeypatch, 4, 12),
    )
    scan, dice = make_phantom(3, 12)[0], []
    for weight in (0, 1):
        settings = ["spacing=16", "experts=", "student.patch=16,16,16", "student.steps_per_epoch=60"]
        fold = planned(tmp_path, sources, [*TINY, *settings, f"student.pseudo_weight={weight}"])
        for name in ("2d", "3d_iso"):
            make_trainer(fold, name).run_training()
        found = fold.networks["3d_iso"].segmenter(CPU).label(scan).classes
        dice.append(count_overlaps(truth[scan.grid.shape], found, NAMES.ignore)[NAMES.classes["liver"]].dice)
    assert dice[0] < 0.1 and dice[1] > 0.6


def test_another_method_on_the_same_plans_gets_all_the_students_steps(untrained):
    steps = {name: recipe.steps for name, recipe in untrained.plans.recipes.items()}
    assert (
        make_trainer(untrained, "3d_iso", "nnUNetTrainerGeneralist").recipe.steps
        == steps["3d_iso"] + steps["3d_teacher"]
    )


def test_the_model_ends_on_all_patients_and_its_scores_are_from_before(tmp_path, labelled_cohort):
    nnseg.run(
        labelled_cohort.sources,
        model := tmp_path / "model",
        nnseg.load_settings(overrides=[*TINY, "refit=true"]),
        device="cpu",
    )
    fold = Work(tmp_path / "model.work").fold()
    for name in ("3d_iso", "expert_liver"):
        before, after = (make_trainer(fold, each).training_patches() for each in (name, f"final_{name}"))
        assert set(after.labelled.names) - set(before.labelled.names) == set(fold.split.validation) != set()
        assert bool(after.focus) == (name == "expert_liver")
    with open_model(model) as saved:
        torch.testing.assert_close(
            saved.trained.weights("3d_iso")[0], dict(fold.networks["final_3d_iso"].weights())
        )
    assert "trained on them too" in (model / "model_card.md").read_text()
    assert (model / "weights/3d_iso.fold_0.safetensors").stat().st_size < 0.5 * sum(
        4 * own.numel() for own in fold.networks["3d_iso"].weights().values()
    )


@pytest.mark.parametrize("kidneys", [[2], [2, 3]])
def test_strokes_give_no_score_and_completed_labels_say_what_is_one_piece(tmp_path, monkeypatch, kidneys):
    cohort = write_cohort(tmp_path / "data", full=5, sparse=0, unlabelled=0, test=0, spacing=10)
    rest = [value for value in (1, *OTHERS) if value not in kidneys]
    names = Names.parse({"kidney": kidneys, "liver": 6, "background": [99, *rest], "ignore": 0})
    perfect(monkeypatch, 5, 10, names.as_in_results)
    for seed in range(5):
        labels = make_phantom(seed, 10)[1]
        strokes = (
            np.where(labels.voxels, labels.voxels, 99) * (np.arange(labels.grid.shape[1]) % 4 == 0)[:, None]
        )
        strokes[:, :, np.arange(labels.grid.shape[2]) % 4 > 1] = 0
        write_volume(cohort.sources.labels / f"phantom0{seed}.nii.gz", strokes.astype(np.uint8), labels.grid)
    settings = nnseg.load_settings(overrides=[each for each in TINY if not each.startswith("experts")])
    selection = nnseg.run(
        replace(cohort.sources, names=names), model := tmp_path / "model", settings, device="cpu"
    )
    assert selection.composition.largest_component == ["kidney", "liver"][len(kidneys) - 1 :]
    assert (
        np.mean(Work(tmp_path / "model.work").fold().store("3d_iso").load("phantom00").labels[:] == 0) > 0.2
    )
    assert not selection.table and "accuracy is not known" in (model / "model_card.md").read_text()
    assert set(np.unique(stored(tmp_path / "model.labels/phantom00.nii.gz"))) == {0, 2, 6}
