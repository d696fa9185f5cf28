"""Imported labels or the teacher's: for unlabelled scans, and for what is unannotated in labelled ones."""

import logging
import time
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch

from nnseg_ext.data.components import keep_largest_pieces
from nnseg_ext.data.files import digest, remembered
from nnseg_ext.data.volumes import read_grid
from nnseg_ext.errors import enough_memory
from nnseg_ext.inference.labelling import Labelling
from nnseg_ext.inference.segmenter import Options, Segmenter
from nnseg_ext.planning.plans import TEACHER
from nnseg_ext.planning.store import Store, StoredCase
from nnseg_ext.progress import track
from nnseg_ext.training.fold import Fold

log = logging.getLogger(__name__)

# A teacher sees one slice at a time, and cuts a thin organ in two wherever it misses a slice.
GAP_MM = 6


class PseudoLabels:
    """Label files in the teacher's folder, in the user's values. One that a person edited is kept."""

    def __init__(self, fold: Fold, device: torch.device) -> None:
        self.fold = fold
        self.device = device
        self.files = fold.pseudo_files

    def prepare(self, cases: Sequence[str], configurations: Sequence[str]) -> None:
        """Bring these cases up to date with the teacher, and onto the configurations' grids."""
        teacher, stores = None, [self.fold.store(name) for name in configurations]
        if TEACHER in self.fold.stages:
            self.fold.checkpoint(TEACHER)
            teacher = self.fold.run(TEACHER)
        for case in track(cases, "Pseudo-labels"):
            signature = self.fold.dataset.case_signatures[case]
            with enough_memory(self.fold.dataset.cases[case].images[0], "Free some, or crop the scan."):
                self._write(case, digest([teacher, signature, self.fold.plans.pipeline.largest_component]))
            content = self.files.edit(case) or self.files.record(case)["written"][-1:]
            for store in stores:
                stem = self._stem(case, store)
                save = partial(self._resample, case, store, stem)
                remembered(Path(f"{stem}.source"), [content, signature], save)

    def load(self, case: str, store: Store) -> StoredCase:
        return store.load(case, self._stem(case, store))

    def doubt(self, case: str) -> dict[str, float]:
        """By structure, 1 minus the teacher's mean probability; 1 for a structure that it did not find."""
        return self.files.record(case).get("doubt", {}) if self.files.file(case).exists() else {}

    @cached_property
    def _teacher(self) -> Segmenter:
        return self.fold.segmenter(TEACHER, Options(self.device, mirror=False))

    def _stem(self, case: str, store: Store) -> Path:
        return self.files.private / store.signature / case

    def _write(self, case: str, source: str) -> None:
        file, started = self.files.file(case), time.monotonic()
        if file.exists() and self.files.record(case).get("source") == source:
            return
        if self.files.edit(case):
            log.warning(f"{file} was edited, so it is kept in place of the teacher's.")
            return
        dataset = self.fold.dataset
        scan = dataset.read_scan(dataset.cases[case])
        labelling = (
            self._teacher.label(scan, soft=True)
            if dataset.needs_teacher(case)
            else Labelling.empty(scan.grid.shape)
        )
        if imported := dataset.imported(case):
            given = dataset.names.read_labels(imported[0], scan.grid).voxels
            labelling.classes[np.isin(labelling.classes, imported[1])] = 0
            np.copyto(labelling.classes, given, where=given > 0)
        drawn = self._true_labels(case)
        # True slices join a structure's pieces, and tell which piece is real.
        classes = self._under(drawn, labelling.classes, case)
        compact = [dataset.names.classes[name] for name in self.fold.plans.pipeline.largest_component]
        keep_largest_pieces(classes, compact, drawn, [round(GAP_MM / mm) for mm in scan.grid.spacing])
        found = (classes > 0) & (classes == labelling.classes)
        assert labelling.probability is not None
        voxels, certainty = (
            np.bincount(classes[found], weights, dataset.names.ignore)
            for weights in (None, labelling.probability[found])
        )
        doubt = {
            name: 1 - certainty[label] / max(voxels[label], 1)
            for name, label in dataset.names.classes.items()
            if not imported or label not in imported[1]
        }
        values = dataset.user_names.decode(classes)
        self.files.write(
            case, values, scan.grid, {"source": source, "doubt": doubt, "seconds": time.monotonic() - started}
        )

    def _resample(self, case: str, store: Store, stem: Path) -> None:
        dataset = self.fold.dataset
        grid = (
            read_grid(dataset.cases[case].images[0], dataset.orientation) if self.files.edit(case) else None
        )
        classes = dataset.user_names.read_labels(self.files.file(case), grid, dataset.orientation).voxels
        # True labels win over an edited file too.
        store.save_other_labels(case, self._under(self._true_labels(case), classes, case), stem)

    def _true_labels(self, case: str) -> np.ndarray | None:
        files = self.fold.dataset.cases[case]
        return self.fold.dataset.read_labels(files).voxels if files.label else None

    def _under(self, drawn: np.ndarray | None, classes: np.ndarray, case: str) -> np.ndarray:
        """Pseudo-labels fill unannotated voxels, and the background with structures that nobody drew."""
        if drawn is None:
            return classes
        dataset = self.fold.dataset
        undrawn = (drawn == 0) & np.isin(classes, dataset.not_annotated(case))
        return np.where((drawn == dataset.names.ignore) | undrawn, classes, drawn)
