"""One reading of geometry, which is ITK's, and values as they were meant."""

import tempfile
import tracemalloc
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from nnunetv2.imageio.nibabel_reader_writer import NibabelIOWithReorient
from scipy.spatial.transform import Rotation
from support import ball, save, write_json

from nnseg_ext.data.convert import convert
from nnseg_ext.data.dataset import Dataset
from nnseg_ext.data.labels import read_labels
from nnseg_ext.data.names import Names
from nnseg_ext.data.sources import Sources
from nnseg_ext.data.volumes import read_grid, read_scan, write_volume
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.errors import InputError
from nnseg_ext.evaluation.evaluate import evaluate
from nnseg_ext.geometry.grid import LPS_TO_RAS

ORGAN = ball((20, 18, 16), (6, 9, 8), 5).astype(np.uint8)
SCAN = np.where(ORGAN, 100, -1000).astype(np.int16)
NAMES, SPACING = Names.parse({"liver": 1}), np.diag([2.0, 2, 3, 1])


def with_header(file, voxels, **fields):
    """Exactly these fields, which nibabel's writer would mend."""
    header = fields.pop("header", None) or nib.Nifti1Header()
    pixdim = fields.pop("pixdim", header["pixdim"][:4].copy())
    header.set_data_shape(voxels.shape)
    header.set_data_dtype(voxels.dtype)
    header["pixdim"][:4], header["vox_offset"] = pixdim, 352
    for name, value in fields.items():
        header[name] = value
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(header.binaryblock + bytes(4) + voxels.tobytes("F"))
    return file


def itk_affine(file):
    image = sitk.ReadImage(file)
    axes = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    return LPS_TO_RAS @ nib.affines.from_matvec(axes, image.GetOrigin())


@settings(max_examples=300)
@given(st.integers(0, 10**6))
def test_geometry_is_itks_for_any_header_and_results_repeat_it(seed):
    random, header = np.random.default_rng(seed), nib.Nifti1Header()
    spacing = random.uniform(0.4, 6, 3)

    def pose(lengths):
        turn = Rotation.random(random_state=random).as_matrix() * random.choice([-1, 1], 3)
        return nib.affines.from_matvec(turn * lengths, random.uniform(-300, 300, 3))

    qform = pose(spacing)
    sheared = pose(spacing) + np.pad(random.normal(0, 0.2, (3, 3)), (0, 1))
    sforms = [
        qform,
        pose(spacing),
        pose(random.uniform(0.4, 6, 3)),
        np.diag([-1.0, -1, 1, 1]),
        sheared,
        np.zeros((4, 4)),
    ]
    kind, codes = random.integers(len(sforms)), random.integers(5, size=2)
    header.set_qform(qform, int(codes[0]) or int(not codes[1] or kind > 3))
    header.set_sform(sforms[kind], int(codes[1]))
    header["pixdim"][1:4] *= random.choice([1, -1, 0], 3, p=[0.9, 0.05, 0.05])
    header.set_xyzt_units(random.choice(["unknown", "mm", "meter", "micron"]), "sec")
    with tempfile.TemporaryDirectory() as folder:
        file = with_header(Path(folder, "a.nii"), SCAN[:3, :4, :5], header=header)
        scan, expected = read_scan([file]), itk_affine(file)
        np.testing.assert_allclose(scan.grid.affine, expected, atol=1e-3 * np.abs(expected[:3, :3]).max())
        write_volume(result := Path(folder, "result.nii.gz"), scan.voxels[0], scan.grid)
        assert np.array_equal(itk_affine(result), expected)


def test_a_gantry_tilt_in_the_sform_is_kept_though_the_qform_cannot_hold_it(tmp_path):
    tilted, header = SPACING + 0.8 * np.outer([0, 1, 0, 0], [0, 0, 1, 0]), nib.Nifti1Header()
    header.set_qform(SPACING, 1)
    header.set_sform(tilted, 1)
    np.testing.assert_allclose(read_grid(with_header(tmp_path / "a.nii", SCAN, header=header)).affine, tilted)


@pytest.mark.parametrize("kind", ["identity sform", "microns", "no orientation"])
def test_scores_and_converted_files_have_the_true_geometry(tmp_path, kind):
    header, orientation = nib.Nifti1Header(), "RAS" if kind == "no orientation" else None
    header.set_qform(np.diag([2000, 2000, 3000, 1]) if kind == "microns" else SPACING, int(not orientation))
    header.set_sform(LPS_TO_RAS, 2 * (kind == "identity sform"))
    header.set_xyzt_units("micron" if kind == "microns" else "mm")
    scan, labels = (
        with_header(tmp_path / name / "a.nii", voxels, header=header)
        for name, voxels in {"ct": SCAN, "labels": ORGAN}.items()
    )
    scores = evaluate(labels, [labels], tmp_path / "scores", orientation=orientation).scores
    assert scores["reference_ml"][0] == pytest.approx(ORGAN.sum() * 0.012)
    case = Dataset(
        convert(Sources(scan, labels, NAMES, orientation=orientation), 1, "A", Workspace.under(tmp_path))
    ).cases["a"]
    voxels, properties = NibabelIOWithReorient().read_seg(str(case.label))
    assert np.array_equal(voxels[0].T, ORGAN) and properties["spacing"] == pytest.approx([3, 2, 2])


def unoriented(file, voxels):
    if file.suffix == ".hdr":
        nib.save(nib.AnalyzeImage(voxels, SPACING), file)
    elif file.suffix == ".nii":
        with_header(file, voxels, pixdim=[1, 2, 2, 3])
    else:
        size, values = " ".join(map(str, voxels.shape)), voxels.astype("<i2").tobytes("F")
        starts = {
            ".nrrd": f"NRRD0004\ntype: short\ndimension: 3\nsizes: {size}\n"
            "spacings: 2 2 3\nendian: little\nencoding: raw\n\n",
            ".mha": f"NDims = 3\nDimSize = {size}\nElementSpacing = 2 2 3\n"
            "ElementType = MET_SHORT\nElementDataFile = LOCAL\n",
        }
        file.write_bytes(starts[file.suffix].encode() + values)
    return file


@pytest.mark.parametrize("ending", [".nii", ".hdr", ".nrrd", ".mha"])
def test_left_and_right_are_never_guessed(tmp_path, ending):
    file = unoriented(tmp_path / f"a{ending}", SCAN)
    with pytest.raises(InputError, match=rf"a\{ending}: .*no orientation.*--orientation LPS"):
        read_scan([file])
    right, left = (read_scan([file], axes) for axes in ("RAS", "las"))
    assert np.array_equal(right.voxels[0].T, SCAN) and np.array_equal(left.voxels[0].T, SCAN[::-1])
    assert right.grid.spacing == (3, 2, 2)
    with pytest.raises(InputError, match="'LRS' is no orientation"):
        read_scan([file], "LRS")


def test_labels_and_scan_meet_where_only_one_has_an_orientation(tmp_path):
    placed = nib.affines.from_matvec(np.diag([-2, -2, 3]), [90, 80, 70])
    scan, labels = (
        read_scan([unoriented(tmp_path / "a.nii", SCAN)], "RAS"),
        save(tmp_path / "drawn.nii", ORGAN, placed),
    )
    assert np.array_equal(read_labels(labels, NAMES, scan.grid).volume.voxels, scan.voxels[0] > 0)
    scan, labels = (
        read_scan([save(tmp_path / "b.nii", SCAN, placed)]),
        unoriented(tmp_path / "script.nii", ORGAN[::-1]),
    )
    assert np.array_equal(
        read_labels(labels, NAMES, scan.grid, orientation="RPS").volume.voxels, scan.voxels[0] > 0
    )


def test_a_version_1_data_set_with_unoriented_files_opens_as_it_was_trained(tmp_path):
    for folder, name, voxels in (("imagesTr", "a_0000.nii", SCAN), ("labelsTr", "a.nii", ORGAN)):
        with_header(tmp_path / folder / name, voxels)
    description = {"channel_names": {"0": "CT"}, "labels": {"liver": 1}, "file_ending": ".nii"}
    write_json(
        tmp_path / "dataset.json", description | {"nnseg": {"format_version": 1, "values": {"liver": 1}}}
    )
    dataset = Dataset(tmp_path)
    expected, _ = NibabelIOWithReorient().read_seg(str(dataset.cases["a"].label))
    assert np.array_equal(dataset.read(dataset.cases["a"])[1].voxels, expected[0])


@pytest.mark.parametrize("ending", [".mhd", ".nhdr", ".hdr"])
def test_a_header_with_its_voxels_in_another_file(tmp_path, ending):
    expected, file = read_scan([save(tmp_path / "a.nii", SCAN, SPACING)]), tmp_path / f"pair{ending}"
    sitk.WriteImage(sitk.ReadImage(tmp_path / "a.nii"), file)
    found = read_scan([file])
    assert np.array_equal(found.voxels, expected.voxels) and found.grid.mismatch(expected.grid) is None
    (data,) = set(tmp_path.glob("pair.*")) - {file}
    data.write_bytes(data.read_bytes()[:-100])
    with pytest.raises(InputError, match="cannot be read"):
        read_scan([file])
    data.unlink()
    with pytest.raises(InputError, match=f"{data.name}, which is missing"):
        read_scan([file])


def test_labels_that_were_stored_with_a_slope_are_whole_numbers_and_fractions_are_not(tmp_path):
    names, values = Names.parse({"a": 1, "b": 7, "c": 100}), np.resize([0, 1, 7, 100], (4, 3, 5))
    nib.save(nib.Nifti1Image(values.astype(float), SPACING, dtype=np.uint8), tmp_path / "fitted.nii")
    with_header(
        tmp_path / "slope.nii",
        values.astype(np.int16),
        sform_code=1,
        srow_x=SPACING[0],
        srow_y=SPACING[1],
        srow_z=SPACING[2],
        scl_slope=1.00005,
        scl_inter=0,
    )
    save(tmp_path / "floats.nii", (values * 1.00005).astype(np.float32))
    for name in ("fitted", "slope", "floats"):
        assert np.array_equal(names.decode(names.read_labels(tmp_path / f"{name}.nii").voxels).T, values)
    nib.save(
        nib.Nifti1Image(np.where(values == 7, 0.9, values), SPACING, dtype=np.int16), tmp_path / "blurred.nii"
    )
    with pytest.raises(InputError, match="must be whole numbers"):
        names.read_labels(tmp_path / "blurred.nii")


def test_an_intercept_costs_no_memory(tmp_path):
    stored = np.random.default_rng(0).integers(4000, size=(400, 400, 200), dtype=np.uint16)
    file = with_header(tmp_path / "a.nii", stored, qform_code=1, scl_slope=1, scl_inter=-1024)
    tracemalloc.start()
    scan = read_scan([file])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.5 * stored.nbytes and np.array_equal(scan.voxels[0].T, stored.astype(np.int16) - 1024)
