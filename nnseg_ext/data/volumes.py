"""Reading and writing image files."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import isal_zlib

from nnseg_ext.data.files import staged, visible_entries
from nnseg_ext.data.formats import itk_files, nifti
from nnseg_ext.data.formats.dicom_series import Series
from nnseg_ext.errors import InputError, unreadable
from nnseg_ext.geometry.grid import Box, Grid, bounding_box, whole

ENDINGS = (*nifti.ENDINGS, *itk_files.ENDINGS)
# Air and fat, which even a clipped CT is full of. MRI and offset or rescaled CT have none, padding aside.
HOUNSFIELD_RANGE, HOUNSFIELD_SHARE = (-1100, -50), 0.01

_READ_ERRORS: tuple[Any, ...] = (
    *(OSError, EOFError, ValueError, KeyError, RuntimeError, zlib.error, isal_zlib.error),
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


def image_files(folder: Path) -> dict[str, Path]:
    """By name without ending."""
    return {stem(file): file for file in visible_entries(folder) if ending(file) and not file.is_dir()}


def is_dicom(source: Path) -> bool:
    """For what was found as a scan or as a file of labels: all that is no image file is DICOM."""
    return source.is_dir() or ending(source) is None


def data_file(file: Path) -> Path:
    """The file that holds an image file's voxels, which for `.hdr`, `.mhd` and `.nhdr` is another."""
    with _reading(file):
        return (nifti if ending(file) in nifti.ENDINGS else itk_files).data_file(file)


def files_of(sources: Iterable[Path]) -> list[Path]:
    """Every file that is read for these scans or labels."""
    files = [file for source in sources for file in visible_entries(source) or [source] if file.is_file()]
    return [each for file in files for each in dict.fromkeys([file, data_file(file)]) if each.is_file()]


def read_scan(files: Sequence[Path], orientation: str | None = None) -> Volume:
    """Read a scan from a file or DICOM folder per channel, or one file with channels on a fourth axis."""
    return joined_channels([read_volume(file, orientation) for file in files], files)


def joined_channels(channels: Sequence[Volume], files: Sequence[object]) -> Volume:
    for file, channel in zip(files, channels, strict=True):
        if reason := channel.grid.mismatch(channels[0].grid):
            raise InputError(f"{file}: not on the grid of {files[0]}: {reason}. Register them first.")
        if channel.voxels.dtype.kind == "f" and (bad := np.count_nonzero(~np.isfinite(channel.voxels))):
            raise InputError(f"{file}: {bad} voxels are NaN or infinite. Replace them with real values.")
    first, *others = channels
    return Volume(np.concatenate([channel.voxels for channel in channels]), first.grid) if others else first


def read_label_values(file: Path, orientation: str | None = None) -> Volume:
    """Read a label map with the values that the file holds."""
    volume = read_volume(file, orientation, labels=True)
    if len(volume.voxels) != 1:
        raise InputError(f"{file}: it holds {len(volume.voxels)} volumes. Save the labels as one 3D map.")
    return Volume(volume.voxels[0], volume.grid)


def laid_on(labels: Volume, scan: Grid) -> Volume:
    """Labels on the grid that `Grid.laid_on` gives them."""
    grid = labels.grid.laid_on(scan)
    return (
        labels
        if grid is labels.grid
        else Volume(grid.from_stored(labels.grid.to_stored(labels.voxels)), grid)
    )


def in_hounsfield_units(scan: Volume) -> list[bool]:
    sample, (low, high) = np.ascontiguousarray(scan.voxels[:, ::3, ::5, ::5]), HOUNSFIELD_RANGE
    return [bool(np.mean((channel >= low) & (channel <= high)) >= HOUNSFIELD_SHARE) for channel in sample]


def write_volume(file: Path, voxels: np.ndarray, grid: Grid, fields: Mapping[str, str] | None = None) -> None:
    """Write (z, y, x) voxels in the order and with the geometry of the file that `grid` came from.

    An NRRD file takes `fields` into its header, and layers on a first axis.
    """
    stored = grid.to_stored(voxels)
    with staged(file) as draft:
        if ending(file) in nifti.ENDINGS:
            nifti.write(draft, stored, grid)
        else:
            itk_files.write(draft, stored, grid, fields or {})


def read_fields(file: Path) -> dict[str, str]:
    """The text fields of an NRRD header."""
    with _reading(file):
        return itk_files.read_fields(file)


def read_grid(source: Path, orientation: str | None = None) -> Grid:
    """As `read_volume` gives it, from the header alone."""
    with _reading(source):
        if is_dicom(source):
            return Series.find(source).grid
        return _usable(
            (nifti if ending(source) in nifti.ENDINGS else itk_files).read_grid(source, orientation), source
        )


def read_volume(source: Path, orientation: str | None = None, labels: bool = False) -> Volume:
    """(channel, z, y, x) from an image file or a DICOM series.

    `orientation`, such as `LPS`, serves a file that gives none. Without it such a file is refused.
    """
    with _reading(source):
        if is_dicom(source):
            series = Series.find(source)
            stored, grid = series.read(), series.grid
        elif not (data := data_file(source)).is_file():
            raise InputError(f"{source}: its voxels should be in {data}, which is missing. Copy that too.")
        elif ending(source) in nifti.ENDINGS:
            stored, grid = nifti.read(source, orientation, labels)
        else:
            stored, grid = itk_files.read(source, orientation)
    return as_volume(stored, grid, source)


def as_volume(stored: np.ndarray, grid: Grid, source: object) -> Volume:
    """From (i, j, k[, channel]) voxels."""
    if stored.dtype.kind not in "iuf":
        raise InputError(f"{source}: its voxels are colours or complex numbers. Export plain intensities.")
    return Volume(_usable(grid, source).from_stored(stored.reshape(*stored.shape[:3], -1, order="F")), grid)


def _usable(grid: Grid, source: object) -> Grid:
    if not np.isfinite(grid.affine).all() or np.linalg.matrix_rank(grid.affine[:3, :3]) < 3:
        raise InputError(f"{source}: its header gives no usable spacing or orientation. Export it again.")
    return grid


def _reading(file: Path) -> AbstractContextManager[None]:
    return unreadable(file, _READ_ERRORS, "cannot be read", "Copy or export it again.")
