"""A run that grows, and one that starts from another model."""

import json
import shutil
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from stock_models import write_stock_model
from support import CPU, TINY, save, stored

from nnseg_ext.data.names import Names
from nnseg_ext.data.phantoms import NAMES, write_cohort
from nnseg_ext.data.volumes import read_scan
from nnseg_ext.data.workspace import work_folder
from nnseg_ext.errors import InputError
from nnseg_ext.inference.export import export
from nnseg_ext.inference.folder import load_model
from nnseg_ext.inference.segmenter import Options, Segmenter
from nnseg_ext.pipeline.run import run
from nnseg_ext.pipeline.starts import from_stock
from nnseg_ext.pipeline.work import Work
from nnseg_ext.planning.settings import load_settings
from nnseg_ext.planning.splits import Cohort
from nnseg_ext.planning.start import start_file

pytestmark = pytest.mark.xdist_group("rounds")
SETTINGS = load_settings(overrides=TINY)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """Three of five numbered scans are labelled, and two more wait outside the folder."""
    folder = tmp_path_factory.mktemp("rounds") / "user"
    sources = replace(write_cohort(folder, 7, 0, 0, 0, spacing=12).sources, renumber=True, slices=None)
    (folder / "labels").rename(folder / "later_labels")
    for kind, target, numbers in (("images", "later_images", "01"), ("later_labels", "labels", "234")):
        (folder / target).mkdir()
        for number in numbers:
            (folder / kind / f"phantom0{number}.nii.gz").rename(folder / target / f"phantom0{number}.nii.gz")
    run(sources, folder / "model", SETTINGS, device="cpu")
    return sources


@pytest.fixture
def user(first, tmp_path):
    """A copy of all that, somewhere else."""
    folder = shutil.copytree(first.images.parent, tmp_path / "user")
    return replace(first, images=folder / "images", labels=folder / "labels"), folder / "model"


def fold_of(model):
    return Work(work_folder(model)).fold()


def starts(fold):
    return {
        stage: load_file(start_file(fold.preprocessed, fold.plans.recipes[stage].start))
        for stage in fold.networks
        if fold.plans.recipes[stage].start
    }


def topics(fold):
    return [decision.topic for decision in fold.plans.pipeline.decisions]


def test_an_unchanged_command_writes_nothing(user, caplog):
    sources, model = user
    before = {file: file.stat().st_mtime_ns for file in model.parent.rglob("[!.]*") if file.is_file()}
    with caplog.at_level("INFO", "nnseg_ext"):
        assert run(sources, model, SETTINGS, device="cpu").table and run(
            sources, model, SETTINGS, device="cpu", fresh=True
        )
    assert caplog.text.count("Nothing has changed") == 2
    assert before == {file: file.stat().st_mtime_ns for file in model.parent.rglob("[!.]*") if file.is_file()}


def test_more_scans_and_labels_go_on_from_the_last_weights_and_fresh_does_not(user, caplog):
    sources, model = user
    before, manifest = fold_of(model), (model / "model.json").read_text()
    weights = {
        stage: {key: value.clone() for key, value in before.networks[stage].weights().items()}
        for stage in before.networks
    }
    split, scan = before.split, read_scan(before.dataset.cases["scan0001"].images).voxels
    shutil.copytree(model.parent / "later_images", sources.images, dirs_exist_ok=True)
    sources = replace(sources, labels=[sources.labels, model.parent / "later_labels"])
    with caplog.at_level("INFO", "nnseg_ext"):
        run(sources, model, SETTINGS, 500, "cpu")
    assert "2 scans newly labelled, 2 scans added, another budget" in caplog.text

    after = fold_of(model)
    assert (
        np.array_equal(read_scan(after.dataset.cases["scan0001"].images).voxels, scan)
        and len(after.dataset.cases) == 7
    )
    assert set(split.train) < set(after.split.train) and set(split.validation) < set(after.split.validation)
    assert after.plans.intensities == before.plans.intensities
    assert "shares" in topics(after) and "shares" not in topics(before)
    assert list(starts(after)) == ["3d_iso", "3d_locator", "expert_liver"]
    torch.testing.assert_close(starts(after), {stage: weights[stage] for stage in starts(after)})
    assert (model.parent / "model.outdated1/model.json").read_text() == manifest
    assert not list(model.parent.glob("model.labels/*.gz"))

    with pytest.raises(InputError, match=r"the setting width cannot take effect.*--fresh"):
        run(sources, model, wider := load_settings(overrides=[*TINY, "student.width=6"]), 500, "cpu")
    run(sources, model, wider, 500, "cpu", fresh=True)
    assert not starts(fold_of(model)) and fold_of(model).plans.intensities != before.plans.intensities


def test_the_trainer_begins_with_those_weights_and_a_setting_at_its_default_is_a_change(user):
    sources, model = user
    last = load_file(model / "weights/3d_iso.fold_0.safetensors")
    run(sources, model, load_settings(overrides=[*TINY, "student.distort=true"]), device="cpu")
    assert (model.parent / "model.outdated1").exists() and "2d" in starts(fold_of(model))
    run(
        sources, model, load_settings(overrides=[*TINY, "student.learning_rate=1e-9", "seed=1"]), device="cpu"
    )
    second, third = (
        load_file(folder / "weights/3d_iso.fold_0.safetensors")
        for folder in (model.parent / "model.outdated2", model)
    )
    torch.testing.assert_close(third, second, atol=1e-6, rtol=0)
    assert any(not torch.equal(last[key], second[key]) for key in last)


@pytest.mark.parametrize("place", ["beside the model", "in the teacher's folder"])
def test_a_corrected_label_map_becomes_a_label_and_no_other_does(user, place):
    sources, model = user
    completed, truth = (
        model.parent / "model.labels/scan0004.nii.gz",
        model.parent / "later_labels/phantom05.nii.gz",
    )
    assert sorted(file.name for file in completed.parent.glob("*.gz")) == [
        "scan0004.nii.gz",
        "scan0005.nii.gz",
    ]
    assert np.array_equal(nib.load(completed).affine, nib.load(truth).affine)
    shutil.copy(
        truth,
        completed if place == "beside the model" else fold_of(model).pseudo_labels.files.file("scan0004"),
    )
    run(sources, model, SETTINGS, device="cpu")
    fold = fold_of(model)
    assert np.array_equal(
        fold.dataset.user_names.decode(stored(fold.dataset.cases["scan0004"].label)), stored(truth)
    )
    assert fold.split.pseudo_labelled == ["scan0005"] and completed.read_bytes() == truth.read_bytes()
    save(completed.with_name("other.nii.gz"), stored(truth))
    with pytest.raises(InputError, match=r"other\.nii\.gz: this run did not write it"):
        run(sources, model, SETTINGS, device="cpu")


@pytest.mark.parametrize("exported", [False, True])
def test_another_models_outputs_are_kept_by_name(user, tmp_path, exported):
    sources, model = user
    names = Names.parse({"renamed": 1, "Liver": 6, "bowel": 20, "background": [2, 3, 4, 8, 9, 11]})
    start = export(model, tmp_path / "shared.nnseg") if exported else model
    run(replace(sources, names=names), tmp_path / "new", SETTINGS, device="cpu", start_from=start)
    old, new = fold_of(model), fold_of(tmp_path / "new")
    assert {"3d_iso", "3d_locator"} <= starts(new).keys() and (
        exported or starts(new).keys() == new.networks.keys()
    )
    for key, trained in old.networks["3d_iso"].weights().items():
        rows = [0, 0, old.dataset.names.classes["liver"], old.dataset.names.classes["bowel"]]
        if not key.startswith("decoder.seg_layers") or key.endswith("weight"):
            assert torch.equal(starts(new)["3d_iso"][key], trained[rows] if "seg_layers" in key else trained)
    assert str(model.parent) not in (tmp_path / "new/plans.json").read_text()
    assert "shares" not in topics(new)
    with pytest.raises(InputError, match="was not started from"):
        run(sources, model, SETTINGS, device="cpu", start_from=tmp_path / "new")


@pytest.mark.filterwarnings("ignore:Detected old", "ignore:Network class")
def test_a_plain_nnunet_model_is_turned_to_our_orientation_and_trains_on(user, tmp_path):
    sources, _ = user
    stock = write_stock_model(tmp_path, reader="SimpleITKIO")
    plans = json.loads((stock / "plans.json").read_text())
    plans["configurations"]["3d_fullres"]["spacing"] = [10, 12, 14]
    (stock / "plans.json").write_text(json.dumps(plans))
    # A flip moves what a strided convolution sees by a voxel, so only a change of axes is exact.
    start, (theirs, _) = from_stock(stock, "SRA"), load_model(stock, Options(CPU, False, True))
    theirs.orient("SRA")
    network, scan = start.networks["3d_iso"], read_scan([sources.images / "phantom02.nii.gz"])
    ours = Segmenter.of(
        network.configuration, start.intensities, 3, [network.weights()], Options(CPU, False, True), ()
    )
    found = ours.label(scan).classes
    inside = scan.voxels[0] > -200
    assert np.mean(found[inside] == theirs.segment(scan)[inside]) > 0.9 and len(np.unique(found)) == 3

    smaller = [each for each in TINY if not each.startswith(("spacing", "student.width", "student.patch"))]
    run(
        sources,
        tmp_path / "new",
        load_settings(overrides=smaller),
        device="cpu",
        start_from=stock,
        trained_orientation="LPS",
    )
    fold = fold_of(tmp_path / "new")
    assert fold.plans.configurations["3d_iso"].spacing == (12, 14, 10) and list(starts(fold)) == [
        "3d_teacher",
        "3d_iso",
    ]


@pytest.mark.parametrize("knows", [list(NAMES.structures), ["liver"]], ids=["all", "one"])
def test_another_tools_results_teach_in_place_of_the_teacher_or_beside_it(user, tmp_path, knows):
    sources, _ = user
    truth = {
        case: stored(sources.images.parent / f"later_labels/{case}.nii.gz")
        for case in ("phantom05", "phantom06")
    }
    for case, values in truth.items():
        for name in knows:
            mask = (values == NAMES.structures[name][0]).astype(np.uint8)
            save(
                tmp_path / f"theirs/{case}/{name.upper()}.nii.gz",
                mask,
                nib.load(sources.images / f"{case}.nii.gz").affine,
            )
    sources, settings = (
        replace(sources, pseudo_labels=tmp_path / "theirs"),
        load_settings(overrides=[*TINY, "largest_component=false"]),
    )
    run(sources, tmp_path / "new", settings, device="cpu")
    fold, completed = fold_of(tmp_path / "new"), stored(tmp_path / "new.labels/scan0004.nii.gz")
    assert ("2d" in fold.networks) == (knows == ["liver"]) and fold.networks["3d_iso"].is_taught
    for value in (NAMES.structures[name][0] for name in knows):
        assert np.array_equal(completed == value, truth["phantom05"] == value)
    with pytest.raises(InputError, match="pseudo-labels would have no effect"):
        run(sources, tmp_path / "plain", load_settings(overrides=[*TINY, "method=supervised"]), device="cpu")


def test_no_patient_that_has_trained_ever_validates():
    random = np.random.default_rng(0)
    for _ in range(50):
        patients = {f"case{number}": f"patient{random.integers(12)}" for number in range(20)}
        splits, trained = [], set()
        for count in (3, 8, 14, 20):
            cohort = Cohort(dict(list(patients.items())[:count]), {}, [], [])
            earlier, splits = splits, cohort.grow_splits(splits, trained or cohort.labelled, 5)
            cohort.check(splits, "splits")
            assert not trained & set(splits[0]["val"]) and len(splits[0]["train"] + splits[0]["val"]) == count
            assert all(set(old["val"]) <= set(new["val"]) for old, new in zip(earlier, splits, strict=False))
            trained |= set(splits[0]["train"])
