"""Scans whose slices are stacked at a slant, from a tilted gantry, or at changing distances."""

from dataclasses import dataclass

import nibabel as nib
import numpy as np

from nnseg_ext.geometry.grid import Grid

MIN_DEGREES = 0.5


@dataclass(frozen=True, eq=False)
class Straightening:
    """The way between a scan's own grid and an even, right-angled one, which networks and scores need.

    Uneven slices are interpolated at the finest of their distances. Slanted ones slide back by whole pixels,
    which is true to within half a pixel and can be undone exactly.
    """

    source: Grid
    even: Grid
    """With evenly spaced slices. It is `source` itself where that has them."""
    grid: Grid
    """Also right-angled. It is `even` itself where there is no tilt."""
    shifts: np.ndarray
    """(slice, [y, x]): where each slice of `even` starts on it."""

    @classmethod
    def of(cls, source: Grid) -> "Straightening":
        even = _evenly_spaced(source)
        axes, origin = nib.affines.to_matvec(even.index_affine)
        stack, plane = axes[:, 0], axes[:, 1:]
        drift = np.linalg.lstsq(plane, stack, rcond=None)[0]
        if np.linalg.norm(plane @ drift) < np.sin(np.radians(MIN_DEGREES)) * np.linalg.norm(stack):
            return cls(source, even, even, np.zeros((even.shape[0], 2), int))
        shifts = np.rint(np.arange(even.shape[0])[:, None] * drift).astype(int)
        first = shifts.min(axis=0)
        shape = (even.shape[0], *(even.shape[1:] + np.ptp(shifts, axis=0)).tolist())
        upright = np.column_stack([stack - plane @ drift, plane])[:, ::-1]
        grid = Grid(nib.affines.from_matvec(upright, origin + plane @ first), shape[::-1])
        return cls(source, even, grid, shifts - first)

    @property
    def notices(self) -> list[str]:
        done = {
            "its uneven slices were interpolated to even ones": self.even is not self.source,
            "its gantry tilt was straightened": self.grid is not self.even,
        }
        return [notice for notice, applies in done.items() if applies]

    def scan(self, voxels: np.ndarray) -> np.ndarray:
        """([channel,] z, y, x) intensities. New corners get the lowest value."""
        if voxels.ndim > 3 and self.grid is not self.source:
            return np.stack([self.scan(channel) for channel in voxels])
        if self.even is not self.source:
            slices = self.source.to_stored(voxels).T
            result = np.empty(self.even.stored_shape[::-1], voxels.dtype)
            for plane, place in zip(result, self._sources, strict=True):
                below = min(int(place), len(slices) - 2)
                blend = slices[below] * (below + 1 - place) + slices[below + 1] * (place - below)
                plane[...] = blend if voxels.dtype.kind == "f" else np.rint(blend)
            voxels = self.even.from_stored(result.T)
        return voxels if self.grid is self.even else self._slid(voxels, voxels.min())

    def labels(self, classes: np.ndarray, ignore: int | None = None) -> np.ndarray:
        """(z, y, x) classes. New corners are background, except on slices that are all `ignore`."""
        if self.even is not self.source:
            # Ties all go one way, so each thick slice gets the same number of thin ones.
            nearest = (self._sources + 0.499).astype(int)
            classes = self.even.from_stored(self.source.to_stored(classes)[:, :, nearest])
        if self.grid is self.even:
            return classes
        result = self._slid(classes, 0)
        if ignore is not None:
            result[classes.min(axis=(1, 2)) == ignore] = ignore
        return result

    def restore(self, voxels: np.ndarray) -> np.ndarray:
        """(z, y, x) values, back on the scan's own grid."""
        if self.grid is not self.even:
            voxels = np.stack([voxels[self._window(z)] for z in range(len(self.shifts))])
        if self.even is not self.source:
            voxels = self.source.from_stored(
                self.even.to_stored(voxels)[:, :, np.rint(self._places).astype(int)]
            )
        return voxels

    @property
    def _places(self) -> np.ndarray:
        """Where the source's slices lie among the even ones."""
        assert self.source.slice_positions is not None
        return self.source.slice_positions / self.source.slice_positions[-1] * (self.even.stored_shape[2] - 1)

    @property
    def _sources(self) -> np.ndarray:
        """Where the even slices lie among the source's."""
        return np.interp(np.arange(self.even.stored_shape[2]), self._places, np.arange(len(self._places)))

    def _slid(self, voxels: np.ndarray, fill: float) -> np.ndarray:
        result = np.full(self.grid.shape, fill, voxels.dtype)
        for z, plane in enumerate(voxels):
            result[self._window(z)] = plane
        return result

    def _window(self, z: int) -> tuple[int, slice, slice]:
        (y, x), (_, rows, columns) = self.shifts[z], self.even.shape
        return z, slice(y, y + rows), slice(x, x + columns)


def _evenly_spaced(source: Grid) -> Grid:
    if (positions := source.slice_positions) is None:
        return source
    # A single odd gap, where one distance gives way to the next, does not set the new one.
    gaps = np.diff(positions)
    steps = round(positions[-1] / np.maximum(gaps[1:], gaps[:-1]).min())
    return Grid(
        source.affine @ np.diag([1, 1, positions[-1] / steps, 1]), (*source.stored_shape[:2], steps + 1)
    )
