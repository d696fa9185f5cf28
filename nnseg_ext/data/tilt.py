"""Scans from a tilted gantry, whose slices are stacked at a slant."""

from dataclasses import dataclass

import nibabel as nib
import numpy as np

from nnseg_ext.data.grid import Grid

MIN_DEGREES = 0.5


@dataclass(frozen=True, eq=False)
class Tilt:
    """Slides each slice back by whole pixels onto a right-angled grid.

    That is true to within half a pixel, and unlike interpolation it can be undone exactly.
    """

    source: Grid
    grid: Grid
    """The right-angled one. It is `source` itself where there is no tilt."""
    shifts: np.ndarray
    """(slice, [y, x]): where each slice starts on it."""

    @classmethod
    def of(cls, source: Grid) -> "Tilt":
        axes, origin = nib.affines.to_matvec(source.index_affine)
        stack, plane = axes[:, 0], axes[:, 1:]
        drift = np.linalg.lstsq(plane, stack, rcond=None)[0]
        if np.linalg.norm(plane @ drift) < np.sin(np.radians(MIN_DEGREES)) * np.linalg.norm(stack):
            return cls(source, source, np.zeros((source.shape[0], 2), int))
        shifts = np.rint(np.arange(source.shape[0])[:, None] * drift).astype(int)
        first = shifts.min(axis=0)
        shape = (source.shape[0], *(source.shape[1:] + np.ptp(shifts, axis=0)).tolist())
        upright = np.column_stack([stack - plane @ drift, plane])[:, ::-1]
        return cls(
            source,
            Grid(nib.affines.from_matvec(upright, origin + plane @ first), shape[::-1]),
            shifts - first,
        )

    def straighten(self, voxels: np.ndarray, fill: float | None = None) -> np.ndarray:
        """([channel,] z, y, x). The new corners get `fill`, by default the lowest value."""
        if self.grid is self.source:
            return voxels
        result = np.full(
            (*voxels.shape[:-3], *self.grid.shape), voxels.min() if fill is None else fill, voxels.dtype
        )
        for z in range(len(self.shifts)):
            result[(..., *self._window(z))] = voxels[..., z, :, :]
        return result

    def restore(self, voxels: np.ndarray) -> np.ndarray:
        if self.grid is self.source:
            return voxels
        return np.stack([voxels[self._window(z)] for z in range(len(self.shifts))])

    def _window(self, z: int) -> tuple[int, slice, slice]:
        (y, x), (_, rows, columns) = self.shifts[z], self.source.shape
        return z, slice(y, y + rows), slice(x, x + columns)
