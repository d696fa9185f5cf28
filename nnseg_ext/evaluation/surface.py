"""NSD, HD95 and ASSD, with surfaces as Nikolov et al. (2021) define them.

A surface element sits at each voxel corner whose eight voxels are neither all inside nor all outside, and
has the area of its marching-cubes triangles. The areas come from DeepMind's `surface-distance`.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree
from surface_distance.lookup_tables import create_table_neighbour_code_to_surface_area

from nnseg_ext.geometry.grid import bounding_box

# A k-d tree answers one query in about the time that a distance transform spends on this many voxels.
NEAR_QUERY_VOXELS, FAR_QUERY_VOXELS = 15, 300
NEAR_VOXELS = 6
_FULL = 255


@dataclass(frozen=True)
class SurfaceScores:
    nsd: float
    """The share of both surfaces that lies within the tolerance of the other."""
    hd95: float
    """The larger of the two directed 95th percentiles, in mm."""
    assd: float
    """The mean distance over both surfaces, in mm."""


def surface_scores(
    reference: np.ndarray, prediction: np.ndarray, spacing: tuple[float, ...], tolerance: float
) -> SurfaceScores:
    """For two masks that are not empty. All three scores weigh each element by its area."""
    box = bounding_box(reference | prediction)
    table = _areas(spacing)
    codes = [_corner_codes(mask[box]) for mask in (reference, prediction)]
    borders = [(code != 0) & (code != _FULL) for code in codes]
    elements = [np.flatnonzero(border) for border in borders]
    areas = [table[code.ravel()[found]] for code, found in zip(codes, elements, strict=True)]
    distances = [_distances(elements[i], elements[1 - i], borders[1 - i], np.array(spacing)) for i in (0, 1)]
    area, distance = np.concatenate(areas), np.concatenate(distances)
    return SurfaceScores(
        nsd=float(area[distance <= tolerance].sum() / area.sum()),
        hd95=max(map(_percentile_95, distances, areas)),
        assd=float(np.average(distance, weights=area)),
    )


@lru_cache(maxsize=16)
def _areas(spacing: tuple[float, ...]) -> np.ndarray:
    return create_table_neighbour_code_to_surface_area(spacing)


def _corner_codes(mask: np.ndarray) -> np.ndarray:
    """For each voxel corner, its eight voxels as the bits of one byte."""
    codes = np.pad(np.ascontiguousarray(mask), 1).view(np.uint8)
    codes = codes[:, :, :-1] * 2 + codes[:, :, 1:]
    codes = codes[:, :-1] * 4 + codes[:, 1:]
    return codes[:-1] * 16 + codes[1:]


def _distances(
    sources: np.ndarray, targets: np.ndarray, border: np.ndarray, spacing: np.ndarray
) -> np.ndarray:
    """From each source to the nearest target. Both are flat indices, and `border` marks the targets."""
    apart = ~border.ravel()[sources]
    points = np.stack(np.unravel_index(sources[apart], border.shape), axis=1)
    nearest = _by_tree(points, targets, border, spacing)
    if nearest is None:
        features = ndimage.distance_transform_edt(
            ~border, spacing, return_distances=False, return_indices=True
        )
        nearest = features[(slice(None), *points.T)].T
    distances = np.zeros(len(sources))
    # From whole steps, so that a distance of exactly the tolerance is not lost to rounding.
    distances[apart] = np.sqrt((((points - nearest) * spacing) ** 2).sum(axis=1))
    return distances


def _by_tree(
    points: np.ndarray, targets: np.ndarray, border: np.ndarray, spacing: np.ndarray
) -> np.ndarray | None:
    """The nearest target of each point, or None where noise makes a distance transform faster."""
    if (len(points) + len(targets) // 3) * NEAR_QUERY_VOXELS > 2 * border.size:
        return None
    corners = np.stack(np.unravel_index(targets, border.shape), axis=1)
    tree = KDTree(corners * spacing, leafsize=32, compact_nodes=False, balanced_tree=False)
    _, found = tree.query(points * spacing, distance_upper_bound=NEAR_VOXELS * spacing.max())
    far = found == len(corners)
    if far.sum() * FAR_QUERY_VOXELS > 2 * border.size:
        return None
    found[far] = tree.query(points[far] * spacing)[1]
    return corners[found]


def _percentile_95(distances: np.ndarray, areas: np.ndarray) -> float:
    order = np.argsort(distances)
    reached = np.searchsorted(np.cumsum(areas[order]) / areas.sum(), 0.95)
    return float(distances[order[min(int(reached), len(order) - 1)]])
