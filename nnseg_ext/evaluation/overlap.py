"""Dice, precision and recall. Selection, validation and `nnseg evaluate` all score through here."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from nnseg_ext.data.annotation import Annotation
from nnseg_ext.geometry.grid import bounding_box


@dataclass(frozen=True)
class Overlap:
    """Voxel counts of one structure. With both masks empty every score is NaN; with one empty, 0."""

    both: int
    reference: int
    predicted: int

    @property
    def dice(self) -> float:
        return self._share(2 * self.both, self.reference + self.predicted)

    @property
    def precision(self) -> float:
        return self._share(self.both, self.predicted)

    @property
    def recall(self) -> float:
        return self._share(self.both, self.reference)

    def _share(self, part: int, total: int) -> float:
        return part / max(total, 1) if self.reference or self.predicted else math.nan


def count_overlaps(
    reference: np.ndarray, prediction: np.ndarray, ignore: int, not_annotated: Collection[int] = ()
) -> dict[int, Overlap]:
    """For each class from 1 to `ignore` - 1, over the voxels that the reference does not ignore.

    A class that the reference did not annotate counts as empty in both, so it has no scores.
    """
    size = ignore + 1
    confusion = np.zeros((size, size), np.int64)
    if box := bounding_box((reference | prediction) > 0):
        for truth, guess in zip(reference[box], prediction[box], strict=True):
            pairs = truth.astype(np.intp) * size + guess
            confusion += np.bincount(pairs.ravel(), minlength=size * size).reshape(size, size)
    counted = confusion[:ignore]
    counted[:, 0] += counted[:, list(not_annotated)].sum(axis=1)
    counted[:, list(not_annotated)] = 0
    return {
        label: Overlap(int(counted[label, label]), int(counted[label].sum()), int(counted[:, label].sum()))
        for label in range(1, ignore)
    }


def annotated_overlaps(truth: Annotation, prediction: np.ndarray) -> dict[int, Overlap]:
    """Each class on the voxels that were decided for it."""
    return count_overlaps(truth.reference_for(prediction), prediction, truth.ignore, truth.not_annotated)


def mean_of_defined(scores: list[float]) -> float:
    defined = [score for score in scores if not math.isnan(score)]
    return sum(defined) / len(defined) if defined else math.nan
