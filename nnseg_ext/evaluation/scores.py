"""Every score of one prediction against its reference, with the rules for empty masks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from nnseg_ext.data.labels import Labels
from nnseg_ext.data.names import Names
from nnseg_ext.evaluation.overlap import Overlap, count_overlaps
from nnseg_ext.evaluation.surface import SurfaceScores, surface_scores
from nnseg_ext.geometry.grid import bounding_box
from nnseg_ext.geometry.straightening import Straightening

Status = Literal["found", "missed", "false positive", "both empty", "no file"]
Metric = Literal["dice", "precision", "recall", "nsd", "hd95", "assd"]

METRICS: dict[Metric, str] = {
    "dice": "Dice",
    "precision": "Precision",
    "recall": "Recall",
    "nsd": "NSD",
    "hd95": "HD95",
    "assd": "ASSD",
}
DISTANCES = ("hd95", "assd")


@dataclass(frozen=True)
class Score:
    """NaN is a score that does not apply, and that no mean counts."""

    structure: str
    dice: float
    precision: float
    recall: float
    nsd: float
    hd95: float
    assd: float
    volume_error_ml: float
    """Predicted minus reference."""
    reference_ml: float
    status: Status


def score_case(
    reference: Labels, prediction: Labels | None, names: Names, tolerances: Mapping[str, float]
) -> list[Score]:
    """Score the structures in `tolerances`, each on its own whole mask. None stands for a missing file.

    One empty mask, or no file: 0 for every share, and the scan's diagonal for every distance. Both empty:
    nothing applies. A reference with unannotated voxels: no surface or volume scores.
    """
    way = Straightening.of(reference.volume.grid)
    grid, given = (
        way.grid,
        prediction or Labels(replace(reference.volume, voxels=np.zeros_like(reference.volume.voxels))),
    )
    truth, guess = (way.labels(labels.volume.voxels) for labels in (reference, given))
    box = bounding_box((truth | guess) > 0) or (slice(0, 1),) * 3
    truth, guess = truth[box].copy(), guess[box].copy()
    overlaps = count_overlaps(truth, guess, names.ignore)
    complete = truth.max() != names.ignore
    voxel_ml = grid.voxel_ml if complete else math.nan
    diagonal = float(np.linalg.norm(np.multiply(grid.shape, grid.spacing)))

    def own_mask(labels: Labels, classes: np.ndarray, label: int) -> np.ndarray:
        if label not in labels.overlapped:
            return classes == label
        (part, mask), whole = labels.overlapped[label], np.zeros(way.source.shape, bool)
        whole[part] = mask
        return way.labels(whole)[box]

    scores = []
    for name, tolerance in tolerances.items():
        label = names.classes[name]
        overlap, masks = overlaps[label], None
        if label in reference.overlapped or label in given.overlapped:
            masks = own_mask(reference, truth, label), own_mask(given, guess, label)
            drawn, found = masks if complete else (mask & (truth != names.ignore) for mask in masks)
            overlap = Overlap(*map(int, map(np.count_nonzero, (drawn & found, drawn, found))))
        status = _status(bool(overlap.reference), bool(overlap.predicted), prediction is not None)
        shares = (0.0, 0.0, 0.0) if status == "no file" else (overlap.dice, overlap.precision, overlap.recall)
        if not complete or status == "both empty":
            surface = SurfaceScores(math.nan, math.nan, math.nan)
        elif status == "found":
            masks = masks or (truth == label, guess == label)
            around = bounding_box(masks[0] | masks[1])
            # The triangles' areas depend slightly on the axis order, so use the reference file's own.
            stored_truth, stored_guess = (grid.to_stored(mask[around]) for mask in masks)
            surface = surface_scores(stored_truth, stored_guess, grid.stored_spacing, tolerance)
        else:
            surface = SurfaceScores(0.0, diagonal, diagonal)
        volumes = (overlap.predicted - overlap.reference) * voxel_ml, overlap.reference * voxel_ml
        scores.append(Score(name, *shares, surface.nsd, surface.hd95, surface.assd, *volumes, status))
    return scores


def _status(in_reference: bool, in_prediction: bool, has_file: bool) -> Status:
    if not has_file:
        return "no file"
    if in_reference:
        return "found" if in_prediction else "missed"
    return "false positive" if in_prediction else "both empty"
