"""The teacher's labels for unlabelled scans, and for the unannotated slices of labelled ones."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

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

    @cached_property
    def _teacher(self) -> Segmenter:
        return self.fold.segmenter(TEACHER, Options(self.device, mirror=False))

    def _stem(self, case: str, configuration: str) -> Path:
        return self._private / self.fold.store(configuration).identifier / case

    def _write(self, case: str) -> None:
        file, record_file = self.file(case), self._private / f"{case}.json"
        teacher = stamp(self.fold.checkpoint(TEACHER))
        if file.exists():
            record = read_json(record_file) if record_file.exists() else {}
            if record.get("teacher") == teacher:
                return
            if record.get("written") != digest(file.read_bytes()):
                log.warning(f"{file} was edited, so it is kept in place of the teacher's.")
                return
        dataset = self.fold.dataset
        scan, labels = dataset.read(dataset.cases[case])
        classes = self._teacher.label(self._teacher.prepare(scan)).classes
        compact = [dataset.names.classes[name] for name in self.fold.plans.pipeline.largest_component]
        keep_largest_pieces(classes, compact)
        if labels:
            classes = np.where(labels.voxels == dataset.names.ignore, classes, labels.voxels)
        write_volume(file, dataset.user_names.decode(classes), scan.grid)
        write_json(record_file, {"teacher": teacher, "written": digest(file.read_bytes())})

    def _resample(self, case: str, configuration: str) -> None:
        dataset, store, stem = (
            self.fold.dataset,
            self.fold.store(configuration),
            self._stem(case, configuration),
        )
        spacing = self.fold.plans.configuration(configuration)["spacing"]
        source = [digest(self.file(case).read_bytes()), spacing, self.fold.plans.pipeline.data_signature]
        record_file = Path(f"{stem}.json")
        if record_file.exists() and read_json(record_file) == source:
            return
        files = dataset.cases[case]
        grid = read_scan(files.images[:1]).grid
        classes = dataset.user_names.read_labels(self.file(case), on=grid).voxels
        if files.label:
            # True labels win over an edited file too.
            labels = dataset.names.read_labels(files.label).voxels
            classes = np.where(labels == dataset.names.ignore, classes, labels)
        store.save_other_labels(case, classes, stem)
        write_json(record_file, source)
