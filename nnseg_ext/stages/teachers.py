"""The teachers of a fold together, and how far each is trusted."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch

from nnseg_ext.data.artifacts import Key, remembered
from nnseg_ext.data.locks import locked
from nnseg_ext.data.volumes import Volume
from nnseg_ext.evaluation.overlap import annotated_overlaps
from nnseg_ext.geometry.components import class_boxes, keep_largest_components, largest_component
from nnseg_ext.inference.labelling import Labelling
from nnseg_ext.inference.mixture import Mixture
from nnseg_ext.inference.segmenter import Segmenter
from nnseg_ext.planning.plans import TEACHER, TEACHER_3D
from nnseg_ext.planning.structures import is_one_piece
from nnseg_ext.progress import track

if TYPE_CHECKING:
    from nnseg_ext.training.fold import Fold

# The 2D teacher's part in a structure's probability. The first wins a tie, and holds without validation.
WEIGHTS = (0.5, 0.0, 1.0)
# The best of three is bound to gain a little. With less mean Dice than this, the 2D teacher is not run.
MIN_GAIN = 0.02
JUDGED_CASES = 5
# Pseudo-labels take half the time with this little overlap, and the student evens out the seams.
TILE_STEP = 0.75


@dataclass(frozen=True)
class Teachers:
    fold: Fold
    device: torch.device

    def label(self, scan: Volume) -> Labelling:
        if TEACHER_3D not in self.fold.networks:
            return self._slice_teacher.label(scan, soft=True)
        return self._mixture.label(scan, [self.weights])[0]

    @cached_property
    def weights(self) -> list[float]:
        """For each structure, the one that does best on the validation patients."""
        gain = np.mean(self.scores.max(axis=0) - self.scores[WEIGHTS.index(0)])
        is_idle = self.scores.any() and gain < MIN_GAIN
        return [0 if is_idle else WEIGHTS[best] for best in self.scores.argmax(axis=0)]

    @cached_property
    def scores(self) -> np.ndarray:
        """(weight, structure): Dice over all validation cases. It is 0 without any."""
        runs = [self.fold.networks[name].run for name in (TEACHER, TEACHER_3D)]
        # Labels are left out of the key: a corrected one must not change what the student has learnt from.
        with locked(folder := self.fold.records / "teachers", wait=True):
            return remembered(folder / "scores", Key.of(runs), self._score)

    @cached_property
    def compact(self) -> list[str]:
        """The structures that keep their largest component only."""
        pipeline, runs = self.fold.plans.pipeline, self.fold.pseudo_labels.needed_results()
        if not (pipeline.maybe_whole and runs):
            return list(pipeline.largest_component)
        with locked(folder := self.fold.records / "pieces", wait=True):
            return [*pipeline.largest_component, *remembered(folder / "whole", Key.of(runs), self._whole)]

    def _whole(self) -> list[str]:
        """Those whose drawn parts the teachers join into one piece."""
        dataset, shares = self.fold.dataset, defaultdict(list)
        for name in track(self.fold.split.sparse[:JUDGED_CASES], "Counting pieces"):
            scan, labels = dataset.read(case := dataset.cases[name])
            annotation = dataset.annotation(case, labels)
            classes = annotation.completed(self.label(scan).classes)
            drawn = class_boxes(annotation.classes)
            keep_largest_components(classes, drawn, annotation.codes)
            for label, box in class_boxes(classes).items():
                if label in drawn:
                    mask = classes[box] == label
                    shares[label].append(largest_component(mask).sum() / mask.sum())
        maybe = self.fold.plans.pipeline.maybe_whole
        return [name for name in maybe if is_one_piece(shares[dataset.names.classes[name]])]

    @cached_property
    def _slice_teacher(self) -> Segmenter:
        return self.fold.networks[TEACHER].segmenter(self.device)

    @cached_property
    def _mixture(self) -> Mixture:
        second = self.fold.networks[TEACHER_3D].segmenter(self.device)
        window = replace(second.window, step=max(second.window.step, TILE_STEP))
        return Mixture(self._slice_teacher, replace(second, window=window))

    def _score(self) -> np.ndarray:
        dataset, classes = self.fold.dataset, self.fold.dataset.names.classes
        both, sizes = np.zeros((2, len(WEIGHTS), len(classes)))
        for case in track(self.fold.split.validation, "Weighing the teachers"):
            scan, labels = dataset.read(dataset.cases[case])
            truth = dataset.annotation(dataset.cases[case], labels)
            for row, found in enumerate(
                self._mixture.label(scan, [[each] * len(classes) for each in WEIGHTS])
            ):
                keep_largest_components(
                    found.classes, map(classes.__getitem__, self.fold.plans.pipeline.largest_component)
                )
                overlaps = annotated_overlaps(truth, found.classes).values()
                both[row] += [each.both for each in overlaps]
                sizes[row] += [each.reference + each.predicted for each in overlaps]
        return 2 * both / np.maximum(sizes, 1)
