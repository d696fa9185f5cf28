"""NRRD and MetaImage files, through ITK. It is slow to load, so only the functions that need it do."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from nnseg_ext.errors import DiskFullError, InputError
from nnseg_ext.geometry.grid import LPS_TO_RAS, Grid, check_shape

ENDINGS = (".seg.nrrd", ".nrrd", ".nhdr", ".mha", ".mhd")
HEADER_BYTES = 2**16

_DATA_FILE = re.compile(rb"^(?:ElementDataFile\s*=|data ?file:)\s*(.+?)\s*$", re.MULTILINE)
_ORIENTATION = re.compile(rb"^(?:(?:TransformMatrix|Orientation|Rotation)\s*=|space:)", re.MULTILINE)


def data_file(file: Path) -> Path:
    """The file that holds the voxels."""
    named = _DATA_FILE.search(_start(file)) if file.suffix.lower() in (".mhd", ".nhdr") else None
    return file.parent / named[1].decode(errors="replace") if named and named[1] != b"LOCAL" else file


def read_fields(file: Path) -> dict[str, str]:
    """The text fields of an NRRD header."""
    reader = _reader(file)
    return {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}


def read_grid(file: Path, orientation: str | None) -> Grid:
    return _grid(file, _reader(file), orientation)


def read(file: Path, orientation: str | None) -> tuple[np.ndarray, Grid]:
    """The voxels in their stored order."""
    import SimpleITK as sitk

    reader = _reader(file)
    grid = _grid(file, reader, orientation)
    return sitk.GetArrayFromImage(reader.Execute()).swapaxes(0, 2), grid


def write(file: Path, stored: np.ndarray, grid: Grid, fields: Mapping[str, str]) -> None:
    """A fourth axis of `stored` holds layers."""
    import SimpleITK as sitk

    axes, origin = nib.affines.to_matvec(LPS_TO_RAS @ grid.affine)
    spacing = np.linalg.norm(axes, axis=0)
    image = sitk.GetImageFromArray(stored.swapaxes(0, 2), isVector=stored.ndim > 3)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(origin.tolist())
    image.SetDirection((axes / spacing).ravel().tolist())
    for key, text in fields.items():
        image.SetMetaData(key, text)
    try:
        sitk.WriteImage(image, str(file), useCompression=True, compressionLevel=1)
        del image
        # ITK says nothing when the disk fills up, but it cannot read a file that was cut off.
        sitk.ReadImage(str(file))
    except RuntimeError as error:
        raise DiskFullError(f"{file}: it could not be written whole.") from error


def _start(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(HEADER_BYTES)


def _reader(file: Path) -> Any:
    import SimpleITK as sitk

    reader = sitk.ImageFileReader()
    reader.SetImageIO("NrrdImageIO" if file.suffix.lower() in (".nrrd", ".nhdr") else "MetaImageIO")
    reader.SetFileName(str(file))
    reader.ReadImageInformation()
    return reader


def grid_of(image: Any, subject: object) -> Grid:
    """Of an ITK image, or of a reader that has read a header."""
    check_shape(subject, image.GetSize())
    if image.GetDimension() != 3:
        raise InputError(
            f"{subject}: it has {image.GetDimension()} dimensions. Save each 3D volume by itself."
        )
    axes = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    return Grid(LPS_TO_RAS @ nib.affines.from_matvec(axes, image.GetOrigin()), image.GetSize())


def _grid(file: Path, reader: Any, orientation: str | None) -> Grid:
    check_shape(file, (*reader.GetSize(), reader.GetNumberOfComponents()))
    grid = grid_of(reader, file)
    if _ORIENTATION.search(_start(file)):
        return grid
    return Grid.stated(file, orientation, np.array(reader.GetSpacing()), reader.GetSize())
