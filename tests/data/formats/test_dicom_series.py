import shutil

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from dicom_files import write_series
from pydicom import uid
from support import save

from nnseg_ext.data.discovery import find_scans
from nnseg_ext.data.volumes import read_scan
from nnseg_ext.errors import InputError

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
    assert list(find_scans(tmp_path)) == ["anna", "bo_study_arterial", "bo_study_venous", "cy"]
    assert list(find_scans(tmp_path / "anna/2020/ct")) == ["ct"]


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
