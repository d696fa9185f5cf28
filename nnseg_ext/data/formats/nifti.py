"""NIfTI files, as one file or as `.hdr` and `.img`, with the geometry that ITK and 3D Slicer give them."""

import io
import math
import os
from pathlib import Path
from typing import Any, BinaryIO

import nibabel as nib
import numpy as np
from isal import igzip, igzip_threaded

from nnseg_ext.geometry.grid import Grid, check_shape

ENDINGS = (".nii.gz", ".nii", ".hdr")
CHUNK_VOXELS = 2**20
COMPRESSING_THREADS = min(os.cpu_count() or 1, 4)
# ITK's bound for axes at right angles.
MAX_SKEW = 1e-4
# However coarse the stored steps are, a label further than this from a whole number is none.
MAX_LABEL_ROUNDING = 0.25

_SCANNER_COORDINATES = 1
_MM_BY_UNIT_CODE = {1: 1000.0, 3: 0.001}
_GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


def data_file(file: Path) -> Path:
    """The file that holds the voxels."""
    if file.suffix.lower() != ".hdr":
        return file
    beside = [file.with_suffix(ending) for ending in (".img", ".IMG", ".img.gz")]
    return next((each for each in beside if each.exists()), beside[0])


def read_grid(file: Path, orientation: str | None) -> Grid:
    return grid_of(_read_header(file), file, orientation)


def read(file: Path, orientation: str | None, labels: bool) -> tuple[np.ndarray, Grid]:
    """The voxels in their stored order, scaled. `labels` undoes the rounding that a slope brings."""
    header = _read_header(file)
    grid, shape = grid_of(header, file, orientation), header.get_data_shape()
    voxels = np.empty(math.prod(shape), header.get_data_dtype())
    with _open(data := data_file(file)) as stream:
        stream.seek(max(header.get_data_offset(), header.single_vox_offset if data == file else 0))
        # In pieces, as decompressing all at once holds it twice. The last bytes hold the checksum.
        for chunk in _chunks(voxels):
            if stream.readinto(chunk.view(np.uint8)) < chunk.nbytes:
                raise EOFError("it ends before its last voxel")
        stream.read(1)
    if not voxels.dtype.isnative:
        voxels = voxels.byteswap(inplace=True).view(voxels.dtype.newbyteorder())
    slope, intercept = header.get_slope_inter()
    if slope is not None and (slope, intercept) != (1, 0) and voxels.dtype.kind in "iuf":
        voxels = _scaled(voxels, slope, intercept, labels)
    return voxels.reshape(shape, order="F"), grid


def write(file: Path, stored: np.ndarray, grid: Grid) -> None:
    if grid.header is None:
        header = nib.Nifti1Header()
        header.set_sform(grid.affine, "aligned")
        header.set_qform(grid.affine, "unknown")
        header.set_xyzt_units("mm")
    else:
        header = grid.header.copy()
    spacing = header["pixdim"].copy()
    header.set_data_shape(grid.stored_shape)
    header["pixdim"] = spacing
    header.set_data_dtype(stored.dtype)
    header.set_slope_inter(1, 0)
    with (
        file.open("wb") as raw,
        _compressing(raw, stored.size) if file.suffix.lower() == ".gz" else raw as stream,
    ):
        header.write_to(stream)
        step = max(CHUNK_VOXELS // 4 // math.prod(stored.shape[:2]), 1)
        for start in range(0, stored.shape[2], step):
            stream.write(np.ascontiguousarray(stored.T[start : start + step]).data)


def without_conflict(grid: Grid) -> Grid:
    """The same grid, with its source's header only if a reader that trusts the sform agrees with it."""
    header = grid.header
    if header is not None and not (
        grid.oriented
        and min(header["pixdim"][1:4]) > 0
        and np.allclose(header.get_best_affine(), grid.affine, atol=1e-3)
    ):
        header = None
    return Grid(grid.affine, grid.stored_shape[:3], header)


def _open(file: Path) -> Any:
    return igzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb")


def _compressing(raw: BinaryIO, voxels: int) -> Any:
    """nibabel's own writer needs a stream that can seek, and zlib takes several times as long as these.

    Neither stores a name or a time, so equal voxels give equal bytes.
    """
    if voxels > CHUNK_VOXELS:
        return igzip_threaded.open(raw, "wb", 1, threads=COMPRESSING_THREADS)
    return igzip.IGzipFile("", "wb", 1, raw, mtime=0)


def _read_header(file: Path) -> nib.Nifti1Header:
    """As it is stored: nibabel's repairs would change what ITK makes of it."""
    with _open(file) as stream:
        start = stream.read(nib.Nifti2Header.sizeof_hdr)
    kind = nib.Nifti2Header if nib.Nifti2Header.may_contain_header(start) else nib.Nifti1Header
    if not nib.AnalyzeHeader.may_contain_header(start) and not kind.may_contain_header(start):
        raise ValueError("it has no NIfTI header")
    header = kind.from_fileobj(io.BytesIO(start[: kind.sizeof_hdr]), check=False)
    if not kind.may_contain_header(start):
        # Analyze keeps other things in these fields.
        header["qform_code"] = header["sform_code"] = header["xyzt_units"] = header["scl_inter"] = 0
    return header


def grid_of(stored: nib.Nifti1Header, file: object, orientation: str | None) -> Grid:
    shape = stored.get_data_shape()
    check_shape(file, shape)
    shape = shape if math.prod(shape[3:]) == 1 else shape[:3]
    # Only geometry is carried on: the free-text fields can hold a patient's name.
    header = nib.Nifti1Header()
    for name in _GEOMETRY_FIELDS:
        header[name] = stored[name]
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
    millimetres = _MM_BY_UNIT_CODE.get(int(header["xyzt_units"]) % 8, 1.0)
    spacing = np.where(header["pixdim"][1:4] == 0, 1, header["pixdim"][1:4]).astype(float)
    if header["qform_code"] <= 0 and header["sform_code"] <= 0:
        return Grid.stated(file, orientation, np.abs(spacing) * millimetres, shape, header)
    with np.errstate(invalid="ignore"):
        return Grid(np.diag([millimetres] * 3 + [1]) @ _affine(header, spacing), shape, header)


def _affine(header: nib.Nifti1Header, spacing: np.ndarray) -> np.ndarray:
    """ITK's choice: the spacing is always `pixdim`, and the sform must be the scanner's or stand alone.

    Only a gantry tilt departs from it. ITK cannot hold one, and would refuse or straighten the file.
    """
    sform, qform = header.get_sform(), None
    if header["qform_code"] > 0:
        unscaled = header.copy()
        unscaled["pixdim"][1:4] = 1
        qform = unscaled.get_qform()
    if header["sform_code"] > 0:
        lengths = np.linalg.norm(sform[:3, :3], axis=0)
        directions = sform[:3, :3] / lengths
        if np.abs(directions @ directions.T - np.eye(3)).max() <= MAX_SKEW:
            if qform is None or header["sform_code"] == _SCANNER_COORDINATES:
                return nib.affines.from_matvec(directions * spacing, sform[:3, 3])
        elif qform is None or (
            abs(directions[:, 0] @ directions[:, 1]) <= MAX_SKEW
            and np.allclose([*lengths[:2], *sform[:3, 3]], [*spacing[:2], *qform[:3, 3]], atol=1e-3)
        ):
            return sform
    assert qform is not None
    return qform @ np.diag([*spacing, 1])


def _chunks(values: np.ndarray) -> list[np.ndarray]:
    return [values[start : start + CHUNK_VOXELS] for start in range(0, len(values), CHUNK_VOXELS)]


def _scaled(stored: np.ndarray, slope: float, intercept: float, labels: bool) -> np.ndarray:
    """In the narrowest type that holds the result, and in place where that is as wide as the stored one."""
    counted = stored.dtype.kind != "f"
    kind: Any = np.float32
    if counted and slope.is_integer() and intercept.is_integer():
        ends = [int(end) * slope + intercept for end in (stored.min(), stored.max())]
        fitting = (
            each
            for each in (stored.dtype, np.int16, np.uint16, np.int32)
            if np.iinfo(each).min <= min(ends) and max(ends) <= np.iinfo(each).max
        )
        kind = next(fitting, kind)
    result = stored.view(kind) if np.dtype(kind).itemsize == stored.itemsize else np.empty(stored.shape, kind)
    # A writer that fits labels to the type's range moves each by up to half a stored step.
    rounding = min(abs(slope) * 0.501, MAX_LABEL_ROUNDING) if labels and counted else 0
    for source, target in zip(_chunks(stored), _chunks(result), strict=True):
        values = source * np.float64(slope) + intercept
        if rounding:
            nearest = np.rint(values)
            np.copyto(values, nearest, where=np.abs(values - nearest) <= rounding)
        target[:] = values
    return result
