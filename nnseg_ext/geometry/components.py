"""Connected components of label maps. Voxels that share a corner are connected."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy import ndimage

from nnseg_ext.geometry.grid import Box, bounding_box, inside


def largest_component(mask: np.ndarray, joined: np.ndarray | None = None) -> np.ndarray:
    """`joined` is the mask with bridges, which connect its components and add nothing to their size."""
    components, count = ndimage.label(mask if joined is None else joined, np.ones((3,) * mask.ndim))
    return mask if count < 2 else mask & (components == np.bincount(components[mask]).argmax())


def class_boxes(classes: np.ndarray) -> dict[int, Box]:
    """The box around each class that is present."""
    if (outer := bounding_box(classes)) is None:
        return {}
    return {
        label: inside(box, outer)
        for label, box in enumerate(ndimage.find_objects(classes[outer], int(classes[outer].max())), start=1)
        if box is not None
    }


def keep_largest_components(
    classes: np.ndarray, labels: Iterable[int], drawn: np.ndarray | None = None, gap: Sequence[int] = ()
) -> dict[int, float]:
    """Turn all but the largest component of each listed class into background, in place.

    Where the label map `drawn` shows a class, the components that hold those voxels stay instead. Pieces with
    at most `gap` voxels between them, along each axis, count as one. Gives each share that is left.
    """
    listed, shares = set(labels), dict[int, float]()
    for label, box in class_boxes(classes).items() if listed else ():
        if label in listed:
            mask = classes[box] == label
            joined = ndimage.maximum_filter(mask, np.add(gap, 1)) if any(gap) else mask
            if drawn is not None and (seeds := mask & (drawn[box] == label)).any():
                kept = ndimage.binary_propagation(seeds, np.ones((3,) * mask.ndim), joined)
            else:
                kept = largest_component(mask, joined)
            classes[box][removed := mask & ~kept] = 0
            shares[label] = 1 - float(np.count_nonzero(removed) / np.count_nonzero(mask))
    return shares


def busiest_point(mask: np.ndarray) -> tuple[int, ...]:
    """A (z, y, x) in the thick of a mask, or the middle of an empty one."""
    if not mask.any():
        return tuple(length // 2 for length in mask.shape)
    z = int(np.count_nonzero(mask, axis=(1, 2)).argmax())
    y, x = ndimage.maximum_position(ndimage.distance_transform_cdt(np.pad(mask[z], 1))[1:-1, 1:-1])
    return z, int(y), int(x)
