"""Labels drawn on some axial slices only."""

import re
from pathlib import Path
from typing import Literal

import numpy as np

from nnseg_ext.data.files import read_json
from nnseg_ext.data.gaps import find_gap, stops_abruptly
from nnseg_ext.data.labels import Labels, LabelSource
from nnseg_ext.data.names import Names
from nnseg_ext.data.spelling import typed
from nnseg_ext.data.volumes import Volume
from nnseg_ext.errors import InputError

SliceList = list[int] | Literal["all"]


def read_slice_lists(file: Path) -> dict[str, SliceList]:
    content = read_json(file)
    if not isinstance(content, dict):
        raise InputError(f'{file}: expected slices by case, such as {{"case1": [10, 30], "case2": "all"}}.')
    lists: dict[str, SliceList] = {}
    for case, given in content.items():
        texts = [typed(str(each)).lower() for each in (given if isinstance(given, list) else [given])]
        if typed(case) in lists:
            raise InputError(f"{file}: '{typed(case)}' is given twice.")
        if texts == ["all"]:
            lists[typed(case)] = "all"
        elif odd := [text for text in texts if not re.fullmatch(r"-?\d+(\.0+)?", text)]:
            raise InputError(
                f'{file}: {case} has the slice {odd[0]!r}. Give a list of whole numbers, or "all".'
            )
        else:
            lists[typed(case)] = [int(float(text)) for text in texts]
    return lists


def drawn_slices(classes: np.ndarray, ignore: int) -> np.ndarray:
    """(z,) true where a slice shows any structure."""
    return ((classes > 0) & (classes != ignore)).any(axis=(1, 2))


def annotated_slices(classes: np.ndarray, ignore: int) -> np.ndarray:
    """(z,) true where a slice has any voxel that is not ignored."""
    return classes.min(axis=(1, 2)) < ignore


def listed_slices(labels: Volume, listed: SliceList, ignore: int, file: LabelSource) -> np.ndarray:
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


def mark_unannotated(
    labels: Labels, names: Names, source: LabelSource, sparse: bool | None, listed: SliceList | None = None
) -> None:
    """Give the class `ignore` to the slices that were not annotated. `sparse` is None if nobody said.

    Zeros become background only where the user says so, or where the drawing gives no reason to doubt it.
    """
    classes, ignore = labels.volume.voxels, names.ignore
    if listed is not None:
        classes[~listed_slices(labels.volume, listed, ignore, source)] = ignore
        return
    if sparse is False:
        return
    if sparse:
        classes[~drawn_slices(classes, ignore)] = ignore
    elif classes.max() != ignore and stops_abruptly(labels):
        drawn = drawn_slices(classes, ignore)
        raise InputError(
            f"{source}: {drawn.sum()} of {len(drawn)} axial slices are drawn on, and the drawing stops "
            "abruptly. Were the empty slices annotated? If not, pass --sparse; if so, pass --dense."
        )
    if gap := find_gap(labels, ignore):
        name = list(names.structures)[gap.label - 1]
        answer = "list this case's annotated slices with --slices" if sparse else "pass --dense"
        raise InputError(
            f"{source}: {name} seems drawn on some {gap.plane} slices only. Is it really absent from the "
            f"others? If so, {answer}. If not, --sparse cannot say that, as it takes whole axial slices: "
            "give the undrawn "
            "voxels the names file's `ignore` value, or list the structure as not_annotated in --cases."
        )
