"""Named masks, which is what every label format but the plain label map holds."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nnseg_ext.errors import InputError
from nnseg_ext.geometry.grid import Box, Grid, bounding_box, relative

Wanted = Callable[[str], bool]
Spellings = tuple[str, ...]
"""A segment's name, and then any others that may stand for it."""
Piece = tuple[Box, np.ndarray]
"""A mask over a box of the scan's grid."""


@dataclass(eq=False)
class Segment:
    name: str
    pieces: list[Piece] = field(default_factory=list)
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


def joined(pieces: Sequence[Piece]) -> Piece:
    sides = zip(*(box for box, _ in pieces), strict=True)
    outer = tuple(slice(min(side.start for side in axis), max(side.stop for side in axis)) for axis in sides)
    result = np.zeros([side.stop - side.start for side in outer], bool)
    for box, mask in pieces:
        result[relative(box, outer)] |= mask
    return outer, result


def misplaced(file: object, own: Grid, scan: Grid) -> InputError:
    return InputError(f"{file}: on another grid: {own.mismatch(scan)}. Export it with its scan's geometry.")
