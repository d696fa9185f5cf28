"""Which structures are one piece in a stable place."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

import numpy as np
from scipy import ndimage

from nnseg_ext.data.volumes import Volume
from nnseg_ext.geometry.components import class_boxes, largest_component

# Shares of a structure that its largest piece must hold: in 3D, and on its axial slices. A winding tube
# can pass the first but not the second, which is also all that sparse labels can show.
WHOLE_IN_3D, WHOLE_IN_SLICES = 0.95, 0.8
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
    """The root of its mean area on the axial slices that show it, in mm. Sparse labels tell it too."""
    whole_in_slices: float
    whole_in_3d: float | None
    """None where part of the case is not annotated."""


@dataclass(frozen=True)
class Verdict:
    compact: bool
    reason: str


def measure_shapes(labels: Volume, ignore: int) -> dict[int, Shape]:
    spacing = np.array(labels.grid.spacing)
    complete = labels.voxels.max() != ignore
    shapes = {}
    for label, box in class_boxes(labels.voxels).items():
        if label == ignore:
            continue
        mask = labels.voxels[box] == label
        drawn = np.flatnonzero(mask.any(axis=(1, 2)))
        sample = mask[drawn[:: -(-len(drawn) // SLICES_SAMPLED)]]
        centre = np.add(ndimage.center_of_mass(mask.sum(axis=0)), [box[1].start, box[2].start])
        shapes[label] = Shape(
            centre=(centre - np.array(labels.grid.shape[1:]) / 2) * spacing[1:],
            extent=mask.shape * spacing,
            width=float(np.sqrt(mask.sum() / len(drawn) * spacing[1:].prod())),
            whole_in_slices=float(sum(largest_component(plane).sum() for plane in sample) / sample.sum()),
            whole_in_3d=float(largest_component(mask).sum() / mask.sum()) if complete else None,
        )
    return shapes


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
    if in_3d and (share := float(np.percentile(in_3d, 10))) < WHOLE_IN_3D:
        return Verdict(False, f"in several pieces: the largest holds as little as {share:.0%}")
    if (share := fmean(shape.whole_in_slices for shape in shapes)) < WHOLE_IN_SLICES:
        return Verdict(False, f"in several pieces on axial slices: the largest holds {share:.0%}")

    # Patients lie differently on the table, so any other structure may serve as the landmark.
    landmarks = set.intersection(*(set(case) for case in present)) - {label}
    centres = np.array([shape.centre for shape in shapes])
    offsets = [centres, *(centres - [case[other].centre for case in present] for other in landmarks)]
    spread = min(np.sqrt(offset.var(axis=0).sum()) for offset in offsets)
    # Sparse labels often show just a tip of a small structure, so the larger views tell its size.
    if spread > STABLE_SPREAD * np.percentile([np.linalg.norm(shape.extent[1:]) for shape in shapes], 90):
        return Verdict(False, f"in no stable place: its centre varies by {spread:.0f} mm")
    return Verdict(True, "one piece in a stable place")
