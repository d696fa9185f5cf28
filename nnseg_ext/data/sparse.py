"""Labels drawn on some axial slices only."""

from pathlib import Path
from typing import Literal

import numpy as np

from nnseg_ext.data.files import read_json
from nnseg_ext.data.volumes import Volume
from nnseg_ext.errors import InputError

SliceList = list[int] | Literal["all"]


def read_slice_lists(file: Path) -> dict[str, SliceList]:
    content = read_json(file)
    if not isinstance(content, dict) or not all(
        slices == "all" or (isinstance(slices, list) and all(type(index) is int for index in slices))
        for slices in content.values()
    ):
        raise InputError(f'{file}: expected slices by case, such as {{"case1": [10, 30], "case2": "all"}}.')
    return content


def drawn_slices(classes: np.ndarray, ignore: int) -> np.ndarray:
    """(z,) true where a slice shows any structure."""
    return ((classes > 0) & (classes != ignore)).any(axis=(1, 2))


def annotated_slices(classes: np.ndarray, ignore: int) -> np.ndarray:
    """(z,) true where a slice has any voxel that is not ignored."""
    return classes.min(axis=(1, 2)) < ignore


def listed_slices(labels: Volume, listed: SliceList, ignore: int, file: Path) -> np.ndarray:
    """(z,) true on the slices that the user lists, by their index in the label map, or else in the scan."""
    depth = labels.grid.shape[0]
    if listed == "all":
        return np.ones(depth, bool)
    if outside := [index for index in listed if not 0 <= index < depth]:
        raise InputError(f"{file}: slices {outside} are listed, but its axial slices are 0 to {depth - 1}.")
    chosen = np.zeros(depth, bool)
    chosen[[labels.grid.slice_index(index) for index in listed]] = True
    if (unlisted := np.flatnonzero(drawn_slices(labels.voxels, ignore) & ~chosen)).size:
        stored = sorted(labels.grid.slice_index(int(index)) for index in unlisted)
        raise InputError(f"{file}: slices {stored} are drawn on but not listed. Slices count from 0.")
    return chosen


def keep_every_nth_slice(labels: Volume, every: int, ignore: int) -> None:
    """Hide the others. The first one kept is half a step in, counted as the file stores them."""
    kept = [labels.grid.slice_index(index) for index in range(every // 2, len(labels.voxels), every)]
    labels.voxels[~np.isin(np.arange(len(labels.voxels)), kept)] = ignore


def looks_sparse(labels: Volume, ignore: int) -> bool:
    """Whether the drawing stops in a way that anatomy does not: at full width, or after single slices."""
    if labels.voxels.max() == ignore:
        return False
    thickness, *in_plane = labels.grid.spacing
    areas = np.array([np.count_nonzero(plane) for plane in labels.voxels]) * np.prod(in_plane)
    edges = np.flatnonzero(np.diff(areas > 0, prepend=False, append=False))
    runs = list(map(slice, edges[::2], edges[1::2]))
    ends = [run.start for run in runs if run.start > 0] + [
        run.stop - 1 for run in runs if run.stop < len(areas)
    ]
    abrupt = any(areas[end] >= 0.6 * areas.max() and np.sqrt(areas[end]) > 4 * thickness for end in ends)
    lone = sum(run.stop - run.start == 1 for run in runs)
    return abrupt or lone >= max(3, len(runs) / 2)


def mark_unannotated(
    labels: Volume, ignore: int, file: Path, sparse: bool | None, listed: SliceList | None = None
) -> None:
    """Give the class `ignore` to the slices that were not annotated. `sparse` is None if nobody said."""
    if listed is not None:
        labels.voxels[~listed_slices(labels, listed, ignore, file)] = ignore
    elif sparse:
        labels.voxels[~drawn_slices(labels.voxels, ignore)] = ignore
    elif sparse is None and looks_sparse(labels, ignore):
        drawn = drawn_slices(labels.voxels, ignore)
        raise InputError(
            f"{file}: {drawn.sum()} of {len(drawn)} axial slices are drawn on, and the drawing stops "
            "abruptly. Were the empty slices annotated? If not, pass --sparse; if so, pass --dense."
        )
