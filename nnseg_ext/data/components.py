"""Connected pieces of label maps. Voxels that share a corner are connected."""

from collections.abc import Iterable

import numpy as np
from scipy import ndimage

from nnseg_ext.data.grid import Box, bounding_box, inside


def largest_piece(mask: np.ndarray) -> np.ndarray:
    pieces, count = ndimage.label(mask, np.ones((3,) * mask.ndim))
    return mask if count < 2 else pieces == 1 + np.bincount(pieces[mask])[1:].argmax()


def class_boxes(classes: np.ndarray) -> dict[int, Box]:
    """The box around each class that is present."""
    if (outer := bounding_box(classes)) is None:
        return {}
    return {
        label: inside(box, outer)
        for label, box in enumerate(ndimage.find_objects(classes[outer], int(classes[outer].max())), start=1)
        if box is not None
    }


def keep_largest_pieces(classes: np.ndarray, labels: Iterable[int], drawn: np.ndarray | None = None) -> None:
    """Turn all but the largest piece of each listed class into background, in place.

    Where the label map `drawn` shows a class, the pieces that hold those voxels stay instead.
    """
    listed = set(labels)
    for label, box in class_boxes(classes).items() if listed else ():
        if label in listed:
            mask = classes[box] == label
            if drawn is not None and (seeds := mask & (drawn[box] == label)).any():
                kept = ndimage.binary_propagation(seeds, np.ones((3,) * mask.ndim), mask)
            else:
                kept = largest_piece(mask)
            classes[box][mask & ~kept] = 0
