"""Organs as one label map shows them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from nnseg_ext.geometry.components import class_boxes, largest_component
from nnseg_ext.geometry.frame import Frame
from nnseg_ext.geometry.grid import bounding_box


@dataclass(frozen=True, eq=False)
class Organ:
    """The largest piece of one class. Positions are mm along (z, y, x) in its scan."""

    mask: np.ndarray
    origin: np.ndarray
    """The position of the mask's first voxel."""
    spacing: np.ndarray

    @cached_property
    def centre(self) -> np.ndarray:
        return self.origin + self.spacing * ndimage.center_of_mass(self.mask)

    @property
    def volume(self) -> float:
        return float(self.mask.sum() * self.spacing.prod())

    @property
    def reach(self) -> np.ndarray:
        """How far it extends from its centre along each axis, at most."""
        first = self.origin - self.spacing / 2
        return np.maximum(self.centre - first, first + self.spacing * self.mask.shape - self.centre)

    def around(self, centre: np.ndarray, offsets: list[np.ndarray]) -> np.ndarray:
        """The mask at the grid of points that lie at these offsets from `centre`."""
        positions = [centre[axis] + offsets[axis] - self.origin[axis] for axis in range(3)]
        return look_up(self.mask, [along / step for along, step in zip(positions, self.spacing, strict=True)])


def look_up(values: np.ndarray, coordinates: list[np.ndarray]) -> np.ndarray:
    """The nearest values at a grid of fractional indices, and zero outside the array."""
    indices = [
        np.clip(np.rint(along).astype(int) + 1, 0, length + 1)
        for along, length in zip(coordinates, values.shape, strict=True)
    ]
    return np.pad(values, 1)[np.ix_(*indices)]


def find_organs(classes: np.ndarray, frame: Frame, labels: list[int]) -> dict[int, Organ]:
    """The listed classes that are present in a label map on `frame`'s grid."""
    organs = {}
    for label, box in class_boxes(classes).items():
        if label in labels:
            piece = largest_component(classes[box] == label)
            tight = bounding_box(piece) or box
            first = [outer.start + inner.start for outer, inner in zip(box, tight, strict=True)]
            organs[label] = Organ(piece[tight], frame.origin + frame.spacing * first, frame.spacing)
    return organs
