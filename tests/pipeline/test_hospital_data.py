"""DICOM and partial labels, from conversion to scores."""

import gzip
import logging
import shutil
from dataclasses import replace

import numpy as np
import pytest
from dicom_files import PATIENT, UID_ROOT, write_series, write_structure_set
from support import CPU, DATASET, ON_CPU, TINY, planned, save, stored

from nnseg_ext.data.convert import convert
from nnseg_ext.data.dataset import Dataset
from nnseg_ext.data.phantoms import NAMES, make_phantom, write_cohort
from nnseg_ext.data.results import write_result
from nnseg_ext.data.sources import Sources
from nnseg_ext.data.volumes import Volume, read_scan
from nnseg_ext.data.workspace import Workspace, work_folder
from nnseg_ext.errors import InputError
from nnseg_ext.evaluation.evaluate import evaluate
from nnseg_ext.inference.predict import predict
from nnseg_ext.pipeline.run import run
from nnseg_ext.pipeline.train import train
from nnseg_ext.planning.settings import load_settings
from nnseg_ext.training.patches import Focus, Patches
from nnseg_ext.training.pool import Pool

SECRETS = ["secret", PATIENT["PatientBirthDate"], UID_ROOT]


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Five series of four patients in nested folders. Four have labels, as RTSTRUCT or SEG."""
    root = tmp_path_factory.mktemp("export")
    for series, kind in enumerate(["rtstruct", "dicom-seg", "rtstruct", "dicom-seg", None], start=1):
        scan, labels = make_phantom(series, spacing=8)
        patient = root / f"Secret_Phantom_{min(series, 4) if kind else 1}"
        folder = patient / f"{UID_ROOT}{series}.2"
        write_series(
            folder, scan.grid.to_stored(scan.voxels[0]), scan.grid.affine, series, PatientID=patient.name
        )
        if kind:
            classes = Volume(NAMES.encode(labels.voxels, "phantom"), read_scan([folder]).grid)
            write_result(patient / "plan" / "RS.dcm", kind, classes, NAMES, list(NAMES.structures), folder)
    return root


def test_a_dicom_export_goes_in_and_comes_back_with_no_identifier_on_the_way(
    export, tmp_path, caplog, capsys
):
    model = tmp_path / "model"
    with caplog.at_level(logging.INFO, "nnseg_ext"):
        run(Sources(export, export), model, load_settings(overrides=TINY), device="cpu")
    printed = (caplog.text + capsys.readouterr().out).lower()
    assert "4 labelled, 1 unlabelled. patients: 4" in printed
    dataset = Dataset(next(Workspace.under(work_folder(model)).raw.iterdir()))
    assert sorted(dataset.names.structures) == sorted(NAMES.structures)
    assert dataset.cases["scan0002"].label is None and dataset.cases["scan0002"].patient == "scan0001"
    liver = dataset.read(dataset.cases["scan0003"])[1].voxels == dataset.names.classes["liver"]
    assert np.array_equal(liver, make_phantom(2, spacing=8)[1].voxels == 6)

    results = tmp_path.with_name(f"{tmp_path.name}_results")
    for kind in ("rtstruct", "dicom-seg", "seg.nrrd"):
        assert len(predict(model, export, results / kind, device="cpu", file_format=kind)) == 5
    board = evaluate(export, sorted(results.iterdir()), tmp_path / "scores", images=export)
    assert board.scores["case"].nunique() == 4 and board.table["no_file"].sum() == 0
    assert board.table["dice_mean"].nunique() == 1

    assert not any(secret in printed for secret in SECRETS)
    telling = []
    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        if any(secret.encode() in (content + bytes(file)).lower() for secret in SECRETS):
            telling.append(file)
    assert telling == [dataset.folder / "cases.csv"]


def test_contours_from_another_scan_are_refused(export, tmp_path):
    write_structure_set(tmp_path / "rs.dcm", [("liver", [[(0, 0, 0), (9, 0, 0), (0, 9, 0)]])], series=77)
    with pytest.raises(InputError, match="drawn on another scan"):
        convert(Sources(export / "Secret_Phantom_2", tmp_path / "rs.dcm"), 1, "A", Workspace.under(tmp_path))


@pytest.fixture(scope="module")
def partial(tmp_path_factory):
    """phantom00 has no liver drawn, and the patient of phantom01 has no left kidney."""
    folder = tmp_path_factory.mktemp("partial")
    sources = write_cohort(folder, full=4, sparse=0, unlabelled=0, test=0, spacing=8).sources
    for case, value in (("phantom00", 6), ("phantom01", 3)):
        file = sources.labels / f"{case}.nii.gz"
        save(file, stored(file) * (stored(file) != value), read_scan([file]).grid.affine)
    (folder / "cases.csv").write_text("case,not_annotated,absent\nphantom00,liver,\nphantom01,,kidney_left\n")
    return replace(sources, cases=folder / "cases.csv")


def test_an_unannotated_liver_gets_no_loss_and_no_vote_but_a_pseudo_label(partial, tmp_path):
    fold = replace(planned(tmp_path, partial), name="all")
    train(501, tmp_path / "model", ["all"], ON_CPU, fold.workspace)
    liver, store = fold.dataset.names.classes["liver"], fold.store("3d_iso")
    assert fold.split.pseudo_labelled == ["phantom00"]
    assert np.allclose(np.unique(fold.atlas(CPU).maps[liver].probability), np.arange(4) / 3)

    def undrawn(case, **changes):
        pool = Pool([case], store.load, CPU, {case: fold.dataset.undecided(case)})
        patches = Patches(pool, None, store.patch, 0, 1, store.ignore, fold.plans.recipes["3d_iso"], 0, CPU)
        hidden = replace(patches, **changes).batch(0).undrawn
        return hidden if hidden is None else hidden.flatten(2).all(dim=2)

    assert undrawn("phantom00").nonzero().tolist() == [[0, liver]] and undrawn("phantom01") is None
    assert undrawn("phantom00", focus=Focus(liver, lambda case: None)).tolist() == [[False, True]]

    truth = fold.dataset.annotation(fold.dataset.cases["phantom00"])
    for guess, expected in ((liver, np.where(truth.codes, truth.codes, liver)), (1, truth.codes)):
        assert np.array_equal(truth.completed(np.full_like(truth.codes, guess)), expected)


def test_an_unannotated_liver_gets_no_score_and_a_removed_kidney_is_a_true_negative(partial, tmp_path):
    fold = planned(tmp_path, partial, [*TINY, "folds=4"])
    held_out = next(
        f for number in range(4) if (f := replace(fold, name=number)).split.validation == ["phantom00"]
    )
    table = train(501, tmp_path / "model", [held_out.name], ON_CPU, fold.workspace).table
    assert all(np.isnan(column["liver"]) for column in table.values()) and not np.isnan(
        table["model"]["spleen"]
    )

    shutil.copytree(
        write_cohort(tmp_path / "whole", 4, 0, 0, 0, spacing=8).sources.labels, tmp_path / "guess"
    )
    scores = evaluate(
        partial.labels, [tmp_path / "guess"], tmp_path / "out", partial.names, cases=partial.cases
    ).scores
    status = scores.set_index(["case", "structure"])["status"]
    assert ("phantom00", "liver") not in status and status["phantom01", "kidney_left"] == "false positive"


@pytest.mark.parametrize("labelled", [2, 3])
def test_very_few_cases_all_train_and_the_plans_say_so(partial, tmp_path, labelled):
    fold = planned(tmp_path, replace(partial, keep_cases=labelled), [*TINY, "min_validation_patients=5"])
    assert (len(fold.split.train), len(fold.split.unlabelled), fold.split.validation) == (
        labelled,
        4 - labelled,
        [],
    )
    assert (
        "No patient was held out"
        in train(DATASET, tmp_path / "model", engine=ON_CPU, workspace=fold.workspace).notes[0]
    )


def test_two_scans_of_one_patient_share_a_fold(partial, tmp_path):
    (tmp_path / "patients.csv").write_text("case,patient\nphantom00,Secret\nphantom03,Secret\n")
    fold = planned(tmp_path, replace(partial, cases=tmp_path / "patients.csv"))
    folds = sorted(replace(fold, name=number).split.validation for number in range(3))
    assert folds == [["phantom00", "phantom03"], ["phantom01"], ["phantom02"]]
    assert "Secret" not in (fold.dataset.folder / "cases.csv").read_text()
