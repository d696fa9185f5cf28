"""Between closed outlines and 2D masks. Points are fractional array indices."""

from collections.abc import Sequence

import numpy as np

from nnseg_ext.geometry.grid import bounding_box

# An outline with this share of its pixels inside a larger one lies within it.
WITHIN_SHARE = 0.9
# Outlines whose bounds are this close, in pixels, may be one that was stored twice.
SAME_BOUNDS = 0.05


def enclosed(
    outlines: Sequence[np.ndarray], shape: np.ndarray, exclusive: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The first pixel of a box around one slice's outlines, and the mask in that box.

    An outline within another is a hole, and one that is repeated counts once. Outlines that cross are
    joined, unless they are `exclusive`.
    """
    bounds = np.array([(outline.min(axis=0), outline.max(axis=0)) for outline in outlines])
    corner = np.floor(bounds[:, 0].min(axis=0)).clip(0, shape - 1).astype(int)
    size = np.ceil(bounds[:, 1].max(axis=0)).clip(corner, shape - 1).astype(int) + 1 - corner
    meet = (bounds[:, None, 0] <= bounds[:, 1]).all(axis=2) & (bounds[:, None, 1] >= bounds[:, 0]).all(axis=2)
    if meet.sum() == len(outlines):
        return corner, fill([outline - corner for outline in outlines], size)

    masks, boxes = [], []
    for outline, (low, high) in zip(outlines, bounds - corner, strict=True):
        first = np.floor(low).clip(0, size - 1).astype(int)
        masks.append(
            fill([outline - corner - first], np.ceil(high).clip(first, size - 1).astype(int) + 1 - first)
        )
        boxes.append(tuple(map(slice, first, first + masks[-1].shape)))
    areas, result = list(map(np.count_nonzero, masks)), np.zeros(size, bool)
    kept: list[int] = []
    for index in sorted(range(len(masks)), key=areas.__getitem__, reverse=True):
        mask, box = masks[index], boxes[index]
        inside = np.count_nonzero(result[box] & mask)
        twins = [other for other in kept if np.abs(bounds[other] - bounds[index]).max() <= SAME_BOUNDS]
        if any(_alike(masks[other], mask) for other in twins):
            continue
        kept.append(index)
        if exclusive or inside >= WITHIN_SHARE * areas[index]:
            result[box] ^= mask if exclusive else mask & result[box]
        else:
            result[box] |= mask
    return corner, result


def _alike(first: np.ndarray, second: np.ndarray) -> bool:
    """Masks in boxes of their own, which rounding may have made a pixel larger."""
    first, second = (mask[bounding_box(mask) or ()] for mask in (first, second))
    return first.shape == second.shape and bool(np.mean(first == second) >= WITHIN_SHARE)


def fill(outlines: Sequence[np.ndarray], shape: Sequence[int] | np.ndarray) -> np.ndarray:
    """The pixels whose centre lies inside an odd number of outlines.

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
