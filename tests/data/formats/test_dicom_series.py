import shutil

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from dicom_files import change, write_multi_frame, write_series
from pydicom import dcmread, dcmwrite, uid
from support import save

from nnseg_ext.data.discovery import find_scans
from nnseg_ext.data.volumes import read_scan
from nnseg_ext.errors import InputError, Problems
from nnseg_ext.geometry.straightening import Straightening

VOXELS = np.random.default_rng(0).integers(-1024, 3000, (14, 10, 8), np.int16)
AXIAL = nib.affines.from_matvec(np.diag([-0.7, -0.9, 2.5]), [100, 80, -50])
SAGITTAL = AXIAL[[2, 0, 1, 3]]
TILTED = nib.affines.from_matvec([[-1, 0, 0], [0, -np.cos(0.26), 0], [0, np.sin(0.26), 2]], [1, 2, 3])


def assert_same(folder, voxels, affine):
    found, expected = read_scan([folder]), read_scan([save(folder.parent / "expected.nii", voxels, affine)])
    assert np.array_equal(found.voxels, expected.voxels) and found.grid.mismatch(expected.grid) is None


@pytest.mark.parametrize(
    "syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.RLELossless, uid.JPEGLSLossless]
)
@pytest.mark.parametrize("affine", [AXIAL, SAGITTAL, TILTED], ids=["axial", "sagittal", "tilted"])
def test_an_untidy_export_gives_the_exact_volume(tmp_path, syntax, affine):
    folder = tmp_path / "series"
    files = write_series(folder, VOXELS, affine, syntax=syntax)
    write_series(folder, VOXELS[:, :, :4], SAGITTAL, series=2, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_series(folder, VOXELS[:, :, :1], AXIAL, series=3)
    shutil.copy(files[2], folder / "IM copy")
    (folder / "README.txt").write_text("Exported by a viewer")
    assert_same(folder, VOXELS, affine)


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.RLELossless])
def test_a_slope_is_applied(tmp_path, syntax):
    write_series(tmp_path / "series", VOXELS, AXIAL, syntax=syntax, RescaleSlope=0.5)
    assert_same(tmp_path / "series", (VOXELS + 2000) / 2 - 2000, AXIAL)


def test_a_missing_slice_is_refused_with_the_gap(tmp_path):
    write_series(tmp_path, VOXELS, AXIAL)[3].unlink()
    with pytest.raises(InputError, match=r"2\.5 mm apart, but 5 mm between -45\.0 and -40\.0"):
        read_scan([tmp_path])


@pytest.mark.parametrize("implicit", [False, True])
def test_files_without_a_preamble_or_an_ending_are_read(tmp_path, implicit):
    for file in write_series(tmp_path / "series", VOXELS, AXIAL):
        image = dcmread(file)
        del image.file_meta
        image.preamble = None
        dcmwrite(file, image, implicit_vr=implicit, little_endian=True)
    assert list(find_scans(tmp_path, Problems())) == ["series"]
    assert_same(tmp_path / "series", VOXELS, AXIAL)


@pytest.mark.parametrize(
    "syntax", [uid.ExplicitVRLittleEndian, uid.RLELossless, uid.DeflatedExplicitVRLittleEndian]
)
def test_each_multi_frame_file_is_a_scan(tmp_path, syntax):
    for series, name in enumerate(["anna.dcm", "bo"], start=1):
        slices = write_series(tmp_path / "slices" / name, VOXELS, SAGITTAL, series)
        write_multi_frame(tmp_path / "scans" / name, slices, syntax)
    scans = find_scans(tmp_path / "scans", Problems())
    assert list(scans) == ["anna", "bo"]
    assert_same(scans["bo"].channels[0], VOXELS, SAGITTAL)


def test_a_slice_that_was_exported_twice_is_one_and_another_phase_is_refused(tmp_path):
    copy = shutil.copy(write_series(tmp_path / "series", VOXELS, AXIAL)[3], tmp_path / "series/again")
    change(copy, SOPInstanceUID="1.2.3")
    assert_same(tmp_path / "series", VOXELS, AXIAL)
    change(copy, PixelData=bytes(VOXELS[:, :, 0].nbytes))
    with pytest.raises(InputError, match=r"two different slices lie at -42\.5 mm"):
        read_scan([tmp_path / "series"])


def placed(folder, gaps):
    """Each slice's value is its height."""
    heights = np.cumsum([0, *gaps])
    voxels = np.broadcast_to(4 * heights, (5, 5, len(heights))).astype(np.int16)
    for file, z in zip(write_series(folder, voxels, AXIAL), heights, strict=True):
        change(file, ImagePositionPatient=[0, 0, float(z)])
    return read_scan([folder])


@pytest.mark.parametrize(
    "gaps", [[2.5] * 3 + [5] * 4, [5] * 3 + [3.75] + [2.5] * 5, [5] * 3 + [1] * 5 + [5] * 3]
)
def test_parts_with_slice_distances_of_their_own_are_put_in_their_true_places(tmp_path, gaps):
    scan = placed(tmp_path, gaps)
    way = Straightening.of(scan.grid)
    even = way.scan(scan.voxels)[0]
    assert way.grid.spacing[0] == pytest.approx(min(gaps), rel=0.1)
    np.testing.assert_allclose(even[:, 0, 0], 4 * way.grid.spacing[0] * np.arange(len(even)), atol=0.51)
    assert np.array_equal(way.restore(way.labels(scan.voxels[0])), scan.voxels[0])


@pytest.mark.parametrize("gaps", [[2] * 4 + [4, 4] + [2] * 4, [2] * 5 + [4], [2] * 3 + [6] + [4] * 3])
def test_missing_slices_are_not_taken_for_another_distance(tmp_path, gaps):
    with pytest.raises(InputError, match="Slices are missing"):
        placed(tmp_path, gaps)


def test_two_series_are_refused_with_both_listed(tmp_path):
    write_series(tmp_path, VOXELS, AXIAL, SeriesDescription="arterial")
    write_series(tmp_path, VOXELS[:, :, :5], AXIAL, series=2, SeriesDescription="venous")
    with pytest.raises(
        InputError, match="series 1 'arterial' with 8 slices; series 2 'venous' with 5 slices"
    ):
        read_scan([tmp_path])


@pytest.mark.parametrize("kept", [140, 300, 420, 600, -20])
def test_a_cut_off_last_slice_is_refused_and_not_dropped(tmp_path, kept):
    last = write_series(tmp_path, VOXELS, AXIAL)[-1]
    last.write_bytes(last.read_bytes()[:kept])
    with pytest.raises(InputError, match=f"{last.name}: damaged"):
        read_scan([tmp_path])


def test_cases_are_named_by_as_little_of_their_path_as_tells_them_apart(tmp_path):
    for series, folder in enumerate(["anna/2020/ct", "bo/study/arterial", "bo/study/venous"], start=1):
        write_series(tmp_path / folder, VOXELS, AXIAL, series)
    write_series(
        tmp_path / "anna/2020/scout",
        VOXELS[:, :, :1],
        AXIAL,
        9,
        ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"],
    )
    save(tmp_path / "cy/ct.nii.gz", VOXELS)
    save(tmp_path / "cy/segmentation.nii.gz", VOXELS)
    (tmp_path / "anna/back").symlink_to(tmp_path)
    assert list(find_scans(tmp_path, Problems())) == ["anna", "bo_study_arterial", "bo_study_venous", "cy"]
    assert list(find_scans(tmp_path / "anna/2020/ct", Problems())) == ["ct"]


@pytest.mark.parametrize(
    "series",
    [
        "rtstruct/planning_ct",
        "rtstruct/cone_beam_ct",
        "dicom_seg/ct-3slice",
        "other_scanner/example_ct_dicom",
    ],
)
def test_real_series_read_as_simpleitk_reads_them(tmp_path, real_data, series):
    folder = real_data / "formats" / series
    sitk.WriteImage(
        sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(folder)), tmp_path / "itk.nii"
    )
    ours, theirs = read_scan([folder]), read_scan([tmp_path / "itk.nii"])
    assert np.array_equal(ours.voxels, theirs.voxels) and ours.grid.mismatch(theirs.grid) is None
