"""Every entry under an input folder is used, skipped for a reason, or an error."""

import shutil

import numpy as np
import pytest
import SimpleITK as sitk
from dicom_files import change, square, write_series, write_structure_set
from pydicom import uid
from support import ball, save

from nnseg_ext.data.convert import convert
from nnseg_ext.data.dataset import Dataset
from nnseg_ext.data.discovery import find_labelled, find_scans
from nnseg_ext.data.labels import label_files
from nnseg_ext.data.names import Names
from nnseg_ext.data.sources import Sources
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.errors import InputError, Problems
from nnseg_ext.geometry.grid import LPS_TO_RAS

ORGAN = ball((12, 12, 8), (6, 6, 4), 3).astype(np.uint8)
# Like an MRI, it has no negative values.
SCAN = (np.random.default_rng(0).integers(40, size=ORGAN.shape) + 100 * ORGAN).astype(np.uint8)
LIVER = [("liver", [square(4, 6, z) for z in (3, 4)])]


def tree(root, scans=(), labels=()):
    for names, voxels in ((scans, SCAN), (labels, ORGAN)):
        for name in names:
            save(root / f"{name}.nii.gz", voxels)


def paired(images, labels):
    scans, found = find_labelled(images, labels, problems := Problems())
    problems.raise_any()
    return {
        case: sorted(file.relative_to(labels).as_posix().split(".")[0] for file in label_files(found[case]))
        if case in found
        else []
        for case in scans
    }


@pytest.mark.parametrize(
    ("scans", "expected"),
    [
        (["p1/ct", "p2/ct"], {"p1": ["p1/liver", "p1/spleen"], "p2": ["p2/liver"]}),
        (["p1/t2", "p2/t2"], {"p1": ["p1/masks/rib_7"], "p2": []}),
        (
            ["segmentation_study/p1/ct", "segmentation_study/p2/ct"],
            {
                "segmentation_study_p1": ["segmentation_study/p1/seg"],
                "segmentation_study_p2": ["segmentation_study/p2/seg"],
            },
        ),
        (["img_1_12", "img_11_2"], {"img_11_2": ["label_11_2"], "img_1_12": ["label_1_12"]}),
        (["x/images/a", "y/images/a"], {"x": ["x/labels/a"], "y": ["y/labels/a"]}),
        (["stray", "more/b", "more/deeper/c"], {"stray": [], "b": ["more/b_gt"], "c": []}),
        (["s_0000", "s_0001"], {"s_0000": ["s_0000_seg"], "s_0001": []}),
        (["images/a_0000_0000", "images/a_0001_0000"], {f"a_000{n}": [f"labels/a_000{n}"] for n in (0, 1)}),
        (["ct"], {"ct": ["liver", "spleen"]}),
    ],
)
def test_scans_and_labels_in_one_tree(tmp_path, scans, expected):
    tree(tmp_path, scans, [name for names in expected.values() for name in names])
    assert paired(tmp_path, tmp_path) == expected
    found = find_scans(tmp_path, problems := Problems(), channels=1)
    assert list(found) == list(expected) and not problems.messages
    assert len(problems.skipped) == sum(map(len, expected.values()))


def test_one_tree_inside_the_other(tmp_path):
    tree(tmp_path, ["one/a", "two/images/a"], ["one/drawn/a", "two/a"])
    assert (
        paired(tmp_path / "one", tmp_path / "one/drawn")
        == paired(tmp_path / "two/images", tmp_path / "two")
        == {"a": ["a"]}
    )


@pytest.mark.parametrize(
    ("scans", "label"), [(["img_1_12", "img_2"], "label_11_2"), (["early/c1", "late/c3"], "late/c4_seg")]
)
def test_other_numbers_are_another_case(tmp_path, scans, label):
    tree(tmp_path, scans, [label])
    with pytest.raises(InputError, match=f"{label}.nii.gz: no single scan"):
        paired(tmp_path, tmp_path)
    find_scans(tmp_path, problems := Problems())
    assert [label in message for message in problems.messages] == [True]


def test_a_large_scan_is_told_from_labels_without_its_name(tmp_path):
    noise = np.random.default_rng(0).integers(200, size=(64, 64, 40), dtype=np.uint8)
    save(tmp_path / "GT_01/mask_study.nii", noise)
    save(tmp_path / "GT_01/liver.nii", np.sort(noise > 100).astype(np.float32))
    assert paired(tmp_path, tmp_path) == {"mask_study": ["GT_01/liver"]}


@pytest.mark.parametrize("side", ["images", "labels"])
def test_what_looks_like_data_and_is_not_read_is_an_error_and_the_rest_is_listed(tmp_path, side, caplog):
    tree(tmp_path, ["images/a", "images/b"], ["labels/a"])
    folder = tmp_path / side
    (folder / "pictures").mkdir()
    for name in (
        "c.zip",
        "d.tar.gz",
        "e.mgz",
        "f.raw",
        "README.txt",
        "a.npz",
        "preview.png",
        *(f"pictures/{n}.png" for n in range(9)),
    ):
        (folder / name).write_text("content")
    (folder / "g.nii.gz").symlink_to("moved/g.nii.gz")
    (folder / "lone").mkdir()
    shutil.copy(
        write_series(tmp_path / "series", SCAN.astype(np.int16), LPS_TO_RAS)[0], folder / "lone/h.dcm"
    )
    sources = Sources(tmp_path / "images", tmp_path / "labels", Names.parse(["liver"]))
    with pytest.raises(InputError) as refusal:
        convert(sources, 1, "A", Workspace.under(tmp_path))
    named = [line.split(": ")[0].removeprefix(f"{folder}/") for line in str(refusal.value).splitlines()]
    assert named == ["c.zip", "d.tar.gz", "e.mgz", "f.raw", "g.nii.gz", "lone/h.dcm", "pictures"]
    assert all(name in caplog.text for name in ("README.txt", "a.npz", "preview.png"))


def test_a_headers_voxel_file_is_used_with_it(tmp_path):
    for name in ("a.mhd", "b.hdr", "c.nhdr"):
        sitk.WriteImage(sitk.GetImageFromArray(SCAN), tmp_path / name, useCompression=name == "a.mhd")
    problems = Problems()
    assert list(find_scans(tmp_path, problems)) == ["a", "b", "c"] and list(
        find_scans(tmp_path / "b.img", problems)
    ) == ["b"]
    assert not problems.messages and not problems.skipped


@pytest.mark.parametrize("beside", [False, True])
@pytest.mark.parametrize("prefix", ["A", "Z"])
def test_a_hospital_export_gives_the_diagnostic_series_with_its_contours(tmp_path, beside, prefix, caplog):
    study, scan = tmp_path / "export/patient", SCAN.astype(np.int16)
    write_series(study / "M", scan, LPS_TO_RAS)
    write_structure_set(study / "M/rs", LIVER)
    write_series(tmp_path / "export/other", scan + 1, LPS_TO_RAS, series=9)
    extras = {
        "dose": (3, {"SOPClassUID": uid.SecondaryCaptureImageStorage, "ImagePositionPatient": None}),
        "protocol": (3, {"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]}),
        "tracking": (8, {"ImagePositionPatient": [0, 0, 4]}),
        "premonitoring": (1, {}),
        "report": (1, {"Modality": "SR", "SOPClassUID": uid.BasicTextSRStorage, "PixelData": None}),
    }
    for series, (name, (count, changes)) in enumerate(extras.items(), start=2):
        folder = study / (prefix + name if beside else "M")
        for file in write_series(folder, scan[:, :, :count], LPS_TO_RAS, series, SeriesDescription=name):
            change(file, **changes)
            file.rename(file.with_name(prefix + file.name))
    dataset = Dataset(convert(Sources(study.parent, study.parent), 1, "A", Workspace.under(tmp_path)))
    image, labels = dataset.read(dataset.cases["scan0002"])
    assert (
        len(dataset.cases) == 2
        and np.array_equal(image.grid.to_stored(image.voxels[0]), SCAN)
        and labels.voxels.sum() == 18
    )
    assert all(name in caplog.text for name in ("dose", "protocol", "tracking", "premonitoring", "(SR)"))
    assert list(find_scans(study.parent, Problems())) == ["other", "patient"]


def test_dicom_labels_go_to_their_series_whatever_their_name(tmp_path):
    for series, name in enumerate("ab", start=1):
        write_series(tmp_path / "images" / name, SCAN.astype(np.int16), LPS_TO_RAS, series)
    write_structure_set(tmp_path / "labels/a.dcm", LIVER, series=2)
    assert paired(tmp_path / "images", tmp_path / "labels") == {"a": [], "b": ["a"]}
    write_structure_set(tmp_path / "labels/a.dcm", LIVER, series=77)
    with pytest.raises(InputError, match="frames of reference differ"):
        paired(tmp_path / "images", tmp_path / "labels")


def test_a_label_map_is_not_passed_over_as_an_unknown_mask(tmp_path):
    tree(tmp_path, ["p1/ct", "p2/ct"], ["p1/liver", "p2/annotation"])
    with pytest.raises(InputError, match="p2: its files are taken for one mask each"):
        convert(
            Sources(tmp_path, tmp_path, Names.parse(["liver"])), 1, "A", Workspace.under(tmp_path / ".work")
        )
