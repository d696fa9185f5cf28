"""No command loses a byte that it did not write, and no result is taken for finished unless it is."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from dicom_files import square, write_series, write_structure_set
from stock_models import AFFINE, SCAN, write_stock_model
from support import room_for, save, write_json

from nnseg_ext.data import outputs
from nnseg_ext.data.labels import read_labels
from nnseg_ext.data.locks import locked
from nnseg_ext.data.names import Names
from nnseg_ext.data.results import ENDINGS
from nnseg_ext.data.volumes import read_grid
from nnseg_ext.errors import InputError
from nnseg_ext.evaluation.evaluate import evaluate
from nnseg_ext.inference.predict import predict


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_stock_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def scans(tmp_path):
    return save(tmp_path / "scans/a.nii.gz", SCAN, AFFINE).parent


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.glob("[!.]*") if file.is_file()}


@pytest.mark.parametrize("kind", ENDINGS)
def test_a_result_that_was_cut_off_is_an_error_and_is_written_again(model, tmp_path, kind):
    write_series(scan := tmp_path / "a", SCAN, AFFINE)
    (whole,) = predict(model, scan, tmp_path / "whole", file_format=kind)
    for size in (0, whole.stat().st_size - 200):
        with room_for(size), pytest.raises(OSError):
            predict(model, scan, tmp_path / "out", file_format=kind)
        assert not (tmp_path / "out" / whole.name).exists()
    (again,) = predict(model, scan, tmp_path / "out", file_format=kind)
    expected, found = (
        read_labels(file, Names.parse(["liver", "spleen"]), read_grid(scan)).volume.voxels
        for file in (whole, again)
    )
    assert expected.any() and (expected == found).all()


@pytest.mark.parametrize("name", ["a.nii.gz", "volumes.csv", "result_colours.ctbl"])
def test_a_persons_edit_stays(model, scans, tmp_path, name):
    predict(model, scans, out := tmp_path / "out")
    (out / name).write_text("corrected")
    edited = contents(out)
    predict(model, scans, out)
    assert contents(out) == edited
    if name == "result_colours.ctbl":
        predict(model, scans, out, overwrite=True)
    else:
        with pytest.raises(InputError, match=f"{name} was changed after nnseg wrote it"):
            predict(model, scans, out, overwrite=True)
    assert contents(out) == edited


def test_a_copied_folder_is_no_edit_and_a_moved_table_is_made_again(model, scans, tmp_path):
    predict(model, scans, tmp_path / "first")
    out = shutil.copytree(tmp_path / "first", tmp_path / "out", copy_function=shutil.copy)
    (out / "volumes.csv").unlink()
    predict(model, save(scans / "b.nii.gz", SCAN, AFFINE), out)
    predict(model, scans / "a.nii.gz", out, ["liver"], overwrite=True)
    assert pd.read_csv(out / "volumes.csv")["case"].tolist() == ["a", "b", "b"] and not list(
        out.glob("*outdated*")
    )


def test_overwrite_keeps_a_file_that_is_not_its_own(model, scans, tmp_path):
    drawn = save(tmp_path / "labels/a.nii.gz", SCAN).read_bytes()
    predict(model, scans, tmp_path / "labels", overwrite=True)
    assert (tmp_path / "labels/a.nii.gz.outdated1").read_bytes() == drawn


def test_an_edit_made_during_the_work_is_kept(tmp_path):
    output = outputs.Output(tmp_path, "predict")
    output.write_text("a.txt", "first")
    with output.writing("a.txt") as draft:
        (tmp_path / "a.txt").write_text("a person's")
        draft.write_text("second")
    assert contents(tmp_path) == {"a.txt": b"second", "a.txt.outdated1": b"a person's"}


def test_a_kill_before_the_file_moves_leaves_the_old_one_unfinished_and_unedited(tmp_path):
    output = outputs.Output(tmp_path, "predict")
    with output.writing("a.txt", request=1) as draft:
        draft.write_text("first")
    (draft := tmp_path / ".draft").write_text("second")
    (receipt := output.receipt("a.txt")).sign(draft, {"request": 2})
    assert (receipt.facts(), receipt.edit()) == ({}, None)
    draft.replace(receipt.file)
    assert (receipt.facts()["request"], receipt.edit()) == (2, None)


def test_what_explains_earlier_results_is_not_replaced(model, scans, tmp_path):
    other = write_stock_model(tmp_path, labels={"aorta": 1, "liver": 2})
    predict(model, scans, out := tmp_path / "out", probabilities=True)
    before, more = contents(out), save(tmp_path / "more/b.nii.gz", SCAN, AFFINE)
    with pytest.raises(InputError, match=r"its legend explains a\.nii\.gz"):
        predict(other, more, out, overwrite=True)
    with pytest.raises(InputError, match=r"already has a\.nii\.gz"):
        predict(other, scans, out, file_format="seg.nrrd")
    assert contents(out) == before
    predict(other, scans, out, overwrite=True)
    assert "aorta" in (out / "result_names.json").read_text() and not list(out.glob("probabilities/*/*"))


def test_evaluation_replaces_its_own_files_only(model, scans, tmp_path):
    predict(model, scans, guess := tmp_path / "guess")
    (out := tmp_path / "out").mkdir()
    (names := out / "structures.csv").write_text("name,value\nliver,1\nspleen,2\n")
    with pytest.raises(InputError, match=r"structures\.csv is an input"):
        evaluate(guess, [guess], out, names, sparse=False)
    names = names.rename(tmp_path / "names.csv")
    for _ in range(2):
        evaluate(guess, [guess], out, names, sparse=False)
    (out / "leaderboard.tex").write_text("my caption")
    before = contents(out)
    with pytest.raises(InputError, match=r"leaderboard\.tex was changed"):
        evaluate(guess, [guess], out, names, sparse=False)
    with pytest.raises(InputError, match=r"cases\.csv is not from an earlier `nnseg study`"):
        evaluate(guess, [guess], out, names, sparse=False, command="study")
    assert contents(out) == before


def test_a_second_command_on_the_folder_is_refused(model, scans, tmp_path):
    with locked(out := tmp_path / "out"), ThreadPoolExecutor() as other:
        for command in (
            other.submit(predict, model, scans, out),
            other.submit(evaluate, scans, [scans], out),
        ):
            with pytest.raises(InputError, match="another process is working on it"):
                command.result()


def test_an_output_folder_inside_the_input_is_no_input(model, scans):
    for _ in range(2):
        results = predict(model, scans, scans / "out", probabilities=True)
    assert [file.name for file in results] == ["a.nii.gz"]


def test_a_scan_that_is_added_changes_no_earlier_name(model, tmp_path):
    export, out, names = (
        tmp_path / "export",
        tmp_path / "out",
        write_json(tmp_path / "names.json", ["liver", "spleen"]),
    )

    def add(folder, series):
        write_series(export / folder, SCAN, AFFINE, series)
        write_structure_set(export / folder / "rs", [("liver", [square(4, 4 + series, 3)])], series)
        cases = [file.name for file in predict(model, export, out)]
        scores = evaluate(export, [out], tmp_path / "scores", names, sparse=False, images=export).scores
        assert "no file" not in set(scores["status"])
        return cases, dict(zip(scores["case"], scores["reference_ml"], strict=True))

    _, first = add("p2/ct", 1)
    add("p2/later", 3)
    cases, last = add("p1/ct", 5)
    assert cases == ["p1.nii.gz", "p2.nii.gz", "p2_later.nii.gz"] and first.items() < last.items()
    assert pd.read_csv(out / "volumes.csv")["case"].nunique() == 3
