"""A simulated annotator, who knows the true labels. For the demo and for benchmarks."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage

from nnseg_ext.data.files import visible_entries
from nnseg_ext.data.formats import slicer
from nnseg_ext.data.legend import NAMES
from nnseg_ext.data.names import Names
from nnseg_ext.data.rounds import CHECKED, COLUMNS, TASKS, Round
from nnseg_ext.data.tables import read_table, write_table
from nnseg_ext.data.volumes import Volume, image_files
from nnseg_ext.errors import InputError
from nnseg_ext.geometry.grid import plane_box

log = logging.getLogger(__name__)

# A person leaves an outline that is this close, or within one pixel.
TOLERANCE_MM = 2.0


@dataclass(frozen=True)
class Effort:
    slices: int = 0
    """Those with a structure."""
    outline: float = 0
    """The metres of true outline on them, which drawing from nothing would take."""
    corrected: float = 0
    """The metres of it that the proposal missed, and of false outline to erase."""

    def __add__(self, other: "Effort") -> "Effort":
        return Effort(
            self.slices + other.slices, self.outline + other.outline, self.corrected + other.corrected
        )


def correct(proposal: np.ndarray, truth: np.ndarray, spacing: np.ndarray) -> tuple[np.ndarray, Effort]:
    """One slice's classes. The proposal stays wherever its outline is within the tolerance."""
    tolerance, pixel = max(TOLERANCE_MM, spacing.max()) + 1e-6, float(spacing.mean()) / 1000
    redrawn, effort = np.zeros(truth.shape, bool), Effort(int(truth.any()))
    for label in np.setdiff1d(np.union1d(truth, proposal), [0]):
        masks = truth == label, proposal == label
        true, proposed = (mask & ~ndimage.binary_erosion(mask) for mask in masks)
        wrong = (true & (_distance(proposed, spacing) > tolerance)) | (
            proposed & (_distance(true, spacing) > tolerance)
        )
        # A difference is redrawn where the nearest outline is a wrong one.
        is_nearest = _distance(wrong, spacing) <= _distance((true | proposed) & ~wrong, spacing)
        redrawn |= (masks[0] != masks[1]) & is_nearest
        effort += Effort(0, pixel * true.sum(), pixel * wrong.sum())
    return np.where(redrawn, truth, proposal), effort


def _distance(mask: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    return ndimage.distance_transform_edt(~mask, spacing) if mask.any() else np.full(mask.shape, np.inf)


def simulate(folder: Path, labels: Path, names: Path | None = None) -> Effort:
    """Play the annotator in a round, to try the loop on scans that are labelled already.

    Args:
        folder: A round from `suggest`, in which nothing is done yet.
        labels: True label maps, each named like its case.
        names: Their values. By default those of the round.

    Returns:
        What a person would have drawn.

    Raises:
        InputError: It is no such round, or a label map is missing or cannot be used.
    """
    own = Round.at(folder)
    if own is None or own.structures is None or visible_entries(own.done):
        raise InputError(f"{folder} is no new round from `nnseg suggest`, and no drawing is ever replaced.")
    given, files = Names.read(names or own.folder / NAMES), image_files(labels)
    if list(given.structures) != own.structures:
        raise InputError(f"{names}: the round has other structures, which are {', '.join(own.structures)}.")
    if missing := sorted(own.cases - files.keys()):
        raise InputError(f"{labels}: it has no label map called {', '.join(missing[:5])}.")
    effort = annotate(own.folder, files, given)
    log.info(f"A simulated annotator drew {effort.corrected:.1f} m of outline, on {effort.slices} slices.")
    return effort


def annotate(folder: Path, truth: Mapping[str, Path], names: Names) -> Effort:
    """Do a round's tasks from each case's true label map, and mark them as checked."""
    own, total = Round(folder), Effort()
    for case, tasks in own.tasks(truth).items():
        labels, proposed = names.read_labels(truth[case]), own.proposed(case)
        classes, grid = np.zeros_like(labels.voxels), labels.grid
        for task in tasks:
            box = plane_box(*(each := (task.axis, grid.slice_index(task.index, task.axis))))
            true, proposal = labels.voxels[box], proposed.get(each, 0 * classes[box])
            drawn, effort = correct(
                proposal.squeeze(task.axis), true.squeeze(task.axis), np.delete(grid.spacing, task.axis)
            )
            classes[box], total = np.expand_dims(drawn, task.axis), total + effort
        slicer.write(own.done / f"{case}.seg.nrrd", Volume(classes, grid), names, list(names.structures))
    rows = read_table(folder / TASKS, dict.fromkeys(COLUMNS, ()))
    write_table(folder / TASKS, COLUMNS, ((row | {"status": CHECKED}).values() for row in rows))
    return total
