"""Connected pieces of label maps. Voxels that share a corner are connected."""

from collections.abc import Iterable

import numpy as np
from scipy import ndimage

from nnseg_ext.data.grid import bounding_box


def largest_piece(mask: np.ndarray) -> np.ndarray:
    pieces, count = ndimage.label(mask, np.ones((3,) * mask.ndim))
    return mask if count < 2 else pieces == 1 + np.bincount(pieces[mask])[1:].argmax()


def keep_largest_pieces(classes: np.ndarray, labels: Iterable[int]) -> None:
    """Turn all but the largest piece of each listed class into background, in place."""
    foreground = bounding_box(classes > 0)
    if foreground is None:
        return
    classes = classes[foreground]
    for label in labels:
        mask = classes == label
        if box := bounding_box(mask):
            classes[box][mask[box] & ~largest_piece(mask[box])] = 0
