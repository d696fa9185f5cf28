"""Where a file's voxels lie in the patient.

In memory every array is in one orientation, that of nnU-Net's reorienting readers: its last three axes
(z, y, x) run towards the head, the front and the patient's right. A `Grid` converts to and from the
order in which one file stores its voxels.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product

import nibabel as nib
import numpy as np
from nibabel import orientations

from nnseg_ext.errors import InputError

Box = tuple[slice, ...]

PLANES = ("axial", "coronal", "sagittal")
"""Across z, y and x."""
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
MAX_VOXELS = 2_000_000_000
# Two grids are the same if no voxel is further off than this share of the smallest voxel edge.
GRID_TOLERANCE = 0.1


@dataclass(frozen=True, eq=False)
class Grid:
    affine: np.ndarray
    """From stored voxel indices to RAS millimetres."""
    stored_shape: tuple[int, ...]
    """Three axes, and any trailing axes of length 1."""
    header: nib.Nifti1Header | None = field(default=None, repr=False)
    """The geometry fields of a NIfTI source, so that results repeat them exactly."""
    oriented: bool = True
    """False where the file gives no orientation. The user has stated it then, and the origin is unknown."""
    slice_positions: np.ndarray | None = None
    """Of uneven slices, along the third stored axis. The unit is the affine's step, their mean distance."""

    @classmethod
    def stated(
        cls,
        file: object,
        orientation: str | None,
        spacing: np.ndarray,
        shape: tuple[int, ...],
        header: nib.Nifti1Header | None = None,
    ) -> "Grid":
        """For a file that gives no orientation, which is refused unless the user states one."""
        if orientation is None:
            raise InputError(
                f"{file}: its header gives no orientation, so left cannot be told from right. Export it with "
                "one, or say where its three axes "
                "point, as in --orientation LPS (left, posterior, superior)."
            )
        affine = nib.affines.from_matvec(axis_directions(orientation) * spacing)
        return cls(affine, shape, header, oriented=False)

    @property
    def orientation(self) -> str:
        """Where the stored axes point, such as `LPS`."""
        return "".join(orientations.ornt2axcodes(self._orientation))

    @cached_property
    def _orientation(self) -> np.ndarray:
        return orientations.io_orientation(self.affine)

    @cached_property
    def stored_axes(self) -> tuple[int, ...]:
        """The stored axis behind z, y and x."""
        return tuple(int(axis) for axis in np.argsort(self._orientation[:, 0])[::-1])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored_shape[axis] for axis in self.stored_axes)

    @property
    def spacing(self) -> tuple[float, ...]:
        """Millimetres along z, y and x."""
        return tuple(self.stored_spacing[axis] for axis in self.stored_axes)

    @cached_property
    def stored_spacing(self) -> tuple[float, ...]:
        lengths = np.linalg.norm(self.affine[:3, :3], axis=0)
        # A turned affine gives 3.0000002 for 3, which decides a distance that equals a tolerance.
        if self.header is not None and np.allclose(stated := self.header["pixdim"][1:4], lengths, rtol=1e-4):
            return tuple(stated.tolist())
        return tuple(lengths.tolist())

    @cached_property
    def index_affine(self) -> np.ndarray:
        """From (z, y, x) to RAS millimetres."""
        upright = self.affine @ orientations.inv_ornt_aff(self._orientation, self.stored_shape[:3])
        return upright[:, [2, 1, 0, 3]]

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine))) / 1000

    def from_stored(self, voxels: np.ndarray) -> np.ndarray:
        """(i, j, k[, channel]) as stored to ([channel,] z, y, x), without a copy."""
        return orientations.apply_orientation(voxels, self._orientation).T

    def to_stored(self, voxels: np.ndarray) -> np.ndarray:
        back = orientations.ornt_transform(orientations.axcodes2ornt("RAS"), self._orientation)
        return orientations.apply_orientation(voxels.T, back)

    def slice_index(self, stored_index: int, axis: int = 0) -> int:
        """Where along z, y or x the slice lies that the file stores at `stored_index`, and the reverse."""
        upwards = self._orientation[self.stored_axes[axis], 1] > 0
        return stored_index if upwards else self.shape[axis] - 1 - stored_index

    def evened(self, points: np.ndarray) -> np.ndarray:
        """RAS points on unevenly spaced slices, moved to where the affine puts those slices."""
        if (positions := self.slice_positions) is None:
            return points
        steps = nib.affines.apply_affine(np.linalg.inv(self.affine), points)[..., 2]
        lags = np.interp(steps, positions, np.arange(len(positions)) - positions)
        return points + lags[..., None] * self.affine[:3, 2]

    def laid_on(self, scan: "Grid") -> "Grid":
        """A label file's grid. Where it or its scan has no origin, equal sizes mean the same voxels."""
        if self.oriented and not scan.oriented:
            # The editor made its header up, and kept the scan's order of voxels.
            ours, theirs = ((*each.stored_shape[:3], *each.stored_spacing) for each in (self, scan))
            return scan if np.allclose(ours, theirs, rtol=1e-3) else self
        if (
            not self.oriented
            and self.shape == scan.shape
            and np.allclose(self.spacing, scan.spacing, rtol=1e-3)
        ):
            back = np.linalg.inv(self.index_affine) @ self.affine
            return Grid(scan.index_affine @ back, self.stored_shape)
        return self

    def mismatch(self, other: "Grid") -> str | None:
        """Why two grids do not hold the same voxels in the patient, whatever their stored order."""
        if self.shape != other.shape:
            return f"it has {_dimensions(self)} against {_dimensions(other)}"
        offset = float(np.linalg.norm(self._corners() - other._corners(), axis=1).max())
        if offset > GRID_TOLERANCE * min(self.spacing):
            return f"its voxels lie up to {offset:.1f} mm away"
        return None

    def corner_of(self, part: "Grid") -> tuple[int, ...] | None:
        """The (z, y, x) of the first voxel of a grid that was cut from this one, or extends it.

        None if its voxels are not this grid's, or if it has this size but lies elsewhere.
        """
        indices = nib.affines.apply_affine(np.linalg.inv(self.index_affine), part._corners())
        corner = np.rint(indices[0])
        off = np.linalg.norm((indices - corner - part._corner_indices()) * self.spacing, axis=1).max()
        if off > GRID_TOLERANCE * min(self.spacing) or (part.shape == self.shape and corner.any()):
            return None
        return tuple(corner.astype(int).tolist())

    def _corner_indices(self) -> np.ndarray:
        return np.array(list(product(*((0, length - 1) for length in self.shape))))

    def _corners(self) -> np.ndarray:
        return nib.affines.apply_affine(self.index_affine, self._corner_indices())


def axis_directions(orientation: str) -> np.ndarray:
    """(RAS, stored axis), from three letters that say where the stored axes point."""
    letters = orientation.strip().upper()
    directions = np.array(
        [[(letter == to) - (letter == away) for letter in letters] for to, away in ("RL", "AP", "SI")]
    )
    if len(letters) != 3 or not np.abs(directions).sum(axis=1).all():
        raise InputError(
            f"'{orientation}' is no orientation. Give three letters, such as LPS: one of L and R, one of A "
            "and P, and one of S and I, in the order of the stored axes."
        )
    return directions.astype(float)


def check_shape(file: object, shape: tuple[int, ...]) -> None:
    if len(shape) < 3 or min(shape) < 1:
        raise InputError(f"{file}: its shape is {shape}, and a 3D volume is needed.")
    if math.prod(shape) > MAX_VOXELS:
        raise InputError(f"{file}: its shape {shape} is past the limit of {MAX_VOXELS:,} voxels. Crop it.")


def _dimensions(grid: Grid) -> str:
    shape, spacing = (
        " x ".join(f"{value:.4g}" for value in each[::-1]) for each in (grid.shape, grid.spacing)
    )
    return f"{shape} voxels of {spacing} mm"


def bounding_box(mask: np.ndarray, margin: int = 0) -> Box | None:
    """The box around a mask's true voxels, or None if it has none."""
    box: list[slice] = []
    for axis, length in enumerate(mask.shape):
        others = tuple(other for other in range(mask.ndim) if other != axis)
        found = np.flatnonzero(mask[tuple(box)].any(axis=others))
        if not found.size:
            return None
        box.append(slice(max(int(found[0]) - margin, 0), min(int(found[-1]) + 1 + margin, length)))
    return tuple(box)


def whole(shape: tuple[int, ...]) -> Box:
    return tuple(slice(0, length) for length in shape)


def plane_box(axis: int, index: int) -> Box:
    """One slice across z, y or x."""
    return tuple(slice(index, index + 1) if each == axis else slice(None) for each in range(3))


def relative(box: Box, outer: Box) -> Box:
    """`box` as an index into an array that covers `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True))


def inside(box: Box, outer: Box) -> Box:
    """The way back from `relative`."""
    return tuple(slice(a.start + b.start, a.stop + b.start) for a, b in zip(box, outer, strict=True))


def grown(box: Box, margin: int, shape: tuple[int, ...]) -> Box:
    return tuple(
        slice(max(s.start - margin, 0), min(s.stop + margin, n)) for s, n in zip(box, shape, strict=True)
    )
