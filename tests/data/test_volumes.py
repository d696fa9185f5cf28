import gzip
from itertools import permutations, product

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.imageio.nibabel_reader_writer import NibabelIOWithReorient
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIOWithReorient
from support import restore_as, room_for, save, stored, volume

from nnseg_ext.data.volumes import read_scan, write_volume
from nnseg_ext.errors import InputError

VOXELS = np.arange(4 * 5 * 6, dtype=np.int16).reshape(4, 5, 6)
AFFINE = nib.affines.from_matvec(np.diag([1.0, 2, 3]), [10, -20, 30])
ORIENTATIONS = ["".join(order) for codes in product("RL", "AP", "SI") for order in permutations(codes)]


def test_every_stored_order_reads_as_nnunet_reads_it_and_writes_back(tmp_path):
    original = save(tmp_path / "ras.nii", VOXELS, AFFINE)
    for axes in ORIENTATIONS:
        file = restore_as(original, tmp_path / f"{axes}.nii.gz", axes)
        scan = read_scan([file])
        expected, properties = NibabelIOWithReorient().read_images([str(file)])
        assert np.array_equal(scan.voxels, expected)
        assert list(scan.grid.spacing) == properties["spacing"]
        assert scan.grid.mismatch(read_scan([original]).grid) is None

        write_volume(tmp_path / "back.nii.gz", scan.voxels[0], scan.grid)
        assert np.array_equal(stored(tmp_path / "back.nii.gz"), stored(file))
        assert np.array_equal(nib.load(tmp_path / "back.nii.gz").affine, nib.load(file).affine)


def test_nrrd_reads_as_nnunet_reads_it_and_writes_back(tmp_path):
    nifti = restore_as(save(tmp_path / "a.nii", VOXELS, AFFINE), tmp_path / "b.nii", "PIL")
    sitk.WriteImage(sitk.ReadImage(nifti), tmp_path / "scan.nrrd")
    scan = read_scan([tmp_path / "scan.nrrd"])
    assert np.array_equal(
        scan.voxels, SimpleITKIOWithReorient().read_images([str(tmp_path / "scan.nrrd")])[0]
    )
    write_volume(tmp_path / "back.nrrd", scan.voxels[0], scan.grid)
    again = read_scan([tmp_path / "back.nrrd"])
    assert np.array_equal(again.voxels, scan.voxels)
    assert again.grid.mismatch(read_scan([nifti]).grid) is None


@pytest.mark.parametrize("edge", [5, 120])
def test_equal_voxels_give_equal_bytes_and_a_write_that_is_cut_off_fails(tmp_path, edge):
    noise = volume(np.random.default_rng(0).integers(99, size=(edge,) * 3, dtype=np.uint8))
    for name in "ab":
        write_volume(tmp_path / f"{name}.nii.gz", noise.voxels, noise.grid)
    whole = (tmp_path / "a.nii.gz").read_bytes()
    assert whole == (tmp_path / "b.nii.gz").read_bytes()
    for size in (len(whole) // 2, len(whole) - 3):
        with room_for(size), pytest.raises(OSError):
            write_volume(tmp_path / "c.nii.gz", noise.voxels, noise.grid)
    assert len(list(tmp_path.iterdir())) == 2


def test_header_text_does_not_reach_results(tmp_path):
    image = nib.Nifti1Image(VOXELS, AFFINE)
    image.header["descrip"] = b"PATIENT NAME"
    nib.save(image, tmp_path / "scan.nii")
    scan = read_scan([tmp_path / "scan.nii"])
    write_volume(tmp_path / "out.nii", scan.voxels[0], scan.grid)
    assert b"PATIENT" not in (tmp_path / "out.nii").read_bytes()


def test_upper_case_ending_and_big_endian_file(tmp_path):
    nib.save(nib.Nifti1Image(VOXELS, AFFINE, nib.Nifti1Header(endianness=">")), tmp_path / "a.nii.gz")
    scan = read_scan([(tmp_path / "a.nii.gz").rename(tmp_path / "A.NII.GZ")])
    assert np.array_equal(scan.voxels[0], VOXELS.T)
    assert scan.voxels.dtype.isnative


def _huge(file):
    header = nib.Nifti1Header()
    header.set_data_shape((30_000,) * 3)
    file.write_bytes(gzip.compress(header.binaryblock + bytes(100)))


def _cut(file):
    noise = np.random.default_rng(0).random((20, 20, 20), np.float32)
    file.write_bytes(save(file, noise).read_bytes()[:9000])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda file: file.write_bytes(b""), "cannot be read"),
        (_cut, "cannot be read"),
        (_huge, "past the limit"),
        (lambda file: save(file, np.full((3, 3, 3), np.nan, np.float32)), "27 voxels are NaN"),
        (lambda file: save(file, np.zeros((3, 3), np.float32)), "3D volume is needed"),
    ],
)
def test_bad_file_is_refused_by_name(tmp_path, spoil, cause):
    spoil(tmp_path / "bad.nii.gz")
    with pytest.raises(InputError, match=rf"bad\.nii\.gz.*{cause}"):
        read_scan([tmp_path / "bad.nii.gz"])


def test_a_large_scaled_file_reads_as_nibabel_reads_it_and_a_wrong_checksum_is_refused(tmp_path):
    file, voxels = tmp_path / "scan.nii.gz", np.random.default_rng(0).normal(0, 300, (130, 120, 90))
    nib.save(nib.Nifti1Image(voxels, np.eye(4), dtype=np.int16), file)
    assert np.array_equal(read_scan([file]).voxels[0].T, nib.load(file).get_fdata().astype(np.float32))

    content = bytearray(file.read_bytes())
    content[-6] ^= 1
    file.write_bytes(content)
    with pytest.raises(InputError, match=r"scan\.nii\.gz: cannot be read"):
        read_scan([file])
