"""Slices in any plane, slices for one structure, and scribbles."""

import logging
from dataclasses import replace

import numpy as np
import pytest
from support import ball, save, write_json

from nnseg_ext.data.convert import convert
from nnseg_ext.data.dataset import Dataset
from nnseg_ext.data.names import Names
from nnseg_ext.data.sources import Sources
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.errors import InputError
from nnseg_ext.evaluation.evaluate import evaluate

SHAPE, LPS = (20, 22, 24), np.diag([-2.0, -2, 2, 1])
TRUTH = (ball(SHAPE, (6, 8, 10), 5) + 2 * ball(SHAPE, (14, 15, 12), 4)).astype(np.uint8)
I, J, K = np.indices(SHAPE)  # noqa: E741
NAMES, STROKES = {"liver": 1, "spleen": 2}, {"liver": 1, "spleen": 2, "background": 4, "ignore": 0}


def converted(folder, labels, names=NAMES, slices=None):
    """Functions from a class to where it is decided, and the classes, both as the files store them."""
    save(folder / "images/a.nii.gz", np.random.default_rng(0).integers(-900, 300, SHAPE, np.int16), LPS)
    for name, values in labels.items():
        save(folder / "labels" / name, values.astype(np.uint8), LPS)
    sources = Sources(folder / "images", folder / "labels", write_json(folder / "names.json", names))
    if slices is not None:
        sources = replace(sources, slices=write_json(folder / "slices.json", {"a": slices}))
    dataset = Dataset(convert(sources, 1, "Drawn", Workspace.under(folder)))
    annotation, grid = dataset.annotation(dataset.cases["a"]), dataset.read_labels(dataset.cases["a"]).grid
    return [grid.to_stored(annotation.decided(label)) for label in (1, 2)], grid.to_stored(annotation.codes)


def test_listed_slices_in_any_plane_count_as_the_file_stores_them(tmp_path, caplog, capsys):
    caplog.set_level(logging.INFO, "nnseg_ext")
    seen = np.isin(J, (1, 7, 15)) | (I == 6)
    decided, codes = converted(
        tmp_path, {"a.nii.gz": TRUTH * seen}, slices={"Coronal ": [1, 7, "15"], "sagittal": 6}
    )
    assert np.array_equal(decided[0], seen) and np.array_equal(codes[seen], TRUTH[seen])
    assert "3 coronal, 1 sagittal" in capsys.readouterr().out


def test_each_structure_may_list_slices_of_its_own(tmp_path, caplog, capsys):
    caplog.set_level(logging.INFO, "nnseg_ext")
    own = np.isin(K, (2, 10)), J == 15
    drawn = TRUTH * np.where(TRUTH == 1, *own)
    decided, _ = converted(
        tmp_path, {"a.nii.gz": drawn}, slices={"Liver": [2, 10], "spleen": {"coronal": [15]}}
    )
    assert all(np.array_equal(found, seen | (drawn > 0)) for found, seen in zip(decided, own, strict=True))
    assert "liver: 2 of 24; spleen: 1 coronal" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("slices", "cause"),
    [
        ({"coronal": [14]}, "drawn on but not listed"),
        ({"coronal": [15, 22]}, "coronal slices are 0 to 21"),
        ({"frontal": [15]}, "'frontal' is no plane"),
        ({"spleen": {"frontal": [15]}}, "the plane 'frontal'"),
    ],
)
def test_a_list_that_does_not_fit_is_refused_and_no_summary_is_printed(
    tmp_path, caplog, capsys, slices, cause
):
    caplog.set_level(logging.INFO, "nnseg_ext")
    with pytest.raises(InputError, match=cause):
        converted(tmp_path, {"a.nii.gz": TRUTH * (J == 15)}, slices=slices)
    assert not capsys.readouterr().out


@pytest.mark.parametrize("as_masks", [False, True])
def test_with_scribbles_only_the_strokes_are_decided(tmp_path, caplog, capsys, as_masks):
    caplog.set_level(logging.INFO, "nnseg_ext")
    drawn = np.isin(J, (8, 15)) & (I % 8 > 2)
    strokes = np.where(TRUTH, TRUTH, 4) * drawn
    masks = {f"a/{name}.nii.gz": strokes == value for name, value in STROKES.items() if value}
    decided, codes = converted(tmp_path, masks if as_masks else {"a.nii.gz": strokes}, STROKES)
    assert np.array_equal(decided[0], drawn) and np.array_equal(codes[drawn], TRUTH[drawn])
    assert "strokes on 24 of 24" in capsys.readouterr().out
    results = Dataset(next(tmp_path.glob("nnUNet_raw/Dataset*"))).user_names
    assert results.encode(results.decode(TRUTH), "a result").tolist() == TRUTH.tolist()


def test_scribbles_need_a_background_stroke_and_score_nothing(tmp_path):
    with pytest.raises(InputError, match="background needs strokes of its own"):
        Names.parse({"liver": 1, "ignore": 0})
    save(tmp_path / "labels/a.nii.gz", TRUTH)
    with pytest.raises(InputError, match="strokes cannot score"):
        evaluate(
            tmp_path / "labels",
            [tmp_path / "labels"],
            tmp_path / "out",
            write_json(tmp_path / "n.json", STROKES),
        )
