"""The grid that a network works on, and the way between it and a scan's own grid."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from nnunetv2.preprocessing.resampling.resample_torch import resample_torch_simple
from torch.nn import functional

from nnseg_ext.data.grid import Box, Grid, whole


@dataclass(frozen=True, eq=False)
class Frame:
    """A crop of a scan, resampled. Positions are mm along (z, y, x) from the scan's first corner."""

    scan_shape: tuple[int, ...]
    scan_spacing: tuple[float, ...]
    crop: Box
    shape: tuple[int, ...]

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
        # int16, as the resampler writes -1 and counts in signed integers.
        resampled = resample_torch_simple(
            cropped[None].astype(np.int16), self.shape, is_seg=True, num_threads=torch.get_num_threads()
        )[0].astype(np.uint8)
        if cropped.max() != ignore:
            return resampled
        for axis in (2, 1, 0):
            cropped = _carry(cropped, axis, self.shape[axis], ignore)
        return np.where(resampled == ignore, cropped, resampled)

    def slice_collisions(self, annotated: np.ndarray) -> int:
        """How many annotated slices land on the target slice of another that is not their neighbour."""
        sources = np.flatnonzero(annotated[self.crop[0]])
        targets = _nearest(self.crop_shape[0], self.shape[0])[sources]
        return int(np.sum((np.diff(targets) == 0) & (np.diff(sources) > 1)))

    def to_scan(self, values: torch.Tensor, box: Box) -> tuple[torch.Tensor, Box]:
        """Interpolate (channel, z, y, x) values over `box` linearly onto the scan's grid.

        Returns them with their box in the scan: the voxels that depend on nothing outside `box`.
        """
        target = []
        for axis, (side, weights) in enumerate(zip(box, self._weights, strict=True)):
            covered = torch.nonzero(weights[:, side].sum(dim=1) > 1 - 1e-5)[:, 0]
            first = self.crop[axis].start + (int(covered[0]) if len(covered) else 0)
            target.append(slice(first, first + len(covered)))
        along_z, along_y, along_x = (
            weights[inside.start - crop.start : inside.stop - crop.start, side]
            for weights, inside, crop, side in zip(self._weights, target, self.crop, box, strict=True)
        )
        planes = (along_z @ values.float().flatten(2)).unflatten(2, values.shape[2:])
        return along_y @ (planes @ along_x.T), tuple(target)

    @cached_property
    def _weights(self) -> list[torch.Tensor]:
        """For each axis, the (scan voxel, own voxel) matrix of linear interpolation."""
        return [
            functional.interpolate(torch.eye(own)[None], size=scan, mode="linear")[0].T.contiguous()
            for own, scan in zip(self.shape, self.crop_shape, strict=True)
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
