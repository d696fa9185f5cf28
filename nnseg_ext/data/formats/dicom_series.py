"""The one scan in a folder of DICOM files, or in a multi-frame file."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import pydicom

from nnseg_ext.data.formats import dicom
from nnseg_ext.data.formats.dicom_survey import SAME_PLACE_MM, SeriesLayout, Slice, survey
from nnseg_ext.errors import InputError
from nnseg_ext.geometry.grid import Grid, check_shape

# How far a slice may lie from its place in an even stack, as a share of the slice distance.
MAX_UNEVENNESS = 0.2
# A distance that holds for fewer gaps in a row is no part of the protocol: slices are missing.
MIN_EQUAL_GAPS = 3


@dataclass(frozen=True, eq=False)
class Series:
    source: Path
    slices: list[Slice]
    """In the order of the grid's third stored axis."""
    grid: Grid

    @classmethod
    def find(cls, source: Path) -> "Series":
        stack = _only_stack(source)
        layout = stack[0].layout
        with dicom.parsing(stack[0].file):
            normal = np.cross(*np.reshape(layout.orientation, (2, 3)))
            check_shape(source, (*layout.size, len(stack)))
            slices = _without_copies(source, stack, normal)
            positions = np.array([each.position for each in slices])
            step = (positions[-1] - positions[0]) / (len(slices) - 1)
            affine = dicom.plane_affine(layout.orientation, layout.spacing, positions[0], step)
        uneven = _uneven_positions(source, positions, normal, step)
        return cls(source, slices, Grid(affine, (*layout.size, len(slices)), slice_positions=uneven))

    def read(self) -> np.ndarray:
        """(column, row, slice), rescaled. It stays in 16 bits unless a slice needs more."""
        voxels, decode = np.empty(self.grid.stored_shape[::-1], np.int16), _decoder(self.slices)
        for index, each in enumerate(self.slices):
            plane = decode(each)
            if voxels.dtype == np.int16 and not _fits_int16(plane):
                voxels = voxels.astype(np.float32)
            voxels[index] = plane
        return voxels.T


def series_layout(source: Path) -> SeriesLayout | None:
    """Whose scan it is, and which. None unless there is just one: reading it will say what is wrong."""
    stacks = survey(source).stacks
    return stacks[0][0].layout if len(stacks) == 1 else None


def _only_stack(source: Path) -> list[Slice]:
    found = survey(source)
    if found.damage:
        raise InputError(found.damage[0])
    if len(found.stacks) > 1:
        listed = "; ".join(
            f"{stack[0].layout.title} with {len(stack)} slices"
            for stack in sorted(found.stacks, key=lambda stack: stack[0].layout.title)
        )
        raise InputError(
            f"{source}: it holds {len(found.stacks)} series: {listed}. Put each in a folder of its own."
        )
    if not found.stacks:
        raise InputError(f"{source}: found no CT, MR or PET series of two slices or more.")
    return found.stacks[0]


def _without_copies(source: Path, stack: list[Slice], normal: np.ndarray) -> list[Slice]:
    """In the order of their heights. A slice that was exported twice is one slice."""
    heights = np.array([each.position for each in stack]) @ normal
    order, decode = np.argsort(heights, kind="stable"), _decoder(stack)
    slices = [stack[order[0]]]
    for below, index in pairwise(order):
        if heights[index] - heights[below] >= SAME_PLACE_MM:
            slices.append(stack[index])
        elif not np.array_equal(decode(slices[-1]), decode(stack[index])):
            raise InputError(
                f"{source}: two different slices lie at {heights[index]:.1f} mm. Export one phase only."
            )
    return slices


def _uneven_positions(
    source: Path, positions: np.ndarray, normal: np.ndarray, step: np.ndarray
) -> np.ndarray | None:
    """None for an even stack. Otherwise each slice's position, counted in steps from the first."""
    heights = positions @ normal
    gaps = np.diff(heights)
    usual, counted = np.percentile(gaps, 50, method="lower"), (heights - heights[0]) / (step @ normal)

    def lie_at(places: np.ndarray) -> bool:
        off = np.linalg.norm(positions - positions[0] - places[:, None] * step, axis=1)
        return bool(off.max() <= MAX_UNEVENNESS * usual)

    if lie_at(np.arange(len(positions))) and np.abs(gaps - usual).max() <= MAX_UNEVENNESS * usual:
        return None
    if (odd := _odd_gap(gaps)) is not None:
        around = gaps[max(odd - MIN_EQUAL_GAPS, 0) : odd + MIN_EQUAL_GAPS + 1].min()
        raise InputError(
            f"{source}: its slices are {around:g} mm apart, but {gaps[odd]:g} mm between {heights[odd]:.1f} "
            f"and {heights[odd + 1]:.1f} mm. Slices are missing or unevenly placed: export the series again."
        )
    if not lie_at(counted):
        raise InputError(f"{source}: its slices are shifted sideways against one another. Export it again.")
    return counted


def _odd_gap(gaps: np.ndarray) -> int | None:
    """The widest gap that is neither in a run of equal ones nor the step from one such run to the next."""
    changes = np.abs(np.diff(gaps)) > MAX_UNEVENNESS * np.minimum(gaps[1:], gaps[:-1])
    runs, odd = np.split(np.arange(len(gaps)), np.flatnonzero(changes) + 1), []
    for number, run in enumerate(runs):
        beside = [runs[other] for other in (number - 1, number + 1) if 0 <= other < len(runs)]
        joins = len(run) == 1 and len(beside) == 2 and gaps[run[0]] < max(gaps[other[0]] for other in beside)
        if len(run) < MIN_EQUAL_GAPS and not joins:
            odd += run.tolist()
    return max(odd, key=gaps.__getitem__, default=None)


def _decoder(slices: list[Slice]) -> Callable[[Slice], np.ndarray]:
    """From a slice to its rescaled (row, column) pixels."""

    @lru_cache(maxsize=1)
    def decompressed(file: Path) -> np.ndarray:
        # It brings every codec, and rescales by itself, but is slower on plain files.
        import SimpleITK as sitk

        if len({(each.layout.slope, each.layout.intercept) for each in slices if each.file == file}) > 1:
            raise InputError(
                f"{file}: its compressed frames are rescaled differently. Export it uncompressed."
            )
        return sitk.GetArrayFromImage(sitk.ReadImage(str(file), imageIO="GDCMImageIO"))

    def decode(each: Slice) -> np.ndarray:
        with dicom.parsing(each.file):
            if each.layout.syntax.is_compressed or each.layout.syntax.is_deflated:
                return decompressed(each.file)[each.frame or 0]
            return _read_plain(each)

    return decode


def _read_plain(each: Slice) -> np.ndarray:
    layout = each.layout
    length = layout.size[0] * layout.size[1] * layout.pixel_options["bits_allocated"] // 8
    with each.file.open("rb") as stream:
        stream.seek(each.pixel_offset + length * (each.frame or 0))
        stored, _ = pydicom.pixels.get_decoder(layout.syntax).as_array(
            stream.read(length), **layout.pixel_options
        )
    if layout.slope == 1 and layout.intercept.is_integer():
        shift = int(layout.intercept)
        # Sums that fit into 16 bits come out right even where their terms wrap around.
        narrow = _fits_int16(np.array([int(stored.min()) + shift, int(stored.max()) + shift, shift]))
        return np.add(stored, shift, dtype=np.int16 if narrow else np.int64, casting="unsafe")
    return stored * layout.slope + layout.intercept


def _fits_int16(plane: np.ndarray) -> bool:
    if plane.dtype == np.int16:
        return True
    return plane.dtype.kind in "iu" and plane.min() >= -(2**15) and plane.max() < 2**15
