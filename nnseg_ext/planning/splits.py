"""Which patients train and which validate."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from nnunetv2.utilities.crossval_split import generate_crossval_split
from scipy.cluster.hierarchy import DisjointSet

from nnseg_ext.data.files import read_json, write_json
from nnseg_ext.errors import InputError
from nnseg_ext.planning.fingerprint import Fingerprint
from nnseg_ext.planning.plans import PLANS_NAME, Pipeline

SPLITS_FILE = "splits_final.json"
PATIENTS_FILE = f"{PLANS_NAME}_patients.json"
# nnU-Net's own, so that both give the same folds where each patient has one scan.
SPLIT_SEED = 12345

# Validation tells nothing where most structures are outlined on fewer slices.
MIN_VALIDATION_SLICES = 4
# Filling in more would take the time that a run without a teacher is short of.
MAX_COMPLETED = 12

FoldName = int | str


@dataclass(frozen=True)
class Cohort:
    labelled: dict[str, str]
    """Each case's patient."""
    unlabelled: dict[str, str]
    partial: list[str]
    """The labelled cases with unannotated voxels or structures."""
    sparse: list[str]
    """Those of them with unannotated voxels."""
    outlines: dict[str, dict[str, int]] = field(default_factory=dict)
    """By labelled case and class, on how many slices it is outlined. Strokes outline nothing."""

    @classmethod
    def of(cls, fingerprint: Fingerprint) -> "Cohort":
        """Copies of one scan count as one patient, and an unlabelled copy is left out."""
        groups = DisjointSet(facts.case.name for facts in fingerprint.cases)
        first: dict[tuple[str, str], str] = {}
        copies = set()
        for facts in (*fingerprint.labelled, *fingerprint.unlabelled):
            name = facts.case.name
            if ("scan", facts.content) in first:
                copies.add(name)
            for key in (("scan", facts.content), ("patient", facts.case.patient)):
                groups.merge(first.setdefault(key, name), name)
        patients = {name: min(group) for group in groups.subsets() for name in group}
        return cls(
            labelled={f.case.name: patients[f.case.name] for f in fingerprint.labelled},
            unlabelled={
                f.case.name: patients[f.case.name]
                for f in fingerprint.unlabelled
                if f.case.name not in copies
            },
            partial=[facts.case.name for facts in fingerprint.labelled if not facts.complete],
            sparse=[facts.case.name for facts in fingerprint.labelled if facts.sparse],
            outlines={
                facts.case.name: {str(label): shape.slices for label, shape in facts.shapes.items()}
                for facts in fingerprint.labelled
            },
        )

    @property
    def patients(self) -> list[str]:
        return sorted(set(self.labelled.values()))

    @property
    def to_complete(self) -> list[str]:
        """The cases whose labels a model without a teacher fills in."""
        return self.partial if len(self.partial) <= MAX_COMPLETED else []

    def make_splits(self, folds: int) -> list[dict[str, list[str]]]:
        return [
            {
                role: [case for case, patient in self.labelled.items() if patient in split[role]]
                for role in split
            }
            for split in generate_crossval_split(self.patients, SPLIT_SEED, min(folds, len(self.patients)))
        ]

    def validation_splits(self, folds: int, min_patients: int) -> list[dict[str, list[str]]]:
        """nnU-Net's folds, unless patients differ in how much of them is drawn."""
        if not self.sparse:
            return self.make_splits(folds)
        return self.grow_splits([], (), min(folds, len(self.patients)), min_patients)

    def can_score(self, cases: Collection[str]) -> bool:
        """Whether these cases outline enough to choose between networks."""
        if not cases or not set(cases) <= set(self.sparse):
            return bool(cases)
        own = self._outlined(cases)
        return median(own[label] for label in self._outlined(self.labelled) or [""]) >= MIN_VALIDATION_SLICES

    def _outlined(self, cases: Collection[str]) -> Counter[str]:
        return sum((Counter(self.outlines.get(case, {})) for case in cases), Counter())

    def grow_splits(
        self, earlier: list[dict[str, list[str]]], trained: Collection[str], folds: int, min_patients: int = 0
    ) -> list[dict[str, list[str]]]:
        """Patients keep their folds, and a new one joins the smallest that it may.

        Fold 0 takes those that show the most structures, but none that has `trained` or that training cannot
        spare. Whole scans can be spared from `min_patients` of them on. Strokes validate in no fold.
        """
        cases = {patient: list[str]() for patient in self.patients}
        for case, patient in self.labelled.items():
            cases[patient].append(case)
        outlined = {patient: self._outlined(own) for patient, own in cases.items()}
        whole = {patient for case, patient in self.labelled.items() if case not in self.sparse}
        fair_share = sum(own.total() for own in outlined.values()) / folds

        def is_spare(patient: str) -> bool:
            return len(whole) >= min_patients if patient in whole else outlined[patient].total() <= fair_share

        seen = {self.labelled[case] for case in trained if case in self.labelled}
        homes = {
            self.labelled[case]: fold
            for fold, split in enumerate(earlier)
            for case in split["val"]
            if case in self.labelled
        }
        homes = {patient: fold for patient, fold in homes.items() if fold or patient not in seen}
        numbers = range(max(folds, len(earlier)))
        for patient in sorted(
            cases, key=lambda own: (own in seen, len(outlined[own]), own in whole), reverse=True
        ):
            if patient not in homes and (patient in whole or outlined[patient]):
                is_full = Counter(homes.values())[0] >= max(len(cases) // folds, 1)
                allowed = numbers[patient in seen or is_full or not is_spare(patient) :]
                homes[patient] = min(allowed, key=Counter(homes.values()).__getitem__)
        return [
            {
                role: [
                    case
                    for case, patient in self.labelled.items()
                    if (homes.get(patient) == fold) == (role == "val")
                ]
                for role in ("train", "val")
            }
            for fold in numbers
        ]

    def check(self, splits: list[dict[str, list[str]]], file: Path) -> None:
        for fold, split in enumerate(splits):
            if unknown := sorted({*split["train"], *split["val"]} - self.labelled.keys()):
                raise InputError(
                    f"{file}: {', '.join(unknown)} is no labelled case. Mend or delete the file."
                )
            validating = {self.labelled[case] for case in split["val"]}
            if leaked := [case for case in split["train"] if self.labelled[case] in validating]:
                raise InputError(
                    f"{file}: fold {fold} trains on {', '.join(leaked)}, whose patient also validates. "
                    "Mend the file, or delete it and plan again."
                )


@dataclass(frozen=True)
class Split:
    """The cases of one fold. No validation patient is in any other list."""

    train: list[str]
    validation: list[str]
    unlabelled: list[str]
    partial: list[str]
    """The training cases with unannotated voxels or structures."""
    sparse: list[str]
    """Those of them with unannotated voxels."""

    @property
    def pseudo_labelled(self) -> list[str]:
        return self.partial + self.unlabelled


def write_splits(preprocessed: Path, cohort: Cohort, splits: list[dict[str, list[str]]] | None) -> None:
    write_json(preprocessed / PATIENTS_FILE, vars(cohort))
    if splits is not None:
        write_json(preprocessed / SPLITS_FILE, splits)


def read_cohort(preprocessed: Path) -> Cohort:
    return Cohort(**read_json(preprocessed / PATIENTS_FILE))


def read_split(preprocessed: Path, pipeline: Pipeline, fold: FoldName) -> Split:
    cohort = read_cohort(preprocessed)
    train, validation = list(cohort.labelled), []
    if fold != "all" and pipeline.validates:
        file = preprocessed / SPLITS_FILE
        splits = read_json(file)
        cohort.check(splits, file)
        if not 0 <= int(fold) < len(splits):
            raise InputError(f"{file} has folds 0 to {len(splits) - 1}. Choose one of them, or all.")
        train, validation = splits[int(fold)]["train"], splits[int(fold)]["val"]
    held_out = {cohort.labelled[case] for case in validation}
    unlabelled = [case for case, patient in cohort.unlabelled.items() if patient not in held_out]
    partial, sparse = ([case for case in train if case in kind] for kind in (cohort.partial, cohort.sparse))
    return Split(train, validation, unlabelled[: pipeline.unlabelled_limit], partial, sparse)
