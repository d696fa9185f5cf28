"""The teacher's labels for unlabelled scans, and for the unannotated slices of labelled ones."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnseg_ext.data.components import keep_largest_pieces
from nnseg_ext.data.files import digest, read_json, stamp, write_json
from nnseg_ext.data.volumes import read_scan, write_volume
from nnseg_ext.inference.segmenter import Options, Segmenter
from nnseg_ext.planning.plans import TEACHER
from nnseg_ext.planning.store import StoredCase
from nnseg_ext.progress import track
from nnseg_ext.training.fold import Fold

log = logging.getLogger(__name__)


class PseudoLabels:
    """Label files in the teacher's folder, in the user's values. One that a person edited is kept."""

    def __init__(self, fold: Fold, device: torch.device) -> None:
        self.fold = fold
        self.device = device
        self.folder = fold.folder(TEACHER) / "pseudo_labels"
        self._private = self.folder / ".cache"

    def file(self, case: str) -> Path:
        return self.folder / f"{case}{self.fold.dataset.ending}"

    def prepare(self, cases: Sequence[str], configuration: str) -> None:
        """Bring these cases up to date with the teacher, and onto a configuration's grid."""
        self.fold.weights(TEACHER)  # Refuses a teacher that saw other folds.
        for case in track(cases, "Pseudo-labels"):
            self._write(case)
            self._resample(case, configuration)

    def load(self, case: str, configuration: str) -> StoredCase:
        return self.fold.store(configuration).load(case, self._stem(case, configuration))

    def doubt(self, case: str) -> dict[str, float]:
        """By structure, 1 minus the teacher's mean probability; 1 for a structure that it did not find."""
        return self._record(case).get("doubt", {}) if self.file(case).exists() else {}

    def _record(self, case: str) -> dict[str, Any]:
        file = self._private / f"{case}.json"
        return read_json(file) if file.exists() else {}

    @cached_property
    def _teacher(self) -> Segmenter:
        return self.fold.segmenter(TEACHER, Options(self.device, mirror=False))

    def _stem(self, case: str, configuration: str) -> Path:
        return self._private / self.fold.store(configuration).identifier / case

    def _write(self, case: str) -> None:
        file, record = self.file(case), self._record(case)
        teacher = stamp(self.fold.checkpoint(TEACHER))
        if file.exists():
            if record.get("teacher") == teacher:
                return
            if record.get("written") != digest(file.read_bytes()):
                log.warning(f"{file} was edited, so it is kept in place of the teacher's.")
                return
        dataset = self.fold.dataset
        scan, _ = dataset.read(dataset.cases[case])
        labelling = self._teacher.label(self._teacher.prepare(scan))
        classes = labelling.classes
        compact = [dataset.names.classes[name] for name in self.fold.plans.pipeline.largest_component]
        keep_largest_pieces(classes, compact)
        found = classes > 0
        voxels, certainty = (
            np.bincount(classes[found], weights, dataset.names.ignore)
            for weights in (None, labelling.probability[found])
        )
        doubt = {
            name: 1 - certainty[label] / max(voxels[label], 1)
            for name, label in dataset.names.classes.items()
        }
        write_volume(file, dataset.user_names.decode(self._under_true_labels(classes, case)), scan.grid)
        write_json(
            self._private / f"{case}.json",
            {"teacher": teacher, "written": digest(file.read_bytes()), "doubt": doubt},
        )

    def _resample(self, case: str, configuration: str) -> None:
        dataset, stem = self.fold.dataset, self._stem(case, configuration)
        spacing = self.fold.plans.configuration(configuration)["spacing"]
        source = [digest(self.file(case).read_bytes()), spacing, self.fold.plans.pipeline.data_signature]
        record_file = Path(f"{stem}.json")
        if record_file.exists() and read_json(record_file) == source:
            return
        grid = read_scan(dataset.cases[case].images[:1]).grid
        classes = dataset.user_names.read_labels(self.file(case), on=grid).voxels
        # True labels win over an edited file too.
        self.fold.store(configuration).save_other_labels(case, self._under_true_labels(classes, case), stem)
        write_json(record_file, source)

    def _under_true_labels(self, classes: np.ndarray, case: str) -> np.ndarray:
        """Pseudo-labels fill unannotated voxels, and the background with structures that nobody drew."""
        dataset = self.fold.dataset
        if dataset.cases[case].label is None:
            return classes
        labels = dataset.read_labels(dataset.cases[case]).voxels
        undrawn = (labels == 0) & np.isin(classes, dataset.not_annotated(case))
        return np.where((labels == dataset.names.ignore) | undrawn, classes, labels)
