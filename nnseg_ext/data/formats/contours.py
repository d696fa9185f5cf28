"""Between closed outlines and 2D masks. Points are fractional array indices."""

from collections.abc import Sequence

import numpy as np

from nnseg_ext.data.grid import bounding_box


def fill(outlines: Sequence[np.ndarray], shape: Sequence[int] | np.ndarray) -> np.ndarray:
    """The pixels whose centre lies inside an odd number of outlines, so an inner outline is a hole.

    It counts crossings row by row. Testing every pixel against every edge would take seconds for a lung.
    """
    starts = np.concatenate(outlines)
    ends = np.concatenate([np.roll(outline, -1, axis=0) for outline in outlines])
    first, last = np.ceil(np.sort([starts[:, 0], ends[:, 0]], axis=0)).clip(0, shape[0]).astype(int)
    counts = last - first
    edges = np.repeat(np.arange(len(starts)), counts)
    rows = first[edges] + np.arange(len(edges)) - np.repeat(np.cumsum(counts) - counts, counts)
    start, along = starts[edges], (ends - starts)[edges]
    columns = (
        np.ceil(start[:, 1] + (rows - start[:, 0]) * along[:, 1] / along[:, 0]).clip(0, shape[1]).astype(int)
    )
    crossings = np.zeros((shape[0], shape[1] + 1), bool)
    np.logical_xor.at(crossings, (rows, columns), True)
    return np.logical_xor.accumulate(crossings, axis=1)[:, :-1]


def trace(mask: np.ndarray) -> list[np.ndarray]:
    """Outlines halfway between the pixels, which `fill` turns back into the same mask."""
    from skimage.measure import find_contours  # Slow to load, and reading does not need it.

    if (box := bounding_box(mask)) is None:
        return []
    outlines = []
    for closed in find_contours(np.pad(mask[box], 1), 0.5):
        steps = np.diff(closed, axis=0)
        turns = (steps != np.roll(steps, 1, axis=0)).any(axis=1)
        outlines.append(closed[:-1][turns] + [side.start - 1 for side in box])
    return outlines
