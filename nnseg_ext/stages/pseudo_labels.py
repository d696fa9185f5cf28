"""Imported labels or the teacher's: for unlabelled scans, and for what is undecided in labelled ones."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from nnseg_ext.data.artifacts import Key, remembered
from nnseg_ext.data.files import digest
from nnseg_ext.data.locks import locked
from nnseg_ext.data.volumes import read_grid
from nnseg_ext.errors import InputError, enough_memory
from nnseg_ext.geometry.components import busiest_point, keep_largest_components
from nnseg_ext.inference.labelling import Labelling
from nnseg_ext.planning.plans import PLANS_NAME, PSEUDO_LABELS, TEACHER, TEACHER_3D
from nnseg_ext.progress import track
from nnseg_ext.stages.base import Section, Stage, View
from nnseg_ext.stages.teacher import teacher_worth
from nnseg_ext.stages.teachers import TILE_STEP, Teachers
from nnseg_ext.training.pseudo_files import FOLDER, PseudoFiles

if TYPE_CHECKING:
    from nnseg_ext.planning.case_store import CaseStore, StoredCase
    from nnseg_ext.planning.planner import Planner
    from nnseg_ext.planning.plans import Plans

log = logging.getLogger(__name__)

# The most of the budget that it gets.
BUDGET_SHARE = 0.15
MIN_SHARD_CASES = 20
# A teacher sees one slice at a time, and cuts a thin organ in two wherever it misses a slice.
GAP_MM = 6
DOUBTS_LISTED, DOUBTS_SHOWN = 10, 3


class PseudoLabels(Stage):
    """Label files in the teacher's folder, in the user's values. One that a person edited is kept."""

    title = PSEUDO_LABELS

    @classmethod
    def is_wanted(cls, planner: Planner) -> bool:
        dataset, cases = planner.dataset, [*planner.cohort.partial, *planner.cohort.unlabelled]
        taught = planner.method.reads == "pseudo_labels"
        if any(map(dataset.imported, dataset.cases)):
            if not taught or not (count := sum(bool(dataset.imported(case)) for case in cases)):
                raise InputError(
                    "The imported pseudo-labels would have no effect: they fill in scans that are not fully "
                    "labelled, for the method teacher_student. Leave out --pseudo-labels."
                )
            reason = "they cover all, so no teacher is trained"
            if any(map(dataset.needs_teacher, cases)):
                reason = "a teacher adds the scans and structures that they lack"
            planner.decide(cls.title, f"imported for {count} of {len(cases)} scans", reason)
        return taught

    @classmethod
    def reserve(cls, planner: Planner) -> float:
        if (teacher := planner.sized.get("teacher")) is None:
            return 0
        pool = planner.unlabelled
        seconds = np.cumsum([planner.predict_seconds(teacher, [facts]) for facts in pool])
        planner.unlabelled = pool[: max(int(np.sum(seconds <= planner.seconds * BUDGET_SHARE)), 1)]
        if len(planner.unlabelled) < len(pool):
            reason = f"more would take over {BUDGET_SHARE:.0%} of the budget"
            planner.decide(cls.title, f"{len(planner.unlabelled)} of {len(pool)} unlabelled scans", reason)
        partly = [facts for facts in planner.fingerprint.labelled if not facts.complete]
        cases = partly + planner.unlabelled
        if not planner.settings.section("student").supervised_share:
            return planner.predict_seconds(teacher, cases)
        student, step = planner.sized["student"], max(planner.settings.tile_step, TILE_STEP)
        # A 2D teacher with little time is seldom run on more than the validation patients.
        slices = max(teacher_worth(planner), 1 / planner.settings.folds) * planner.predict_seconds(
            teacher, cases
        )
        return slices + student.scan_tiles(cases, step) * student.speed.tile

    @classmethod
    def names(cls, plans: Plans) -> list[str]:
        return [PSEUDO_LABELS] if plans.pipeline.taught else []

    @property
    def needs(self) -> list[str]:
        return [name for name in (TEACHER, TEACHER_3D) if name in self.fold.plans.configurations]

    @property
    def files(self) -> PseudoFiles:
        fold = self.fold
        imported = fold.results / f"imported__{fold.plans.name}" / f"fold_{fold.name}"
        # A study's runs may share one teacher and not the other.
        second = fold.networks[TEACHER_3D].owner if TEACHER_3D in self.needs else PLANS_NAME
        name = FOLDER if second == PLANS_NAME else f"{FOLDER}_{second}"
        return PseudoFiles(
            (fold.networks[TEACHER].folder if self.needs else imported) / name, fold.dataset.ending
        )

    def identity(self) -> Any:
        pipeline = self.fold.plans.pipeline
        return pipeline.unlabelled_limit, pipeline.largest_component, *pipeline.maybe_whole

    def compact(self, device: torch.device) -> list[str]:
        """The structures that are one piece, by their labels or by their completed ones."""
        return Teachers(self.fold, device).compact

    def result(self) -> dict[str, Any]:
        edits = self.files.edits(self.fold.split.pseudo_labelled)
        return {
            "its pseudo-labels": digest([edits, self.fold.plans.pipeline.largest_component])
        } | super().result()

    def shards(self, width: int) -> int:
        return min(width, math.ceil(len(self.fold.split.pseudo_labelled) / MIN_SHARD_CASES))

    def work(self, shard: int, shards: int, device: torch.device) -> None:
        readers = [
            name for name, stage in self.fold.networks.items() if stage.method.reads == "pseudo_labels"
        ]
        # Plans that share a teacher must not label the same case at the same time.
        with locked(self.files.private / f"shard{shard}", wait=True):
            self.prepare(self.fold.split.pseudo_labelled[shard::shards], readers, device)

    def prepare(self, cases: Sequence[str], configurations: Sequence[str], device: torch.device) -> None:
        """Bring these cases up to date with the teacher, and onto the configurations' grids."""
        fold, files, stores = self.fold, self.files, list(map(self.fold.store, configurations))
        for need in self.needs:
            fold.networks[need].checkpoint()
        teacher, results = Teachers(fold, device), self.needed_results()
        for case in track(cases, "Pseudo-labels"):
            signature = fold.dataset.case_signatures[case]
            with enough_memory(fold.dataset.cases[case].images[0], "Free some, or crop the scan."):
                self._write(case, Key.of(results, signature, fold.plans.pipeline.largest_component), teacher)
            key = Key.of(signature, files=[files.file(case)])
            for store in stores:
                remembered(
                    Path(f"{self._stem(case, store)}.source"), key, partial(self._resample, case, store)
                )

    def read(self, case: str, store: CaseStore) -> StoredCase:
        return store.load(case, self._stem(case, store))

    def seconds(self) -> float:
        return sum(self.files.record(case).get("seconds", 0) for case in self.fold.split.pseudo_labelled)

    def report(self, device: torch.device) -> Section | None:
        dataset, files = self.fold.dataset, self.files
        written = filter(lambda case: files.file(case).exists(), self.fold.split.pseudo_labelled)
        doubts = {case: own for case in written if (own := files.record(case).get("doubt"))}
        overall = {case: math.fsum(own.values()) / len(own) for case, own in doubts.items()}
        rows, views = [], list[View]()
        for case in sorted(overall, key=overall.__getitem__, reverse=True)[:DOUBTS_LISTED]:
            found = {name: doubt for name, doubt in doubts[case].items() if doubt < 1}
            weakest = max(found, key=found.__getitem__, default="")
            missing = ", ".join(name for name in doubts[case] if name not in found)
            rows.append((case, weakest, missing, f"{overall[case]:.2f}"))
            if len(views) < DOUBTS_SHOWN:
                scan = dataset.read_scan(dataset.cases[case])
                labels = dataset.user_names.read_labels(
                    files.file(case), scan.grid, dataset.orientation
                ).voxels
                labels[labels == dataset.names.ignore] = 0
                views.append(
                    View(case, scan, labels, busiest_point(labels == dataset.names.classes.get(weakest, -1)))
                )
        note = (
            "Doubt is 1 minus the teacher's probability, averaged over each structure and then over the "
            "structures. One that it did not find counts as 1. These scans gain most from being labelled or "
            "corrected."
        )
        if TEACHER_3D in self.needs and self.fold.split.validation:
            weights = zip(dataset.names.structures, Teachers(self.fold, device).weights, strict=True)
            listed = ", ".join(f"{name} {weight:g}" for name, weight in weights)
            note += f" The 2D teacher's weight beside the 3D one's, as validation chose it: {listed}."
        header = ["Case", "Least sure of", "Not found", "Doubt"]
        return Section("Pseudo-labels most in doubt", note, header, rows, 3, views) if rows else None

    def _stem(self, case: str, store: CaseStore) -> Path:
        return self.files.private / store.signature / case

    def _write(self, case: str, key: Key, teacher: Teachers) -> None:
        dataset, files, started = self.fold.dataset, self.files, time.monotonic()
        if files.file(case).exists() and files.record(case).get("source") == key.digest:
            return
        if files.edit(case):
            log.warning(f"{files.file(case)} was edited, so it is kept in place of the teacher's.")
            return
        scan = dataset.read_scan(dataset.cases[case])
        labelling = teacher.label(scan) if dataset.needs_teacher(case) else Labelling.empty(scan.grid.shape)
        if imported := dataset.imported(case):
            given = dataset.names.read_labels(imported[0], scan.grid).voxels
            labelling.classes[np.isin(labelling.classes, imported[1])] = 0
            np.copyto(labelling.classes, given, where=given > 0)
        classes, drawn = labelling.classes, None
        if dataset.cases[case].label:
            annotation = dataset.annotation(dataset.cases[case])
            classes, drawn = annotation.completed(classes), annotation.codes
        # True slices join a structure's components, and tell which of them is real.
        compact = [dataset.names.classes[name] for name in teacher.compact]
        keep_largest_components(classes, compact, drawn, [round(GAP_MM / mm) for mm in scan.grid.spacing])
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
        facts = {"source": key.digest, "doubt": doubt, "seconds": time.monotonic() - started}
        files.write(case, dataset.user_names.decode(classes), scan.grid, facts)

    def _resample(self, case: str, store: CaseStore) -> None:
        dataset = self.fold.dataset
        own = dataset.cases[case]
        grid = read_grid(own.images[0], dataset.orientation) if self.files.edit(case) else None
        classes = dataset.user_names.read_labels(self.files.file(case), grid, dataset.orientation).voxels
        # True labels win over an edited file too.
        classes = dataset.annotation(own).completed(classes) if own.label else classes
        store.save_other_labels(case, classes, self._stem(case, store))
