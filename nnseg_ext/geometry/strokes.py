"""What scribbles imply of the voxels that nobody drew on."""

import numpy as np
from scipy import ndimage

# The cosine of the widest angle at which a voxel still lies behind a stroke, as seen from the structures.
BEHIND = 0.7


def with_outer_background(classes: np.ndarray, spacing: np.ndarray, ignore: int) -> np.ndarray:
    """Whatever a background stroke cuts off from all structures' strokes becomes background.

    A network that sees only strokes near the organs else draws false ones all over the patient.
    """
    drawn = (classes > 0) & (classes < ignore)
    if not (drawn.any() and (classes == 0).any()):
        return classes
    from_structures = ndimage.distance_transform_edt(~drawn, spacing)
    from_stroke, nearest = ndimage.distance_transform_edt(classes != 0, spacing, return_indices=True)
    is_behind = from_structures - from_structures[tuple(nearest)] >= BEHIND * from_stroke
    return np.where(is_behind & (classes == ignore), 0, classes).astype(classes.dtype)
