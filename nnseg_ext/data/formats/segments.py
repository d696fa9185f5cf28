"""Named masks, which is what every label format but the plain label map holds."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nnseg_ext.data.grid import Box, Grid, bounding_box, relative
from nnseg_ext.errors import InputError

Wanted = Callable[[str], bool]


@dataclass(eq=False)
class Segment:
    name: str
    pieces: list[tuple[Box, np.ndarray]] = field(default_factory=list)
    """Masks over boxes of the scan's grid."""
    overhangs: bool = False
    """Whether part of it lies outside the scan."""
    annotated: bool = False
    """Planning systems and editors list structures that nobody drew, so empty does not mean absent."""

    def add(self, mask: np.ndarray, corner: Iterable[int], shape: tuple[int, ...]) -> None:
        """Add a mask whose first voxel is at `corner` of a scan of this shape."""
        if (drawn := bounding_box(mask)) is None:
            return
        self.annotated = True
        box = tuple(slice(at + side.start, at + side.stop) for at, side in zip(corner, drawn, strict=True))
        inside = tuple(
            slice(max(side.start, 0), min(side.stop, n)) for side, n in zip(box, shape, strict=True)
        )
        self.overhangs |= inside != box
        if all(side.start < side.stop for side in inside):
            self.pieces.append((inside, mask[drawn][relative(inside, box)].copy()))

    def place(self, mask: np.ndarray, own: Grid, scan: Grid, file: Path) -> None:
        """Add a mask that has a grid of its own: the scan's, or one cut from it or extended."""
        if not mask.any():
            return
        if (corner := scan.corner_of(own)) is None:
            raise misplaced(file, own, scan)
        self.add(mask, corner, scan.shape)


def misplaced(file: Path, own: Grid, scan: Grid) -> InputError:
    return InputError(f"{file}: on another grid: {own.mismatch(scan)}. Export it with its scan's geometry.")
