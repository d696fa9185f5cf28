"""Making an atlas from training cases."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np
from scipy import ndimage

from nnseg_ext.atlas.atlas import Atlas, Layout, OrganMap
from nnseg_ext.atlas.organs import Organ

MAX_EDGE_VOXELS = 64
# The margin holds this share of a left-out organ, in this share of the cases.
ORGAN_COVERAGE, CASE_COVERAGE = 0.995, 0.9
# A pseudo-label this many times larger or smaller than the usual organ is a mistake, and gets no vote.
MAX_VOLUME_RATIO = 3.0
# A teacher misses the same parts in every scan, so its labels agree better than patients do.
PSEUDO_MARGIN_FACTOR = 2.0
# Shares of an organ's size: the least error between centres, and the margin with no case to leave out.
MIN_DEVIATION, UNCALIBRATED_MARGIN = 0.15, 0.25


@dataclass(frozen=True)
class AtlasCase:
    organs: dict[int, Organ]
    located: dict[int, Organ]
    """What the locator sees in the same scan."""
    trusted: bool
    """Whether a person drew all of it."""


def build_atlas(cases: Sequence[AtlasCase], spacing: float, slack: float) -> Atlas:
    """`spacing` is the finest the maps need. `slack`, in mm, allows for the locator on unseen patients."""
    votes = {label: _voters(label, cases) for label in sorted({k for case in cases for k in case.organs})}
    maps = {label: _average(list(organs.values()), spacing) for label, organs in votes.items()}
    atlas = Atlas(maps, _layout(votes, maps))
    placements = [atlas.place(case.located) for case in cases]
    for label, organs in votes.items():
        placed = [
            (organ, placements[case][label].centre if label in placements[case] else organ.centre)
            for case, organ in organs.items()
        ]
        factor = 1 if any(cases[case].trusted for case in organs) else PSEUDO_MARGIN_FACTOR
        maps[label] = replace(maps[label], margin=factor * _calibrate(maps[label], placed) + slack)
    return atlas


def _voters(label: int, cases: Sequence[AtlasCase]) -> dict[int, Organ]:
    organs = {index: case.organs[label] for index, case in enumerate(cases) if label in case.organs}
    reference = [case for case in organs if cases[case].trusted] or list(organs)
    usual = np.percentile([organs[case].volume for case in reference], 50, method="nearest")
    return {
        case: organ
        for case, organ in organs.items()
        if cases[case].trusted or 1 / MAX_VOLUME_RATIO <= organ.volume / usual <= MAX_VOLUME_RATIO
    }


def _offsets(half_edges: np.ndarray, spacing: float) -> list[np.ndarray]:
    return [spacing * np.arange(-half, half + 1) for half in half_edges]


def _average(organs: list[Organ], finest: float) -> OrganMap:
    reach = np.max([organ.reach for organ in organs], axis=0)
    spacing = max(finest, float(2 * reach.max() / MAX_EDGE_VOXELS))
    offsets = _offsets(np.ceil(reach / spacing).astype(int), spacing)
    votes = np.sum([organ.around(organ.centre, offsets) for organ in organs], axis=0)
    probability = (votes / len(organs)).astype(np.float32)
    # An organ smaller than a voxel can fall between the points.
    if not probability.any():
        probability[tuple(length // 2 for length in probability.shape)] = 1
    return OrganMap(probability, spacing, 0.0, float(np.median([organ.volume for organ in organs])))


def _size(organ_map: OrganMap) -> float:
    return float(np.mean(organ_map.probability.shape) * organ_map.spacing)


def _layout(votes: dict[int, dict[int, Organ]], maps: dict[int, OrganMap]) -> Layout:
    size = max(votes, default=0) + 1
    offsets, deviations = np.zeros((size, size, 3)), np.full((size, size), np.inf)
    for source, target in permutations(votes, 2):
        shared = sorted(votes[source].keys() & votes[target].keys())
        if steps := [votes[target][case].centre - votes[source][case].centre for case in shared]:
            offsets[source, target] = np.mean(steps, axis=0)
            # A few patients can agree by chance.
            floor = MIN_DEVIATION * _size(maps[target])
            deviations[source, target] = np.sqrt(np.var(steps, axis=0).sum() + floor**2)
    return Layout(offsets, deviations)


def _calibrate(organ_map: OrganMap, placed: list[tuple[Organ, np.ndarray]]) -> float:
    """Leave each case out in turn, place the others' map as the locator would, and see what is missing."""
    if len(placed) < 2:
        return UNCALIBRATED_MARGIN * _size(organ_map)
    spacing, halves = organ_map.spacing, np.array(organ_map.probability.shape) // 2
    counts = np.rint(organ_map.probability * len(placed))
    needed = []
    for organ, centre in placed:
        others = counts > organ.around(organ.centre, _offsets(halves, spacing))
        pad = int(np.abs(centre - organ.centre).max() / spacing) + 1
        distance = ndimage.distance_transform_edt(~np.pad(others, pad), sampling=spacing)
        reached = distance[organ.around(centre, _offsets(halves + pad, spacing))]
        needed.append(np.quantile(reached, ORGAN_COVERAGE) if reached.size and others.any() else 0.0)
    return float(np.quantile(needed, CASE_COVERAGE))
