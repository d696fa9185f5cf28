"""Reading and writing image files."""

import math
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import nibabel as nib
import numpy as np
from isal import igzip, igzip_threaded, isal_zlib

from nnseg_ext.data.files import staged, visible_entries
from nnseg_ext.data.formats.dicom_series import Series
from nnseg_ext.data.grid import LPS_TO_RAS, Box, Grid, bounding_box, check_shape, whole
from nnseg_ext.errors import InputError

NIFTI_ENDINGS = (".nii.gz", ".nii")
ENDINGS = (*NIFTI_ENDINGS, ".seg.nrrd", ".nrrd", ".mha")
# Air and fat, which even a clipped CT is full of. MRI and offset or rescaled CT have none, padding aside.
HOUNSFIELD_RANGE, HOUNSFIELD_SHARE = (-1100, -50), 0.01

READ_VOXELS = 2**20
COMPRESSING_THREADS = min(os.cpu_count() or 1, 4)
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
_READ_ERRORS: tuple[Any, ...] = (
    OSError,
    EOFError,
    ValueError,
    RuntimeError,
    zlib.error,
    isal_zlib.error,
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
        # Nearly every CT reaches all six faces, which takes no pass over its voxels to see.
        if all(self.voxels[(*[slice(None)] * axis, end)].any() for axis in (1, 2, 3) for end in (0, -1)):
            return whole(self.voxels.shape[1:])
        return bounding_box(np.logical_or.reduce(self.voxels != 0))


def ending(file: Path) -> str | None:
    return next((each for each in ENDINGS if file.name.lower().endswith(each)), None)


def stem(file: Path) -> str:
    known = ending(file) or (".dcm" if file.suffix.lower() == ".dcm" else "")
    return file.name[: len(file.name) - len(known)]


def image_files(source: Path) -> dict[str, Path]:
    """The image files of one folder, or one file, by name without ending."""
    found: dict[str, Path] = {}
    for file in visible_entries(source) if source.is_dir() else [source]:
        if ending(file) and not file.is_dir() and found.setdefault(stem(file), file) != file:
            raise InputError(f"{file} and {found[stem(file)].name} have the same name. Remove one.")
    return found


def read_scan(files: Sequence[Path]) -> Volume:
    """Read a scan from a file or DICOM folder per channel, or one file with channels on a fourth axis."""
    channels = [read_volume(file) for file in files]
    for file, channel in zip(files, channels, strict=True):
        if reason := channel.grid.mismatch(channels[0].grid):
            raise InputError(f"{file}: not on the grid of {files[0].name}: {reason}. Register them first.")
        if channel.voxels.dtype.kind == "f" and (bad := np.count_nonzero(~np.isfinite(channel.voxels))):
            raise InputError(f"{file}: {bad} voxels are NaN or infinite. Replace them with real values.")
    first, *others = channels
    return Volume(np.concatenate([channel.voxels for channel in channels]), first.grid) if others else first


def read_label_values(file: Path) -> Volume:
    """Read a label map with the values and number type that the file holds."""
    volume = read_volume(file)
    if len(volume.voxels) != 1:
        raise InputError(f"{file}: it holds {len(volume.voxels)} volumes. Save the labels as one 3D map.")
    return Volume(volume.voxels[0], volume.grid)


def in_hounsfield_units(scan: Volume) -> list[bool]:
    sample, (low, high) = np.ascontiguousarray(scan.voxels[:, ::3, ::5, ::5]), HOUNSFIELD_RANGE
    return [bool(np.mean((channel >= low) & (channel <= high)) >= HOUNSFIELD_SHARE) for channel in sample]


def write_volume(file: Path, voxels: np.ndarray, grid: Grid, fields: Mapping[str, str] | None = None) -> None:
    """Write (z, y, x) voxels in the order and with the geometry of the file that `grid` came from.

    `fields` go into an NRRD header.
    """
    stored = grid.to_stored(voxels)
    with staged(file) as draft:
        if ending(file) in NIFTI_ENDINGS:
            _write_nifti(draft, stored, grid)
        else:
            _write_itk(draft, stored, grid, fields or {})


def read_fields(file: Path) -> dict[str, str]:
    """The text fields of an NRRD header."""
    with _reading(file):
        reader = _itk_reader(file)
        return {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except _READ_ERRORS as error:
        cause = str(error).strip().splitlines()[-1]
        raise InputError(f"{file}: cannot be read ({cause}). Copy or export it again.") from error


def read_volume(file: Path) -> Volume:
    """(channel, z, y, x) from an image file or a folder with a DICOM series."""
    with _reading(file):
        if file.is_dir():
            series = Series.find(file)
            stored, grid = series.read(), series.grid
        else:
            stored, grid = _read_nifti(file) if ending(file) in NIFTI_ENDINGS else _read_itk(file)
    if stored.dtype.kind not in "iuf":
        raise InputError(f"{file}: its voxels are colours or complex numbers. Export plain intensities.")
    if not np.isfinite(grid.affine).all() or np.linalg.matrix_rank(grid.affine[:3, :3]) < 3:
        raise InputError(f"{file}: its header gives no usable spacing or orientation. Export it again.")
    native = stored.astype(stored.dtype.newbyteorder("="), copy=False)
    return Volume(grid.from_stored(native.reshape(*stored.shape[:3], -1, order="F")), grid)


def _read_nifti(file: Path) -> tuple[np.ndarray, Grid]:
    image = cast(nib.Nifti1Image, nib.load(file, mmap=False))
    check_shape(file, image.shape)
    # Only geometry is carried on: the free-text fields can hold a patient's name.
    header = nib.Nifti1Header()
    for name in _GEOMETRY_FIELDS:
        header[name] = image.header[name]
    shape = image.shape if math.prod(image.shape[3:]) == 1 else image.shape[:3]
    with igzip.open(file) if ending(file) == ".nii.gz" else file.open("rb") as stream:
        stored = image.from_file_map(image.make_file_map({"image": stream}), mmap=False).dataobj
        # In pieces, as reading all at once holds it twice. The last bytes hold the checksum.
        flat = cast(nib.arrayproxy.ArrayProxy, stored).reshape((-1,))
        voxels = np.empty(flat.shape, flat[:1].dtype)
        for start in range(0, len(voxels), READ_VOXELS):
            voxels[start : start + READ_VOXELS] = flat[start : start + READ_VOXELS]
        stream.read(1)
    return voxels.reshape(image.shape, order="F"), Grid(np.asarray(image.affine), shape, header)


def _write_nifti(file: Path, stored: np.ndarray, grid: Grid) -> None:
    affine = grid.affine if grid.header is None else None
    image = nib.Nifti1Image(stored.reshape(grid.stored_shape), affine, grid.header, dtype=stored.dtype)
    if grid.header is None:
        image.header.set_xyzt_units("mm")
    if ending(file) == ".nii":
        nib.save(image, file)
        return
    # nibabel's own writer needs a stream that can seek, and zlib takes several times as long as this one.
    image.update_header()
    image.header.set_slope_inter(1, 0)
    with igzip_threaded.open(file, "wb", 1, threads=COMPRESSING_THREADS) as compressed:
        image.header.write_to(compressed)
        for plane in stored.T:
            compressed.write(np.ascontiguousarray(plane).data)


def _itk_reader(file: Path) -> Any:
    import SimpleITK as sitk  # Slow to load, and NIfTI does not need it.

    reader = sitk.ImageFileReader()
    reader.SetFileName(str(file))
    reader.ReadImageInformation()
    return reader


def _read_itk(file: Path) -> tuple[np.ndarray, Grid]:
    import SimpleITK as sitk

    reader = _itk_reader(file)
    check_shape(file, (*reader.GetSize(), reader.GetNumberOfComponents()))
    if reader.GetDimension() != 3:
        raise InputError(f"{file}: it has {reader.GetDimension()} dimensions. Save each 3D volume by itself.")
    axes = np.reshape(reader.GetDirection(), (3, 3)) * reader.GetSpacing()
    affine = LPS_TO_RAS @ nib.affines.from_matvec(axes, reader.GetOrigin())
    return sitk.GetArrayFromImage(reader.Execute()).swapaxes(0, 2), Grid(affine, reader.GetSize())


def _write_itk(file: Path, stored: np.ndarray, grid: Grid, fields: Mapping[str, str]) -> None:
    import SimpleITK as sitk

    axes, origin = nib.affines.to_matvec(LPS_TO_RAS @ grid.affine)
    spacing = np.linalg.norm(axes, axis=0)
    image = sitk.GetImageFromArray(stored.T)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(origin.tolist())
    image.SetDirection((axes / spacing).ravel().tolist())
    for key, text in fields.items():
        image.SetMetaData(key, text)
    sitk.WriteImage(image, str(file), useCompression=True)
