"""The grid that a network works on, and the way between it and a scan's own grid."""

from bisect import bisect_left
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from nnseg_ext.geometry.grid import Box, Grid, relative, whole
from nnseg_ext.geometry.resampling import Interpolation, resample_labels


@dataclass(frozen=True, eq=False)
class Frame:
    """A crop of a scan, resampled. Positions are mm along (z, y, x) from the scan's first corner."""

    scan_shape: tuple[int, ...]
    scan_spacing: tuple[float, ...]
    crop: Box
    shape: tuple[int, ...]
    way_back: Interpolation = field(default_factory=Interpolation)

    @classmethod
    def of(cls, grid: Grid) -> "Frame":
        """The scan's own grid."""
        return cls(grid.shape, grid.spacing, whole(grid.shape), grid.shape)

    @property
    def crop_shape(self) -> tuple[int, ...]:
        return tuple(side.stop - side.start for side in self.crop)

    @property
    def spacing(self) -> np.ndarray:
        return np.multiply(self.scan_spacing, self.crop_shape) / self.shape

    @property
    def origin(self) -> np.ndarray:
        """The position of the first voxel's centre."""
        return np.multiply(self.scan_spacing, [side.start for side in self.crop]) + self.spacing / 2

    def labels_from_scan(self, classes: np.ndarray, ignore: int) -> np.ndarray:
        """Resample labels as nnU-Net does, but carry every annotated slice to its nearest target slice."""
        cropped = classes[self.crop]
        resampled = resample_labels(cropped, self.shape)
        if cropped.max() < ignore:
            return resampled
        for axis in (2, 1, 0):
            cropped = _carry(cropped, axis, self.shape[axis], ignore)
        return np.where(resampled == ignore, cropped, resampled)

    def slice_collisions(self, annotated: np.ndarray) -> int:
        """How many annotated slices land on the target slice of another that is not their neighbour."""
        sources = np.flatnonzero(annotated[self.crop[0]])
        targets = _nearest(self.crop_shape[0], self.shape[0])[sources]
        return int(np.sum((np.diff(targets) == 0) & (np.diff(sources) > 1)))

    def in_scan(self, box: Box) -> Box:
        """The scan's voxels that depend on nothing outside `box`."""
        sides = []
        for side, crop, (first, last) in zip(box, self.crop, self._sources, strict=True):
            start = bisect_left(first, side.start)
            sides.append(slice(crop.start + start, crop.start + max(bisect_left(last, side.stop), start)))
        return tuple(sides)

    def to_scan(self, values: torch.Tensor, box: Box) -> tuple[torch.Tensor, Box]:
        """Interpolate (channel, z, y, x) values over `box` onto the scan, and return them with their box."""
        target = self.in_scan(box)
        along_z, along_y, along_x = (
            weights[inside, side].to(values.device)
            for weights, inside, side in zip(self._weights, relative(target, self.crop), box, strict=True)
        )
        planes = (along_z @ values.float().flatten(2)).unflatten(2, values.shape[2:])
        return along_y @ (planes @ along_x.T), target

    @cached_property
    def _weights(self) -> list[torch.Tensor]:
        return self.way_back.matrices(self.shape, self.crop_shape)

    @cached_property
    def _sources(self) -> list[tuple[list[int], list[int]]]:
        """For each axis, the first and the last own voxel behind each voxel of the scan."""
        used = [weights.numpy() != 0 for weights in self._weights]
        return [
            (each.argmax(axis=1).tolist(), (each.shape[1] - 1 - each[:, ::-1].argmax(axis=1)).tolist())
            for each in used
        ]


def _nearest(length: int, other_length: int) -> np.ndarray:
    """For each index of an axis, the nearest index of the same axis cut into `other_length` parts."""
    return ((np.arange(length) + 0.5) * other_length / length).astype(int)


def _carry(classes: np.ndarray, axis: int, length: int, ignore: int) -> np.ndarray:
    source = np.moveaxis(classes, axis, 0)
    result = source[_nearest(length, len(source))]
    for plane, target in zip(source, _nearest(len(source), length), strict=True):
        np.copyto(result[target], plane, where=result[target] == ignore)
    return np.moveaxis(result, 0, axis)
