"""Reading and writing image files."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import nibabel as nib
import numpy as np

from nnseg_ext.data.files import staged
from nnseg_ext.data.grid import Box, Grid, bounding_box
from nnseg_ext.errors import InputError

NIFTI_ENDINGS = (".nii.gz", ".nii")
ENDINGS = (*NIFTI_ENDINGS, ".nrrd", ".mha")
MAX_VOXELS = 2_000_000_000
# Fat lies near -100 HU, so even a clipped CT reaches below this. MRI and rescaled CT do not.
HOUNSFIELD_FLOOR = -50

_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_GEOMETRY_FIELDS = (
    "pixdim",
    "xyzt_units",
    "qform_code",
    "sform_code",
    "srow_x",
    "srow_y",
    "srow_z",
    "quatern_b",
    "quatern_c",
    "quatern_d",
    "qoffset_x",
    "qoffset_y",
    "qoffset_z",
)
_READ_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    RuntimeError,
    zlib.error,
    nib.filebasedimages.ImageFileError,
    nib.spatialimages.HeaderDataError,
)


@dataclass(frozen=True, eq=False)
class Volume:
    voxels: np.ndarray
    """(channel, z, y, x) for a scan; (z, y, x) for a label map."""
    grid: Grid

    def nonzero_box(self) -> Box | None:
        """What nnU-Net crops a scan to."""
        return bounding_box(np.logical_or.reduce(self.voxels != 0))


def read_scan(files: Sequence[Path]) -> Volume:
    """Read a scan from one file per channel, or from one file with channels on its fourth axis."""
    channels = [_read(file) for file in files]
    for file, channel in zip(files, channels, strict=True):
        if reason := channel.grid.mismatch(channels[0].grid):
            raise InputError(f"{file}: not on the grid of {files[0].name}: {reason}. Register them first.")
        if channel.voxels.dtype.kind == "f" and (bad := np.count_nonzero(~np.isfinite(channel.voxels))):
            raise InputError(f"{file}: {bad} voxels are NaN or infinite. Replace them with real values.")
    return Volume(np.concatenate([channel.voxels for channel in channels]), channels[0].grid)


def read_label_values(file: Path) -> Volume:
    """Read a label map with the values and number type that the file holds."""
    volume = _read(file)
    if len(volume.voxels) != 1:
        raise InputError(f"{file}: it holds {len(volume.voxels)} volumes. Save the labels as one 3D map.")
    return Volume(volume.voxels[0], volume.grid)


def in_hounsfield_units(scan: Volume) -> list[bool]:
    return [bool(channel.min() <= HOUNSFIELD_FLOOR) for channel in scan.voxels]


def write_volume(file: Path, voxels: np.ndarray, grid: Grid) -> None:
    """Write (z, y, x) voxels in the order and with the geometry of the file that `grid` came from."""
    stored = grid.to_stored(voxels)
    with staged(file) as draft:
        if _is_nifti(file):
            affine = grid.affine if grid.header is None else None
            image = nib.Nifti1Image(
                stored.reshape(grid.stored_shape), affine, grid.header, dtype=stored.dtype
            )
            nib.save(image, draft)
        else:
            _write_itk(draft, stored, grid)


def _is_nifti(file: Path) -> bool:
    return file.name.lower().endswith(NIFTI_ENDINGS)


def _read(file: Path) -> Volume:
    try:
        stored, grid = _read_nifti(file) if _is_nifti(file) else _read_itk(file)
    except _READ_ERRORS as error:
        cause = str(error).strip().splitlines()[-1]
        raise InputError(f"{file}: cannot be read ({cause}). Copy or export it again.") from error
    if stored.dtype.kind not in "iuf":
        raise InputError(f"{file}: its voxels are colours or complex numbers. Export plain intensities.")
    if not np.isfinite(grid.affine).all() or np.linalg.matrix_rank(grid.affine[:3, :3]) < 3:
        raise InputError(f"{file}: its header gives no usable spacing or orientation. Export it again.")
    native = stored.astype(stored.dtype.newbyteorder("="), copy=False)
    return Volume(grid.from_stored(native.reshape(*stored.shape[:3], -1, order="F")), grid)


def _check_shape(file: Path, shape: tuple[int, ...]) -> None:
    if len(shape) < 3 or min(shape) < 1:
        raise InputError(f"{file}: its shape is {shape}, and a 3D volume is needed.")
    if math.prod(shape) > MAX_VOXELS:
        raise InputError(f"{file}: its shape {shape} is past the limit of {MAX_VOXELS:,} voxels. Crop it.")


def _read_nifti(file: Path) -> tuple[np.ndarray, Grid]:
    image = cast(nib.Nifti1Image, nib.load(file, mmap=False))
    _check_shape(file, image.shape)
    # Only geometry is carried on: the free-text fields can hold a patient's name.
    header = nib.Nifti1Header()
    for name in _GEOMETRY_FIELDS:
        header[name] = image.header[name]
    shape = image.shape if math.prod(image.shape[3:]) == 1 else image.shape[:3]
    return np.asanyarray(image.dataobj), Grid(np.asarray(image.affine), shape, header)


def _read_itk(file: Path) -> tuple[np.ndarray, Grid]:
    import SimpleITK as sitk  # Slow to load, and NIfTI does not need it.

    reader = sitk.ImageFileReader()
    reader.SetFileName(str(file))
    reader.ReadImageInformation()
    _check_shape(file, reader.GetSize())
    if reader.GetDimension() != 3 or reader.GetNumberOfComponents() != 1:
        raise InputError(f"{file}: it holds several volumes. Save one file for each.")
    axes = np.reshape(reader.GetDirection(), (3, 3)) * reader.GetSpacing()
    affine = _LPS_TO_RAS @ nib.affines.from_matvec(axes, reader.GetOrigin())
    return sitk.GetArrayFromImage(reader.Execute()).T, Grid(affine, reader.GetSize())


def _write_itk(file: Path, stored: np.ndarray, grid: Grid) -> None:
    import SimpleITK as sitk

    axes, origin = nib.affines.to_matvec(_LPS_TO_RAS @ grid.affine)
    spacing = np.linalg.norm(axes, axis=0)
    image = sitk.GetImageFromArray(stored.T)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(origin.tolist())
    image.SetDirection((axes / spacing).ravel().tolist())
    sitk.WriteImage(image, str(file), useCompression=True)
