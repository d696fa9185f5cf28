import json
import re
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from nnunetv2.experiment_planning.verify_dataset_integrity import verify_dataset_integrity
from scipy.spatial import KDTree
from support import ball, restore_as, save, stored, write_json

from nnseg_ext.data.convert import convert
from nnseg_ext.data.dataset import Dataset
from nnseg_ext.data.names import Names
from nnseg_ext.data.sources import Sources
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.errors import InputError

SHAPE = (24, 24, 24)
ORGAN = ball(SHAPE, (12, 12, 12), 8)
SCAN = np.where(ORGAN, 100, -1000).astype(np.int16)
IGNORE = 2


def sources(folder, labels, names=None, **options):
    for case, voxels in labels.items():
        save(folder / "images" / f"{case}.nii.gz", SCAN)
        save(folder / "labels" / f"{case}.nii.gz", voxels)
    return Sources(folder / "images", folder / "labels", Names.parse(names or {"liver": 1}), **options)


def converted(folder, given):
    return Dataset(convert(given, 1, "Test", Workspace.under(folder)))


def on_slices(*kept):
    return (ORGAN & np.isin(np.arange(24), kept)).astype(np.uint8)


def annotated(dataset, case="a"):
    return np.flatnonzero((stored(dataset.cases[case].label) != IGNORE).any(axis=(0, 1))).tolist()


def test_result_is_a_valid_nnunet_data_set(tmp_path, cohort):
    dataset = converted(tmp_path, cohort.sources)
    verify_dataset_integrity(str(dataset.folder), num_processes=1)
    assert [case.label is not None for case in dataset.cases.values()] == [True] * 4 + [False] * 2
    assert dataset.description["channel_names"] == {"0": "CT"}
    assert dataset.description["labels"]["ignore"] == 10
    assert dataset.user_names.structures["bowel"] == (20,)


def test_sparse_ignores_undrawn_slices(tmp_path):
    assert annotated(converted(tmp_path, sources(tmp_path, {"a": on_slices(8, 14)}, sparse=True))) == [8, 14]


def test_sparse_ignores_what_lies_beyond_a_run_that_stops_mid_organ(tmp_path):
    given = sources(tmp_path, {"a": on_slices(*range(12))})
    with pytest.raises(InputError, match="--sparse"):
        converted(tmp_path, given)
    assert annotated(converted(tmp_path, replace(given, sparse=True))) == list(range(4, 12))


@pytest.mark.parametrize(("axes", "listed"), [("RAS", [1, 8, 14]), ("IRA", [22, 15, 9])])
def test_a_listed_empty_slice_is_background(tmp_path, axes, listed):
    given = sources(
        tmp_path, {"a": on_slices(8, 14)}, slices=write_json(tmp_path / "slices.json", {"a": listed})
    )
    restore_as(given.labels / "a.nii.gz", given.labels / "a.nii.gz", axes)
    dataset = converted(tmp_path, given)
    assert annotated(dataset) == [1, 8, 14]
    assert not stored(dataset.cases["a"].label)[:, :, 1].any()


def test_a_list_that_counts_from_one_is_refused(tmp_path):
    given = sources(
        tmp_path, {"a": on_slices(8, 14)}, slices=write_json(tmp_path / "slices.json", {"a": [9, 15]})
    )
    with pytest.raises(InputError, match=r"slices \[8, 14\] are drawn on but not listed"):
        converted(tmp_path, given)


def test_undeclared_sparse_labels_get_a_question_and_either_answer_works(tmp_path):
    given = sources(tmp_path, {"a": on_slices(8, 14), "whole": ORGAN.astype(np.uint8)})
    with pytest.raises(InputError, match=r"a\.nii\.gz: 2 of 24 .*\? If not, pass --sparse") as refusal:
        converted(tmp_path, given)
    assert "whole" not in str(refusal.value)
    assert annotated(converted(tmp_path, replace(given, sparse=False))) == list(range(24))


@pytest.mark.parametrize(
    ("values", "dtype", "names"),
    [((5, 200), np.float32, {"a": 5, "b": 200}), ((255, 255), np.uint8, {"mask": 255})],
)
def test_values_are_mapped_and_restored(tmp_path, values, dtype, names):
    labels = (ORGAN * np.where(np.arange(24) < 12, *values)).astype(dtype)
    dataset = converted(tmp_path, sources(tmp_path, {"a": labels}, names))
    classes = stored(dataset.cases["a"].label)
    assert np.unique(classes).tolist() == list(range(len(names) + 1))
    assert np.array_equal(dataset.user_names.decode(classes), labels)


def test_every_bad_case_is_listed_with_voxel_counts_and_nothing_is_left(tmp_path):
    half, unnamed = ORGAN.astype(np.float32), ORGAN.astype(np.uint8)
    half[12, 12, 10:13], unnamed[12, 12, 10:14] = 0.5, 7
    with pytest.raises(InputError) as refusal:
        converted(
            tmp_path, sources(tmp_path, {"half": half, "unnamed": unnamed, "good": ORGAN.astype(np.uint8)})
        )
    first, second = str(refusal.value).splitlines()
    assert "half.nii.gz" in first and "0.5 (3 voxels)" in first
    assert "unnamed.nii.gz" in second and "7 (4 voxels)" in second and '"background": [7]' in second
    assert not list((tmp_path / "nnUNet_raw").iterdir())


def test_a_structure_is_dropped_on_purpose(tmp_path):
    labels = ORGAN.astype(np.uint8)
    labels[0, 0, 10] = 7
    dataset = converted(tmp_path, sources(tmp_path, {"a": labels}, {"liver": 1, "background": [7]}))
    assert np.array_equal(stored(dataset.cases["a"].label), ORGAN)


def test_a_shifted_label_is_refused_with_the_offset_and_a_rounded_header_is_not(tmp_path):
    given = sources(tmp_path, {"a": ORGAN.astype(np.uint8)})
    save(given.labels / "a.nii.gz", ORGAN.astype(np.uint8), nib.affines.from_matvec(np.eye(3), [0, 20, 0]))
    with pytest.raises(InputError, match=r"20\.0 mm away"):
        converted(tmp_path, given)
    save(given.labels / "a.nii.gz", ORGAN.astype(np.uint8), np.eye(4) + 1e-6 * np.eye(4, k=3))
    assert list(converted(tmp_path, given).cases) == ["a"]


def test_a_flipped_label_is_aligned_and_a_cropped_one_placed(tmp_path):
    organ = ball(SHAPE, (9, 12, 14), 6).astype(np.uint8)
    given = sources(tmp_path, dict.fromkeys("ab", organ))
    restore_as(given.labels / "a.nii.gz", given.labels / "a.nii.gz", "LPI")
    save(given.labels / "b.nii.gz", organ[2:, 4:20, 7:], nib.affines.from_matvec(np.eye(3), [2, 4, 7]))
    assert all(
        np.array_equal(stored(case.label), organ) for case in converted(tmp_path, given).cases.values()
    )


def test_skewed_cosines_keep_their_header_and_a_tilt_is_straightened(tmp_path):
    skewed, tilted = np.eye(4), np.eye(4)
    skewed[0, 1], tilted[1:3, 1] = 1e-4, (np.cos(np.radians(15)), np.sin(np.radians(15)))
    organ = ball(SHAPE, (9, 12, 14), 6).astype(np.uint8)
    for case, affine in {"skewed": skewed, "tilted": tilted}.items():
        save(tmp_path / f"images/{case}.nii.gz", np.where(organ, 100, -1000).astype(np.int16), affine)
        save(tmp_path / f"labels/{case}.nii.gz", organ, affine)
    dataset = converted(tmp_path, sources(tmp_path, {}))
    assert np.array_equal(nib.load(dataset.cases["skewed"].label).affine, skewed.astype(np.float32))

    labels = nib.load(dataset.cases["tilted"].label)
    axes = labels.affine[:3, :3]
    np.testing.assert_allclose(axes.T @ axes, np.diag(np.diag(axes.T @ axes)), atol=1e-6)
    assert np.array_equal(stored(dataset.cases["tilted"].images[0]) == 100, labels.dataobj)
    before, after = (
        nib.affines.apply_affine(a, np.argwhere(v))
        for a, v in ((tilted, organ), (labels.affine, labels.get_fdata()))
    )
    assert len(before) == len(after) and KDTree(before).query(after)[0].max() <= 0.5


def test_one_run_gives_every_kind_of_problem_and_only_a_good_one_the_summary(tmp_path, caplog, capsys):
    given = sources(
        tmp_path, dict.fromkeys(["good", "fine", "scaled", "nan", "empty"], ORGAN.astype(np.uint8))
    )
    save(given.images / "fine.nii.gz", np.where(np.arange(24) < 3, -3024, SCAN).astype(np.int16))
    save(given.images / "scaled.nii.gz", ORGAN.astype(np.float32))
    save(given.images / "nan.nii.gz", np.where(ORGAN, np.nan, -1000))
    (given.images / "empty.nii.gz").write_bytes(b"")
    save(given.labels / "stray.nii.gz", ORGAN.astype(np.uint8))
    with caplog.at_level("INFO", "nnseg_ext"), pytest.raises(InputError) as refusal:
        converted(tmp_path, given)
    assert re.findall(r"(\w+)\.nii\.gz: ", str(refusal.value)) == ["empty", "nan", "scaled", "stray"]
    assert not capsys.readouterr().out
    for name in ("empty", "nan", "scaled", "stray"):
        for folder in (given.images, given.labels):
            (folder / f"{name}.nii.gz").unlink(missing_ok=True)
    with caplog.at_level("INFO", "nnseg_ext"):
        converted(tmp_path, given)
    summary = capsys.readouterr().out
    assert re.search(r"good +good +24 x 24 x 24 +1 x 1 x 1 +24 of 24", summary)
    assert re.search(rf"liver +1 +2 +0 +0 +34 +{ORGAN.sum() / 1000:.1f} ", summary)


def test_region_labels_are_refused_by_name(tmp_path):
    labels = {"background": 0, "whole tumour": [1, 2], "core": 2}
    write_json(tmp_path / "dataset.json", {"channel_names": {}, "labels": labels, "file_ending": ".nii.gz"})
    with pytest.raises(InputError, match="whole tumour: region labels"):
        Dataset(tmp_path)


@pytest.mark.parametrize(
    ("images", "labels", "cases"),
    [
        (["img0001", "img0002"], ["label0002", "label0001"], {"img0001": 1, "img0002": 1}),
        (["case_0000"], ["case"], {"case": 1}),
        (["a_0000", "a_0001"], ["a"], {"a": 2}),
        (["p_0000", "p_0001"], ["p_0000", "p_0001"], {"p_0000": 1, "p_0001": 1}),
        (["José 1.2", "._José 1.2"], ["José 1.2"], {"José_1.2": 1}),
    ],
)
def test_pairing(tmp_path, images, labels, cases):
    for name in images:
        save(tmp_path / "images" / f"{name}.nii.gz", SCAN)
    for name in labels:
        save(tmp_path / "labels" / f"{name}.nii", ORGAN.astype(np.uint8))
    dataset = converted(tmp_path, sources(tmp_path, {}))
    assert {name: len(case.images) for name, case in dataset.cases.items() if case.label} == cases


def test_a_label_that_fits_two_scans_is_refused(tmp_path):
    for name in ("img1", "ct1"):
        save(tmp_path / "images" / f"{name}.nii.gz", SCAN)
    save(tmp_path / "labels" / "label1.nii.gz", ORGAN.astype(np.uint8))
    with pytest.raises(InputError, match=r"label1\.nii\.gz: no single scan"):
        converted(tmp_path, sources(tmp_path, {}))


def test_one_offset_ct_among_others_is_refused(tmp_path):
    given = sources(tmp_path, dict.fromkeys("abc", ORGAN.astype(np.uint8)))
    save(given.images / "b.nii.gz", SCAN + 1024)
    with pytest.raises(InputError, match=r"^\S+b\.nii\.gz: only some scans are in Hounsfield units[^\n]+$"):
        converted(tmp_path, given)


def test_channels_on_the_fourth_axis_are_split_and_recognised(tmp_path):
    given = sources(tmp_path, {"a": ORGAN.astype(np.uint8)})
    save(given.images / "a.nii.gz", np.stack([SCAN + 1001, SCAN], axis=-1))
    dataset = converted(tmp_path, given)
    assert dataset.description["channel_names"] == {"0": "MR", "1": "CT"}
    assert np.array_equal(stored(dataset.cases["a"].images[1]), SCAN)


def test_the_unlabelled_folder_may_repeat_a_scan_but_not_just_its_name(tmp_path):
    given = sources(tmp_path, {"a": ORGAN.astype(np.uint8)}, unlabeled=tmp_path / "more")
    save(given.unlabeled / "a.nii.gz", SCAN + 1)
    with pytest.raises(InputError, match="would both be case 'a'"):
        converted(tmp_path, given)
    save(given.unlabeled / "a.nii.gz", SCAN)
    assert list(converted(tmp_path, given).cases) == ["a"]


@pytest.mark.parametrize("listed", [None, [2, 8, 11, 14]])
def test_later_labels_add_their_slices_and_win_where_both_have_one(tmp_path, listed):
    given = sources(
        tmp_path,
        {"a": on_slices(8, 14)},
        sparse=True,
        slices=listed and write_json(tmp_path / "s.json", {"a": listed}),
    )
    save(tmp_path / "later/a.nii.gz", later := on_slices(11, 14) * ball(SHAPE, (12, 12, 12), 6))
    dataset = converted(tmp_path, replace(given, labels=[given.labels, tmp_path / "later"]))
    assert annotated(dataset) == (listed or [8, 11, 14])
    assert np.array_equal(stored(dataset.cases["a"].label) == 1, on_slices(8) + later)


def test_a_later_file_says_nothing_about_the_structures_that_it_lacks(tmp_path):
    spleen = ball(SHAPE, (3, 3, 12), 3).astype(np.uint8)
    given = sources(tmp_path, {"a": ORGAN + 2 * spleen}, {"liver": 1, "spleen": 2}, sparse=False)
    save(tmp_path / "later/a/spleen.nii.gz", moved := np.roll(spleen, 17, axis=0))
    dataset = converted(tmp_path, replace(given, labels=[given.labels, tmp_path / "later"]))
    assert np.array_equal(stored(dataset.cases["a"].label), ORGAN + 2 * moved) and not dataset.not_annotated(
        "a"
    )


def test_a_taken_id_is_refused(tmp_path):
    given = sources(tmp_path, {"a": ORGAN.astype(np.uint8)})
    converted(tmp_path, given)
    with pytest.raises(InputError, match="taken by Dataset001_Test"):
        convert(given, 1, "Other", Workspace.under(tmp_path))


def test_a_later_format_is_refused(tmp_path):
    file = converted(tmp_path, sources(tmp_path, {"a": ORGAN.astype(np.uint8)})).folder / "dataset.json"
    write_json(file, json.loads(file.read_text()) | {"nnseg": {"format_version": 99}})
    with pytest.raises(InputError, match="format version is 99"):
        Dataset(file.parent)
