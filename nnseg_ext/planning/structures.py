"""Which structures are one piece in a stable place."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

import numpy as np
from scipy import ndimage

from nnseg_ext.data.annotation import Annotation
from nnseg_ext.geometry.components import class_boxes, largest_component
from nnseg_ext.geometry.grid import Grid

# Shares of a structure that its largest piece must hold: in 3D, and on its slices. A winding tube
# can pass the first but not the second, which is also all that sparse labels can show.
WHOLE_IN_3D, WHOLE_IN_SLICES, WHOLE_IN_TWO = 0.95, 0.8, 0.96
# How far its centre may wander between patients, as a share of its own diagonal.
STABLE_SPREAD = 0.6
SLICES_SAMPLED = 24


@dataclass(frozen=True)
class Shape:
    """One structure in one case."""

    centre: np.ndarray
    """(y, x) in mm from the middle of the slice."""
    extent: np.ndarray
    """(z, y, x) in mm."""
    width: float
    """The root of its mean area on the slices that show it, in mm. Strokes give a guess from their reach."""
    slices: int
    """How many show its outline."""
    whole_in_slices: tuple[float, float] | None
    """The share of it in each slice's largest piece, and in the two largest. None for strokes."""
    whole_in_3d: float | None
    """None where part of the case is not annotated."""


@dataclass(frozen=True)
class Verdict:
    compact: bool
    reason: str
    maybe_whole: bool = False
    """Whether only completed labels can tell if it is one piece."""


def measure_shapes(annotation: Annotation, grid: Grid) -> dict[int, Shape]:
    classes, spacing, seen = annotation.classes, np.array(grid.spacing), annotation.whole_slices()
    complete = classes.max() != annotation.ignore
    shapes = {}
    for label, box in class_boxes(classes).items():
        if label == annotation.ignore:
            continue
        mask = classes[box] == label
        sections = [
            (plane, np.delete(spacing, axis).prod())
            for axis in range(3)
            for plane, is_seen in zip(np.moveaxis(mask, axis, 0), seen[axis][box[axis], label], strict=True)
            if is_seen and plane.any()
        ]
        centre = np.add(ndimage.center_of_mass(mask.sum(axis=0)), [box[1].start, box[2].start])
        extent, whole_in_slices = mask.shape * spacing, None
        if sample := [plane for plane, _ in sections[:: max(-(-len(sections) // SLICES_SAMPLED), 1)]]:
            largest = [largest_component(plane) for plane in sample]
            second = [largest_component(plane & ~own) for plane, own in zip(sample, largest, strict=True)]
            areas = [sum(map(np.count_nonzero, planes)) for planes in (sample, largest, second)]
            whole_in_slices = float(areas[1] / areas[0]), float((areas[1] + areas[2]) / areas[0])
        shapes[label] = Shape(
            centre=(centre - np.array(grid.shape[1:]) / 2) * spacing[1:],
            extent=extent,
            width=fmean([plane.sum() * area for plane, area in sections] or [extent[1:].prod()]) ** 0.5,
            slices=len(sections),
            whole_in_slices=whole_in_slices,
            whole_in_3d=float(largest_component(mask).sum() / mask.sum()) if complete else None,
        )
    return shapes


def is_one_piece(shares: Sequence[float]) -> bool:
    """From the share of a structure that its largest piece holds, in each of some cases."""
    return bool(shares) and float(np.percentile(shares, 10)) >= WHOLE_IN_3D


def mirrored_pairs(cases: Sequence[dict[int, Shape]]) -> set[int]:
    """The classes that have a counterpart of their size on the other side, whatever they are called."""
    votes = defaultdict(list)
    for case in cases:
        for (first, a), (second, b) in combinations(case.items(), 2):
            size, apart = np.maximum(a.extent[1:], b.extent[1:]), np.abs(a.centre - b.centre)
            alike = max(a.width, b.width) < 2 * min(a.width, b.width) and apart[0] < size[0] / 2
            votes[first, second].append(alike and a.centre[1] * b.centre[1] < 0 and apart[1] > size[1] / 2)
    return {label for pair, found in votes.items() if fmean(found) >= 0.5 for label in pair}


def judge(label: int, cases: Sequence[dict[int, Shape]]) -> Verdict:
    present = [case for case in cases if label in case]
    if not present:
        return Verdict(False, "never annotated")
    shapes = [case[label] for case in present]
    in_3d = [shape.whole_in_3d for shape in shapes if shape.whole_in_3d is not None]
    if in_3d and not is_one_piece(in_3d):
        return Verdict(False, f"in several pieces: the largest holds as little as {min(in_3d):.0%}")

    # Patients lie differently on the table, so any other structure may serve as the landmark.
    landmarks = set.intersection(*(set(case) for case in present)) - {label}
    centres = np.array([shape.centre for shape in shapes])
    offsets = [centres, *(centres - [case[other].centre for case in present] for other in landmarks)]
    spread = min(np.sqrt(offset.var(axis=0).sum()) for offset in offsets)
    # Sparse labels often show just a tip of a small structure, so the larger views tell its size.
    if spread > STABLE_SPREAD * np.percentile([np.linalg.norm(shape.extent[1:]) for shape in shapes], 90):
        return Verdict(False, f"in no stable place: its centre varies by {spread:.0f} mm")
    if not (in_slices := [shape.whole_in_slices for shape in shapes if shape.whole_in_slices is not None]):
        return Verdict(False, "strokes cannot show whether it is one piece", maybe_whole=True)
    share, in_two = np.mean(in_slices, axis=0)
    # A horseshoe, such as the mandible, is two pieces on a slice. A winding tube is many.
    is_forked = bool(in_two >= WHOLE_IN_TWO)
    if share < WHOLE_IN_SLICES and not (is_forked and in_3d):
        return Verdict(False, f"in several pieces on its slices: the largest holds {share:.0%}", is_forked)
    return Verdict(True, "one piece in a stable place")
