"""From `suggest` through a person's files to the labels that train."""

import csv
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from dicom_files import write_series
from support import restore_as, stored

import nnseg_ext as nnseg
from nnseg_ext.data.case_labels import read_annotation
from nnseg_ext.data.labels import read_labels
from nnseg_ext.data.names import Names
from nnseg_ext.data.phantoms import NAMES, make_phantom, write_cohort
from nnseg_ext.data.results import ENDINGS, write_result
from nnseg_ext.data.sources import Sources, gather
from nnseg_ext.data.volumes import Volume, read_grid, write_volume
from nnseg_ext.errors import InputError, Problems
from nnseg_ext.geometry.grid import PLANES
from nnseg_ext.labelling.simulation import annotate, correct, simulate

CASES = ("0001", "0002", "0003")


@pytest.fixture(scope="module")
def patients(tmp_path_factory):
    """Stored in three ways."""
    folder = tmp_path_factory.mktemp("patients")
    write_cohort(folder / "made", full=3, sparse=0, unlabelled=0, test=0, spacing=8)
    for number, (case, axes) in enumerate(zip(CASES, ("LPS", "RAI", "SPL"), strict=True)):
        for kind in ("images", "labels"):
            restore_as(
                folder / "made" / kind / f"phantom0{number}.nii.gz", folder / kind / f"{case}.nii.gz", axes
            )
    return folder


@pytest.fixture
def first(patients, tmp_path):
    nnseg.suggest(Sources(patients / "images", names=NAMES), tmp_path / "round1", 18)
    return tmp_path / "round1"


def truth(patients):
    return {case: patients / "labels" / f"{case}.nii.gz" for case in CASES}


def tasks(folder):
    with (folder / "tasks.csv").open() as stream:
        return list(csv.DictReader(stream))


def write_tasks(folder, rows):
    """As a European spreadsheet would."""
    lines = [
        ";".join(rows[0]),
        *(";".join((row | {"case": row["case"].lstrip("0")}).values()) for row in rows),
    ]
    (folder / "tasks.csv").write_text("\r\n".join(lines), "utf-8-sig")


def labels_of(images, *rounds, names=None):
    """By case, its codes as its scan's file stores them."""
    sources, problems = Sources(images, rounds, names), Problems()
    names, cases = gather(sources, problems)
    problems.raise_any()
    grids = {case.name: read_grid(case.images[0]) for case in cases}
    return {
        case.name: grids[case.name].to_stored(
            read_annotation(case, grids[case.name], names, sources)[0].codes
        )
        for case in cases
        if case.labels
    }


def listed(patients, case, rows):
    grid = read_grid(patients / "images" / f"{case}.nii.gz")
    mask = np.zeros(grid.stored_shape, bool)
    for row in (row for row in rows if row["case"] == case):
        mask.swapaxes(0, grid.stored_axes[PLANES.index(row["plane"])])[int(row["index"])] = True
    return mask


@pytest.mark.parametrize("plane", PLANES)
def test_slices_are_spread_and_exactly_the_listed_ones_become_labels(patients, tmp_path, plane):
    nnseg.suggest(Sources(patients / "images", names=NAMES), folder := tmp_path / "round", 12, plane=plane)
    rows = tasks(folder)
    assert list(rows[0])[:4] == ["case", "plane", "index", "why"] and {
        row["case"] for row in rows[:3]
    } == set(CASES)
    for case in CASES:
        gaps = np.diff(sorted(int(row["index"]) for row in rows if row["case"] == case))
        assert len(gaps) == 3 and np.ptp(gaps) <= 1 and gaps.min() > 4
    annotate(folder, truth(patients), NAMES)
    for case, codes in labels_of(patients / "images", folder).items():
        expected = NAMES.encode(stored(truth(patients)[case]), case)
        assert np.array_equal(codes, np.where(listed(patients, case, rows), expected, NAMES.ignore))


def test_a_range_narrows_it_and_nothing_is_asked_twice_even_before_it_is_drawn(patients, tmp_path):
    sources, asked = Sources(patients / "images", names=NAMES), Counter()
    with pytest.raises(InputError, match="has been asked for"):
        for number in range(9):
            asked.update(
                replace(each, why="")
                for each in nnseg.suggest(sources, tmp_path / f"r{number}", 10, within=(0.7, 1))
            )
            sources = replace(sources, labels=[*sources.labels, tmp_path / f"r{number}"])
    assert set(asked.values()) == {1} and len(asked) > 25 and min(each.slice[1] for each in asked) > 18


def test_a_skipped_task_and_a_scan_without_a_file_are_no_labels(patients, first):
    annotate(first, truth(patients), NAMES)
    (first / "done/0003.seg.nrrd").unlink()
    rows = tasks(first)
    empty = [
        row
        for row in rows
        if not stored(truth(patients)[row["case"]])[listed(patients, row["case"], [row])].any()
    ]
    write_tasks(first, [row | {"status": " Skip"} if row in empty else row for row in rows])
    found = labels_of(patients / "images", first)
    assert list(found) == ["0001", "0002"] and {row["case"] for row in empty} & set(found)
    for case, codes in found.items():
        assert np.array_equal(
            codes != NAMES.ignore, listed(patients, case, [row for row in rows if row not in empty])
        )


def test_a_label_map_needs_no_names_and_what_is_drawn_elsewhere_counts_but_not_its_zeros(patients, first):
    shutil.copy(truth(patients)["0001"], first / "done")
    codes, expected = (
        labels_of(patients / "images", first)["0001"],
        NAMES.encode(stored(truth(patients)["0001"]), ""),
    )
    decided = listed(patients, "0001", tasks(first)) | (expected > 0)
    assert np.array_equal(codes, np.where(decided, expected, NAMES.ignore))


def test_an_empty_slice_in_the_middle_of_an_organ_gets_a_question(patients, first):
    row = sorted((row for row in tasks(first) if row["case"] == "0001"), key=lambda row: int(row["index"]))[3]
    labels = NAMES.read_labels(truth(patients)["0001"])
    labels.voxels[labels.grid.slice_index(int(row["index"]))] = 0
    write_volume(first / "done/0001.nrrd", NAMES.decode(labels.voxels), labels.grid)
    with pytest.raises(
        InputError, match=rf"0001\.nrrd: nothing is drawn on the axial slice {row['index']}.*skip"
    ):
        labels_of(patients / "images", first)
    write_tasks(first, [own | {"status": "checked"} if own == row else own for own in tasks(first)])
    assert not labels_of(patients / "images", first)["0001"][listed(patients, "0001", [row])].any()


def rename_a_segment(folder):
    file = folder / "done/0001.seg.nrrd"
    file.write_bytes(file.read_bytes().replace(b"Name:=liver", b"Name:=Leber"))


def edit_row(**cells):
    return lambda folder: write_tasks(folder, [tasks(folder)[0] | cells, *tasks(folder)[1:]])


@pytest.mark.parametrize(
    ("slip", "cause"),
    [
        (rename_a_segment, r"0001\.seg\.nrrd: the segment 'Leber'"),
        (
            lambda folder: shutil.copy(folder / "done/0002.seg.nrrd", folder / "done/0001.seg.nrrd"),
            "another grid",
        ),
        (
            lambda folder: (folder / "done/0002.seg.nrrd").replace(folder / "proposals/0002.seg.nrrd"),
            "Move it there",
        ),
        (lambda folder: (folder / "tasks.csv").rename(folder / "tasks.txt"), "tasks.csv is missing"),
        (lambda folder: (folder / "tasks.xlsx").write_text("newer"), "Save it as tasks.csv"),
        (lambda folder: (folder / "proposed.npz").write_text("cut"), "proposed.npz: damaged"),
        (lambda folder: shutil.rmtree(folder / "done"), "done is empty"),
        (edit_row(index="900"), "the slice 900"),
        (edit_row(plane="oblique"), "the plane 'oblique'"),
        (edit_row(status="later"), "the status 'later'"),
        (edit_row(case="77"), "no single scan is called '77'"),
    ],
)
def test_a_slip_names_its_cause(patients, first, slip, cause):
    annotate(first, truth(patients), NAMES)
    slip(first)
    with pytest.raises(InputError, match=cause):
        labels_of(patients / "images", first)


def test_a_round_is_never_replaced_and_its_proposals_are_never_taken(patients, first):
    with pytest.raises(InputError, match="never replaced"):
        nnseg.suggest(Sources(patients / "images", names=NAMES), first)
    simulate(first, patients / "labels")
    with pytest.raises(InputError, match="no drawing is ever replaced"):
        simulate(first, patients / "labels")
    with pytest.raises(InputError, match="proposals are no labels"):
        labels_of(patients / "images", first / "proposals")
    with pytest.raises(InputError, match="found no RTSTRUCT"):
        labels_of(patients / "images", first.parent)


def test_a_structure_that_a_round_did_not_ask_for_is_not_taught_as_background(patients, tmp_path):
    liver = Names.parse({"liver": 6, "background": [value for value in range(1, 21) if value != 6]})
    nnseg.suggest(Sources(patients / "images", names=liver), tmp_path / "round", 6)
    annotate(tmp_path / "round", truth(patients), liver)
    sources = Sources(patients / "images", tmp_path / "round", Names.parse(["liver", "spleen"]))
    names, (case, *_) = gather(sources, Problems())
    assert read_annotation(case, read_grid(case.images[0]), names, sources)[0].not_annotated == [2]


@pytest.mark.parametrize("file_format", ["rtstruct", "dicom-seg"])
def test_a_dicom_scan_goes_round_in_dicom(tmp_path, file_format):
    scan, labels = make_phantom(0, spacing=8)
    write_series(series := tmp_path / "scans/patient", scan.grid.to_stored(scan.voxels[0]), scan.grid.affine)
    folder, grid = tmp_path / "round", read_grid(series)
    requests = nnseg.suggest(Sources(series.parent, names=NAMES), folder, 5, file_format=file_format)
    assert not read_labels(folder / "proposals/patient.dcm", NAMES, grid).volume.voxels.any()
    seen = np.isin(np.arange(grid.shape[0]), [each.slice[1] for each in requests])[:, None, None]
    drawn = Volume(NAMES.encode(labels.voxels, "phantom") * seen, grid)
    write_result(
        folder / f"done/RS{ENDINGS[file_format]}", file_format, drawn, NAMES, list(NAMES.structures), series
    )
    (codes,) = labels_of(series.parent, folder).values()
    assert np.array_equal(grid.from_stored(codes), np.where(seen, drawn.voxels, NAMES.ignore))


@pytest.mark.parametrize("by", ["spread", None])
def test_a_models_proposals_count_only_where_a_person_looked_and_are_then_scored(
    learned, patients, first, open_page, caplog, by
):
    annotate(first, truth(patients), NAMES)
    images, second = patients / "images", first.with_name("round2")
    nnseg.suggest(Sources(images, [first]), second, 9, model=learned, by=by)
    rows = tasks(second)
    nnseg.suggest(Sources(images, [first]), first.with_name("without"), 9)
    assert (rows == tasks(first.with_name("without"))) == (by == "spread")
    assert not {tuple(row.values())[:3] for row in rows} & {tuple(row.values())[:3] for row in tasks(first)}
    assert set(Counter(row["case"] for row in rows)) == set(CASES)
    results = dict(zip(CASES, nnseg.predict(learned, images, first.with_name("results")), strict=True))
    for case in CASES:
        proposal = read_labels(second / f"proposals/{case}.seg.nrrd", NAMES, None).volume
        expected = NAMES.encode(stored(results[case]), case) * listed(patients, case, rows)
        assert expected.any() and np.array_equal(proposal.grid.to_stored(proposal.voxels), expected)
    page = open_page(second / "index.html")
    assert page.locator("figure img").count() == 9 and "9 slices to correct" in page.title()

    # Copies of all, of which one is checked on one slice.
    shutil.copytree(second / "proposals", second / "done", dirs_exist_ok=True)
    write_tasks(second, [rows[0] | {"status": "checked"}, *rows[1:]])
    ((case, codes),) = labels_of(images, second).items()
    assert np.array_equal(codes != NAMES.ignore, listed(patients, case, rows[:1]))

    write_tasks(second, rows)
    annotate(second, truth(patients), NAMES)
    caplog.set_level("INFO", "nnseg_ext")
    nnseg.suggest(Sources(images, [first, second]), first.with_name("round3"), 3, model=learned)
    assert "The last proposals matched their corrections at Dice" in caplog.text


def test_doubt_needs_a_model(patients, tmp_path):
    with pytest.raises(InputError, match="--by doubt with a --model"):
        nnseg.suggest(Sources(patients / "images", names=NAMES), tmp_path / "round", by="doubt")


def test_the_simulated_annotator_leaves_what_is_close_and_pays_for_the_rest():
    true, spacing = np.zeros((40, 40), np.uint8), np.ones(2)
    true[5:25, 5:25] = 1
    close = np.roll(true, 2, axis=0)
    drawn, effort = correct(close, true, spacing)
    assert np.array_equal(drawn, close) and (effort.outline, effort.corrected) == (pytest.approx(0.076), 0)
    stray = close.copy()
    stray[32:36, 32:36] = 1
    drawn, effort = correct(stray, true, spacing)
    assert np.array_equal(drawn, close) and effort.corrected == pytest.approx(0.012)
    drawn, effort = correct(0 * true, true, spacing)
    assert np.array_equal(drawn, true) and effort.corrected == effort.outline
