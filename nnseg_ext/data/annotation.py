"""Labels that record, for each structure, which voxels a person decided."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

CODES = 256
# A slice that is decided on this share of its voxels shows outlines, and false structures. Strokes do not.
WHOLE_SHARE, SAMPLES = 0.6, 256


@dataclass(frozen=True, eq=False)
class Annotation:
    """Whole scans, slices in any plane, scribbles and slices drawn for one organ are all of this one kind."""

    codes: np.ndarray
    """(z, y, x): 0 is background, 1 to N are the structures, and N + 1 is where nothing was decided.

    A higher code is background for some structures, and leaves the others open.
    """
    undecided: np.ndarray
    """(code, class): true where nobody said whether a voxel with that code belongs to that class."""

    @classmethod
    def of(cls, classes: np.ndarray, ignore: int, not_annotated: Collection[int] = ()) -> "Annotation":
        """From a label map in which the classes `not_annotated` were drawn nowhere."""
        return cls(classes, undecided_table(ignore, not_annotated))

    @property
    def ignore(self) -> int:
        return self.undecided.shape[1]

    @property
    def not_annotated(self) -> list[int]:
        """The classes that were decided nowhere."""
        return np.flatnonzero(self.undecided[0]).tolist()

    @property
    def partial(self) -> list[list[int]]:
        """The classes that each of the higher codes leaves open."""
        return [np.flatnonzero(row).tolist() for row in self.undecided[self.ignore + 1 :]]

    @property
    def classes(self) -> np.ndarray:
        """As nnU-Net takes labels, where a voxel is background only if that was decided for all."""
        return np.minimum(self.codes, self.ignore) if self.partial else self.codes

    def decided(self, label: int) -> np.ndarray:
        """(z, y, x): true where a person said whether the voxel belongs to this class."""
        return ~self.undecided[:, label][self.codes]

    def whole_slices(self) -> list[np.ndarray]:
        """For z, y and x, (slice, class): true where the slice was annotated for that class.

        A class that is decided nearly everywhere has its axial slices alone, so no voxel counts twice.
        """
        random, shares = np.random.default_rng(0), []
        for axis in range(3):
            planes = np.moveaxis(self.codes, axis, 0)
            rows, columns = random.integers(planes.shape[1:], size=(SAMPLES, 2)).T
            shares.append(1 - self.undecided[planes[:, rows, columns]].mean(axis=1))
        sparse = shares[0].mean(axis=0) < 0.9 * WHOLE_SHARE
        return [(own >= WHOLE_SHARE) & (sparse | (axis == 0)) for axis, own in enumerate(shares)]

    def completed(self, guess: np.ndarray) -> np.ndarray:
        """A label map with the person's word where there is one, and the classes of `guess` elsewhere."""
        drawn = (self.codes > 0) & (self.codes < self.ignore)
        return np.where(drawn, self.codes, guess * self._is_open(guess))

    def reference_for(self, prediction: np.ndarray) -> np.ndarray:
        """Classes to score against. A voxel counts as background if what was predicted there is ruled out."""
        if not self.partial:
            return self.codes
        return self.classes * ((self.codes <= self.ignore) | self._is_open(prediction))

    def under(self, later: "Annotation") -> tuple["Annotation", bool]:
        """Both together, where `later` wins whatever it decided. Also gives whether they disagree."""
        ignore, pairs = self.ignore, self.codes.astype(np.uint16) * CODES + later.codes
        counts = sum(np.bincount(plane.ravel(), minlength=CODES**2) for plane in pairs)
        rows = [*(self.undecided[: ignore + 1] & later.undecided[: ignore + 1])]
        known = {rows[code].tobytes(): code for code in (0, ignore)}
        lookup, disagree = np.zeros(CODES**2, np.uint8), False
        # Should the codes run out, the rarest kinds of voxel are the ones to be ignored.
        for pair in np.argsort(counts)[::-1][: np.count_nonzero(counts)].tolist():
            below, above = divmod(pair, CODES)
            if 0 < above < ignore:
                lookup[pair] = above
                disagree |= below != above and not self.undecided[below, above]
            elif 0 < below < ignore and later.undecided[above, below]:
                lookup[pair] = below
            else:
                row = self.undecided[below] & later.undecided[above]
                if row.tobytes() not in known and len(rows) < CODES:
                    known[row.tobytes()] = len(rows)
                    rows.append(row)
                lookup[pair] = known.get(row.tobytes(), ignore)
                disagree |= 0 < below < ignore
        return Annotation(lookup[pairs], np.array(rows)), disagree

    def _is_open(self, classes: np.ndarray) -> np.ndarray:
        # `classes` may ignore a voxel too, which is open wherever the background is not sure.
        table = np.column_stack([self.undecided, np.arange(len(self.undecided)) >= self.ignore])
        return np.stack([table[codes, own] for codes, own in zip(self.codes, classes, strict=True)])


def undecided_table(
    ignore: int, not_annotated: Collection[int] = (), partial: Collection[Collection[int]] = ()
) -> np.ndarray:
    """An annotation's `undecided`, from its `not_annotated` and its `partial`."""
    table = np.zeros((ignore + 1 + len(partial), ignore), bool)
    table[:, list(not_annotated)] = table[ignore, 1:] = True
    for row, labels in zip(table[ignore + 1 :], partial, strict=True):
        row[list(labels)] = True
    return table
