"""What depends on a change is done again, and nothing else."""

import json
import shutil
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from support import ON_CPU, TINY, ModelledHardware, make_trainer, planned, save, stored, write_json

from nnseg_ext.data.dataset import Dataset
from nnseg_ext.data.phantoms import write_cohort
from nnseg_ext.data.workspace import work_folder
from nnseg_ext.errors import InputError
from nnseg_ext.pipeline.run import run
from nnseg_ext.pipeline.train import train
from nnseg_ext.planning import plan as planning
from nnseg_ext.planning.plans import Plans
from nnseg_ext.planning.settings import load_settings

AFTER_THE_TEACHER = {"3d_iso", "3d_locator", "expert_liver"}


def retrained(fold, out="model"):
    before = {stage: fold.networks[stage].run for stage in fold.networks}
    train(501, fold.workspace.raw.parent / out, engine=ON_CPU, workspace=fold.workspace)
    assert all(replace(fold).networks[stage].is_current() for stage in fold.networks)
    return {stage for stage in fold.networks if fold.networks[stage].run != before[stage]}


def correct(file, value=1):
    """Moves one structure's voxels to the background, on the slices that have any."""
    labels = stored(file)
    save(file, np.where(labels == value, 0, labels), nib.load(file).affine)


def test_a_copy_on_another_machine_trains_nothing(copy):
    assert retrained(copy) == set()
    assert not list(copy.workspace.raw.parent.rglob("*outdated*"))


def test_a_corrected_validation_label_trains_nothing_and_changes_the_scores(copy):
    for case in copy.split.validation:
        correct(copy.dataset.cases[case].label)
    assert retrained(copy) == set()
    manifest = json.loads((copy.workspace.raw.parent / "model/model.json").read_text())
    assert not manifest["report"]["validation"]["model"]["spleen"]
    assert 1 not in copy.store("3d_iso").load(copy.split.validation[0]).structures


def test_a_corrected_training_label_trains_all_and_loses_no_checkpoint_or_model(copy):
    root, old = copy.workspace.raw.parent, copy.networks["2d"].checkpoint().read_bytes()
    manifest, others = (root / "model/model.json").read_text(), copy.store("3d_iso").unlabelled.glob("*")
    times = {file: file.stat().st_mtime_ns for file in others}
    correct(copy.dataset.cases[copy.split.train[0]].label)
    assert retrained(copy) == {"2d", "3d_teacher", *AFTER_THE_TEACHER}
    assert (copy.networks["2d"].folder / "outdated1/checkpoint_final.pth").read_bytes() == old
    assert (root / "model.outdated1/model.json").read_text() == manifest
    assert times and all(file.stat().st_mtime_ns == time for file, time in times.items())


def test_a_retrained_teacher_outdates_the_later_stages(copy):
    make_trainer(copy, "2d").run_training()
    with pytest.raises(InputError, match="out of date, after a change to the teacher"):
        make_trainer(copy, "expert_liver").run_training()
    assert retrained(copy) == AFTER_THE_TEACHER


def test_an_edited_pseudo_label_trains_all_but_the_teacher(copy):
    file = copy.pseudo_labels.files.file(copy.split.unlabelled[0])
    save(file, np.full_like(stored(file), 6), nib.load(file).affine)
    assert retrained(copy) == AFTER_THE_TEACHER
    assert (stored(file) == 6).all()


def test_new_plans_train_the_stages_that_they_change_and_leave_the_old_model(copy):
    fold = planned(copy.workspace.raw.parent, None, [*TINY, "student.epochs=5"])
    with pytest.raises(InputError, match="holds another model"):
        retrained(fold)
    assert retrained(fold, "other") == {"3d_iso", "expert_liver"}


def test_run_follows_a_label_that_was_corrected_in_the_users_folder(tmp_path):
    cohort, model = write_cohort(tmp_path / "data", 2, 0, 0, 0, spacing=8), tmp_path / "model"
    settings = load_settings(overrides=[*TINY, "atlas=false"])
    run(cohort.sources, model, settings, device="cpu")
    shutil.copy(model / "model.json", tmp_path / "before.json")
    (cohort.sources.images / "phantom00.nii.gz").touch()
    run(cohort.sources, model, settings, device="cpu")
    assert not list(tmp_path.rglob("*outdated*"))

    correct(cohort.sources.labels / "phantom00.nii.gz")
    run(cohort.sources, model, settings, device="cpu")
    assert 1 not in stored(work_folder(model) / "nnUNet_raw/Dataset001_Run/labelsTr/phantom00.nii.gz")
    assert (tmp_path / "model.outdated1/model.json").read_text() == (tmp_path / "before.json").read_text()
    assert (model / "model.json").read_text() != (tmp_path / "before.json").read_text()


def test_an_edited_model_card_or_report_is_not_lost(copy):
    root = copy.workspace.raw.parent
    for name in ("model/model_card.md", "model.report.html"):
        (root / name).write_text("Our own words")
    assert retrained(copy) == set()
    for name in ("model/model_card.md", "model.report.html.outdated1"):
        assert (root / name).read_text() == "Our own words"


def test_run_loses_no_correction_in_its_work_folder_and_never_asks_to_delete_it(tmp_path):
    cohort, model = write_cohort(tmp_path / "data", 2, 0, 1, 0, spacing=12), tmp_path / "model"
    settings, work = load_settings(overrides=[*TINY, "atlas=false"]), work_folder(model)
    run(cohort.sources, model, settings, device="cpu")
    correct(label := work / "nnUNet_raw/Dataset001_Run/labelsTr/phantom00.nii.gz")
    edited = label.read_bytes()
    correct(cohort.sources.labels / "phantom01.nii.gz")
    run(cohort.sources, model, settings, device="cpu")
    assert (work / "nnUNet_raw.outdated1/Dataset001_Run/labelsTr/phantom00.nii.gz").read_bytes() == edited

    with pytest.raises(InputError, match="which this run rewrites"):
        run(replace(cohort.sources, labels=label.parent), model, settings, device="cpu")
    with pytest.raises(InputError) as refusal:
        run(cohort.sources, model, load_settings(overrides=[*TINY, "student.width=6"]), device="cpu")
    assert "delete" not in str(refusal.value) and list(work.rglob("checkpoint_final.pth"))


def test_a_change_in_the_middle_of_an_uncompressed_scan_counts(tmp_path):
    voxels = np.ones((60, 60, 60), np.int16)
    scan, _ = (save(tmp_path / name, voxels) for name in ("imagesTr/a_0000.nii", "labelsTr/a.nii"))
    write_json(
        tmp_path / "dataset.json",
        {"channel_names": {"0": "CT"}, "labels": {"liver": 1}, "file_ending": ".nii"},
    )
    before = Dataset(tmp_path).case_signatures
    voxels[30, 30, 30] = 2
    save(scan, voxels)
    assert Dataset(tmp_path).case_signatures != before


def test_another_weights_file_of_the_same_name_counts(copy, tmp_path):
    def made_from(folder, content):
        (file := tmp_path / folder / "model.safetensors").parent.mkdir()
        file.write_text(content)
        plans = copy.plans.to_json()
        plans["configurations"]["2d"]["nnseg"]["weights"] = str(file)
        return replace(copy, plans=Plans.parse(plans, "plans")).networks["2d"].key().parts

    assert made_from("first", "one") == made_from("moved", "one") != made_from("other", "two")


def test_planning_again_gives_the_same_plans_and_keeps_edited_ones(copy, monkeypatch):
    speeds = iter(np.arange(1e5, 1e6, 1e4))
    monkeypatch.setattr(planning, "local_hardware", lambda *_: ModelledHardware(next(speeds)))
    settings = load_settings(overrides=[each for each in TINY if "epoch" not in each])
    first = planning.plan(501, settings, 600, workspace=copy.workspace)
    (file := copy.preprocessed / "nnsegPlans.json").write_text(
        edited := json.dumps(first.content | {"mine": 1})
    )
    assert planning.plan(501, settings, 600, workspace=copy.workspace) == first
    assert file.with_suffix(".json.outdated1").read_text() == edited
