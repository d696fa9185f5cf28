"""The data sets of a study: links to the user's files, with test patients left out and labels hidden."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from nnseg_ext.data import dataset
from nnseg_ext.data.case_table import CASES_TABLE
from nnseg_ext.data.dataset import Dataset
from nnseg_ext.data.discovery import find_labelled
from nnseg_ext.data.files import write_json
from nnseg_ext.data.tables import write_table
from nnseg_ext.data.volumes import read_scan
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.errors import InputError, Problems
from nnseg_ext.planning.fingerprint import Fingerprint, content_hash, take_fingerprint
from nnseg_ext.planning.splits import Cohort
from nnseg_ext.progress import map_cases
from nnseg_ext.study.spec import Spec


@dataclass(frozen=True)
class Part:
    """What one run trains on, and the scans that it then predicts."""

    dataset: Dataset
    test_scans: Path


@dataclass(frozen=True)
class Cohorts:
    source: Dataset
    spec: Spec
    out: Path

    @property
    def workspace(self) -> Workspace:
        return Workspace.under(self.out / "work")

    def references(self) -> tuple[Path, Path | None]:
        """The folder of labels to score against, and their names file."""
        if self.spec.test_images is None or self.spec.test_labels is None:
            folder = self.out / "work" / "references"
            self._write(folder, self._cohort.labelled, [], [])
            return folder / dataset.LABELS, None
        self._check_test_set(self.spec.test_images, self.spec.test_labels)
        write_json(names := self.out / "work" / "names.json", self.source.user_names.to_json())
        return self.spec.test_labels, names

    def part(self, labels: int | Literal["all"], folds: int, fold: int) -> Part:
        cohort, tested = self._cohort, []
        if folds:
            if folds > len(cohort.patients):
                raise InputError(
                    f"{folds} folds need as many labelled patients, and there are {len(cohort.patients)}."
                )
            tested = cohort.make_splits(folds)[fold]["val"]
        held_out = {cohort.labelled[case] for case in tested}
        # One fixed order, so the patients kept for a smaller number are among those kept for a larger.
        patients = [
            patient
            for patient in random.Random(0).sample(cohort.patients, len(cohort.patients))
            if patient not in held_out
        ]
        if labels != "all" and labels > len(patients):
            raise InputError(
                f"The study asks for {labels} labelled patients, and only {len(patients)} can train."
            )
        kept = set(patients if labels == "all" else patients[:labels])
        labelled = [case for case, patient in cohort.labelled.items() if patient in kept]
        others = cohort.labelled | cohort.unlabelled
        hidden = [
            case for case, patient in others.items() if patient not in held_out and case not in labelled
        ]

        folder = (
            self.workspace.raw / f"Dataset001_{labels}_labelled{f'_fold_{fold}_of_{folds}' if folds else ''}"
        )
        self._write(folder, labelled, hidden, tested)
        return Part(
            Dataset(folder),
            self.spec.test_images.absolute() if self.spec.test_images else folder / "imagesTs",
        )

    @cached_property
    def _fingerprint(self) -> Fingerprint:
        return take_fingerprint(self.source, self.out / "work" / "fingerprint")

    @cached_property
    def _cohort(self) -> Cohort:
        return Cohort.of(self._fingerprint)

    def _check_test_set(self, images: Path, labels: Path) -> None:
        problems = Problems()
        scans = {name: scan.channels for name, scan in find_labelled(images, labels, problems)[0].items()}
        problems.raise_any()
        known = {facts.content: facts.case.name for facts in self._fingerprint.cases}
        hashes = map_cases(
            lambda files: content_hash(read_scan(files)), list(scans.values()), "Checking test scans"
        )
        for files, content in zip(scans.values(), hashes, strict=True):
            if content in known:
                problems.add(
                    f"{files[0]}: this test scan is the data set's case {known[content]}. Remove one."
                )
        problems.raise_any()

    def _write(
        self, folder: Path, labelled: Collection[str], hidden: Sequence[str], tested: Sequence[str]
    ) -> None:
        cases, ending = self.source.cases, self.source.ending
        for name, members in (
            (dataset.LABELLED_IMAGES, labelled),
            (dataset.UNLABELLED_IMAGES, hidden),
            ("imagesTs", tested),
        ):
            _link(
                folder / name,
                {
                    f"{case}_{i:04d}{ending}": file
                    for case in members
                    for i, file in enumerate(cases[case].images)
                },
            )
        _link(
            folder / dataset.LABELS,
            {f"{case}{ending}": file for case in labelled if (file := cases[case].label)},
        )
        _link(
            folder / dataset.PARTIAL,
            {file.name: file for case in labelled for file in self.source.partial_files(case)},
        )
        # Predictions are scored against the data set's own labels in its numbers, or the user's in theirs.
        dropped = ("dataset", "nnseg") if self.spec.folds else ("dataset",)
        description: dict[str, Any] = {k: v for k, v in self.source.description.items() if k not in dropped}
        write_json(folder / "dataset.json", description | {"numTraining": len(labelled)})
        patients, slugs = self._cohort.labelled | self._cohort.unlabelled, self.source.names.slugs
        rows = [
            (case, patients[case], ";".join(slugs[name] for name in cases[case].note.not_annotated))
            for case in labelled
        ]
        rows += [(case, patients[case], "") for case in hidden]
        write_table(folder / CASES_TABLE, ("case", "patient", "not_annotated"), rows)


def _link(folder: Path, files: dict[str, Path]) -> None:
    """Links that are right already stay, as jobs of an earlier call may be reading them."""
    folder.mkdir(parents=True, exist_ok=True)
    for link in folder.iterdir():
        if link.name not in files or link.resolve() != files[link.name].resolve():
            link.unlink()
    for name, file in files.items():
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(file.resolve())
