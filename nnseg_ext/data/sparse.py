"""Labels drawn on some slices only."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
from scipy import ndimage

from nnseg_ext.data.gaps import find_gap, stops_abruptly
from nnseg_ext.data.labels import Labels, LabelSource
from nnseg_ext.data.names import Names
from nnseg_ext.data.slice_lists import Slice, SliceList, slice_mask, slices_by_class
from nnseg_ext.data.volumes import Volume
from nnseg_ext.errors import InputError
from nnseg_ext.geometry.components import class_boxes


class _GapError(InputError):
    """A structure is missing from slices that count as annotated."""


def drawn_slices(classes: np.ndarray, ignore: int) -> np.ndarray:
    """(z,) true where a slice shows any structure."""
    return ((classes > 0) & (classes != ignore)).any(axis=(1, 2))


def annotated_slices(classes: np.ndarray, ignore: int) -> np.ndarray:
    """(z,) true where a slice has any voxel that is not ignored."""
    return classes.min(axis=(1, 2)) < ignore


def keep_every_nth_slice(labels: Volume, every: int, ignore: int) -> None:
    """Hide the others. The first one kept is half a step in, counted as the file stores them."""
    kept = [labels.grid.slice_index(index) for index in range(every // 2, len(labels.voxels), every)]
    labels.voxels[~np.isin(np.arange(len(labels.voxels)), kept)] = ignore


def annotated_layers(
    labels: Labels, names: Names, source: LabelSource, sparse: bool | None, listed: SliceList | None = None
) -> list[Labels]:
    """As `mark_unannotated`, but structures may have slices of their own, and then a layer each."""
    classes = labels.volume.voxels
    if listed is not None:
        return _on_own_slices(labels, names, _checked_slices(labels, names, source, listed))
    marked = replace(labels, volume=Volume(classes.copy() if sparse else classes, labels.volume.grid))
    try:
        mark_unannotated(marked, names, source, sparse)
    except _GapError:
        if not sparse:
            raise
        notice = "each structure counts as annotated on the slices that it is drawn on, and on no others"
        noted = replace(labels, notices=[*labels.notices, notice])
        return _on_own_slices(noted, names, _drawn_slices_by_class(classes, names.ignore))
    return [marked]


def mark_unannotated(
    labels: Labels, names: Names, source: LabelSource, sparse: bool | None, listed: SliceList | None = None
) -> None:
    """Give the class `ignore` to the slices that were not annotated. `sparse` is None if nobody said.

    Zeros become background only where the user says so, or where the drawing gives no reason to doubt it.
    """
    classes, ignore = labels.volume.voxels, names.ignore
    if listed is not None:
        first, *others = _checked_slices(labels, names, source, listed).values()
        if any(other != first for other in others):
            raise InputError(f"{source}: a reference needs the same slices for all structures. List those.")
        classes[~slice_mask(first, classes.shape)] = ignore
        return
    if sparse is False or (names.scribbled and classes.max() == ignore):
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
        answers = (
            "List this case's annotated slices with --slices."
            if sparse
            else "If so, pass --dense. If not, pass --sparse, or list the annotated slices with --slices."
        )
        raise _GapError(
            f"{source}: {name} seems drawn on some {gap.plane} slices only. Is it really absent from the "
            f"others? {answers}"
        )


def _checked_slices(
    labels: Labels, names: Names, source: LabelSource, listed: SliceList
) -> dict[int, set[Slice]]:
    """By class. A drawing outside them shows that the list counts otherwise."""
    classes, grid = labels.volume.voxels, labels.volume.grid
    slices = slices_by_class(listed, names, grid, source)
    for own, group in _groups(slices).items():
        stray = np.isin(classes, group, kind="table") & ~slice_mask(own, classes.shape)
        if (unlisted := np.flatnonzero(stray.any(axis=(1, 2)))).size:
            stored = sorted(grid.slice_index(int(index)) for index in unlisted)
            name = list(names.structures)[classes[stray][0] - 1]
            which = f"some slices of {name}" if isinstance(listed, dict) else f"slices {stored}"
            raise InputError(f"{source}: {which} are drawn on but not listed. Slices count from 0.")
    return slices


def _groups(slices: dict[int, set[Slice]]) -> dict[frozenset[Slice], list[int]]:
    groups = defaultdict(list)
    for label, own in slices.items():
        groups[frozenset(own)].append(label)
    return groups


def _on_own_slices(labels: Labels, names: Names, slices: dict[int, set[Slice]]) -> list[Labels]:
    """A layer for each set of classes that share their slices. What is drawn counts wherever it is."""
    classes, layers = labels.volume.voxels, []
    for own, group in _groups(slices).items():
        drawn = np.isin(classes, group, kind="table")
        decided = drawn | (slice_mask(own, classes.shape) & (classes != names.ignore))
        others = [
            name
            for name, label in names.classes.items()
            if label not in group or name in labels.not_annotated or not (own or drawn.any())
        ]
        volume = Volume(np.where(decided, classes * drawn, np.uint8(names.ignore)), labels.volume.grid)
        layers.append(replace(labels, volume=volume, not_annotated=others))
    return layers


def _drawn_slices_by_class(classes: np.ndarray, ignore: int) -> dict[int, set[Slice]]:
    """The slices on which a structure is a sheet, and not the lines that other slices leave there."""
    boxes = {label: box for label, box in class_boxes(classes).items() if label != ignore}
    slices = {label: set[Slice]() for label in boxes}
    for label, box in boxes.items():
        for axis in range(3):
            mask = np.pad(np.moveaxis(classes[box] == label, axis, 0), [(1, 1), (0, 0), (0, 0)])
            sheets = ndimage.binary_opening(mask[1:-1] & ~mask[:-2] & ~mask[2:], np.ones((1, 2, 2)))
            most = 2 * sheets.sum(axis=(1, 2)) > mask[1:-1].sum(axis=(1, 2))
            slices[label] |= {(axis, box[axis].start + index) for index in np.flatnonzero(most).tolist()}
    axis, *other_axes = {axis for own in slices.values() for axis, _ in own} or [0]
    # With one plane in use, tips and neighbouring slices were drawn in it too.
    for label, box in boxes.items() if not other_axes else ():
        shown = np.moveaxis(classes[box] == label, axis, 0).any(axis=(1, 2))
        slices[label] |= {(axis, box[axis].start + index) for index in np.flatnonzero(shown).tolist()}
    return slices
