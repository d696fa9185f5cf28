"""The user's files, and the cases that they make."""

import filecmp
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nnseg_ext.data.case_table import CaseNote, read_case_table
from nnseg_ext.data.discovery import find_labelled, find_scans
from nnseg_ext.data.formats.dicom_series import series_layout
from nnseg_ext.data.grid import axis_directions
from nnseg_ext.data.inventory import skip_dicom_files
from nnseg_ext.data.labels import LabelSource, is_dicom_label, label_files, names_in, structure_names
from nnseg_ext.data.legend import legend_file
from nnseg_ext.data.names import Names
from nnseg_ext.data.sparse import SliceList, read_slice_lists
from nnseg_ext.data.volumes import data_file, is_dicom, stamps
from nnseg_ext.errors import InputError, Problems

_UID = re.compile(r"\d+(\.\d+){5,}")


@dataclass(frozen=True)
class Sources:
    """The user's files, and what the user says about them."""

    images: Path
    labels: Path
    names: Path | Names | None = None
    """By default every structure that the label files name."""
    unlabeled: Path | None = None
    sparse: bool | None = None
    """Whether an axial slice with nothing drawn on it was not annotated. None: ask if in doubt."""
    slices: Path | None = None
    """A JSON file with the annotated slices of some cases. It overrides `sparse` for those."""
    channels: Sequence[str] | None = None
    """Channel names, as in nnU-Net. By default `CT` for Hounsfield units, otherwise `MR`."""
    cases: Path | None = None
    """A table of patients, and of structures that a case did not annotate or does not have."""
    renumber: bool = False
    """Replace every case's name by a number. Cases from DICOM always get one."""
    keep_cases: int | None = None
    """Hide the labels of all but this many cases."""
    keep_every: int | None = None
    """Hide all but one axial slice in this many."""
    include: Callable[[str], bool] | None = None
    """Which of the scans in `images` to use, by name."""
    orientation: str | None = None
    """Where the stored axes point, such as `LPS`, in files whose header does not say."""

    def paths(self) -> list[Path]:
        return [each for each in vars(self).values() if isinstance(each, Path)]


@dataclass(frozen=True)
class SourceCase:
    name: str
    """In the data set."""
    images: list[Path]
    label: LabelSource | None
    slices: SliceList | None
    note: CaseNote
    """Its patient is the name of that patient's first case."""

    def stamps(self) -> list[str]:
        """Changes when one of its files is written again."""
        labels = label_files(self.label) if self.label else ()
        return stamps([*self.images, *labels, *filter(None, map(legend_file, labels[:1]))])


def gather(sources: Sources, problems: Problems) -> tuple[Names, list[SourceCase]]:
    if sources.orientation:
        axis_directions(sources.orientation)
    labelled, labels = find_labelled(sources.images, sources.labels, problems)
    scans = {name: scan.channels for name, scan in labelled.items()}
    if sources.include:
        scans = {name: paths for name, paths in scans.items() if sources.include(name)}
        labels = {name: path for name, path in labels.items() if name in scans}
    if not labels:
        problems.raise_any()
        raise InputError(f"{sources.labels}: no scan has labels.")
    names = _names(sources, list(labels.values()), problems)
    listed = read_slice_lists(sources.slices) if sources.slices else {}
    if unknown := sorted(listed.keys() - labels.keys()):
        problems.add(f"{sources.slices}: {', '.join(unknown)} is not among the labelled scans' names.")

    found = [(name, paths, labels.get(name)) for name, paths in scans.items()]
    if sources.unlabeled:
        for name, scan in find_scans(sources.unlabeled, problems, len(found[0][1])).items():
            # Copies under another name are found, and left out, when the data set is planned.
            if name not in scans or not _same(scan.channels[0], scans[name][0]):
                found.append((name, scan.channels, None))
    for _, paths, label in found:
        for file in (*paths, *(label_files(label) if label else ())):
            problems.skipped.pop(file, None)
        if is_dicom(paths[0]):
            skip_dicom_files(paths[0], problems)
    notes = read_case_table(sources.cases, names) if sources.cases else {}
    if unknown := sorted(notes.keys() - {name for name, *_ in found}):
        problems.add(
            f"{sources.cases}: {', '.join(unknown)} is not among the scans' names, such as {found[0][0]}."
        )
    if idle := sorted(
        name for name, note in notes.items() if note.absent and name not in labels.keys() | unknown
    ):
        problems.add(
            f"{sources.cases}: `absent` describes labels, and {', '.join(idle)} has none. Empty that cell."
        )

    cases = [
        SourceCase(name, paths, label, listed.get(name), notes.get(name, CaseNote()))
        for name, paths, label in found
    ]
    cases = _with_patients(_with_safe_names(cases, sources.renumber, problems))
    return names, _hide_labels(cases, sources.keep_cases) if sources.keep_cases else cases


def _same(first: Path, second: Path) -> bool:
    return first.samefile(second) or filecmp.cmp(data_file(first), data_file(second), shallow=False)


def _names(sources: Sources, labels: list[LabelSource], problems: Problems) -> Names:
    if sources.names is not None:
        return sources.names if isinstance(sources.names, Names) else Names.read(sources.names)
    lists = []
    for path in labels:
        with problems.caught():
            if (named := structure_names(path)) is None:
                if legend := legend_file(label_files(path)[0]):
                    return Names.read(legend)
                raise InputError(f"{sources.labels}: label maps do not name their values. Give --names.")
            lists.append(named)
    if not any(lists):
        problems.raise_any()
    return names_in(lists, sources.labels)


def may_identify(name: str, scan: Path | None, label: LabelSource | None) -> bool:
    """DICOM exports name their folders after patients and UIDs, so those names must go no further."""
    return bool((scan and is_dicom(scan)) or (label and is_dicom_label(label)) or _UID.search(name))


def patient_of(note: CaseNote, scan: Path | None) -> str:
    """As the table of cases or else a DICOM scan says. Empty if neither does."""
    layout = series_layout(scan) if scan and is_dicom(scan) and not note.patient else None
    return layout.patient if layout else note.patient


def numbered(number: int) -> str:
    return f"scan{number:04d}"


def _with_safe_names(cases: list[SourceCase], renumber: bool, problems: Problems) -> list[SourceCase]:
    renamed: dict[str, SourceCase] = {}
    for number, case in enumerate(cases, start=1):
        # nnU-Net takes a name that ends in _seg for another case's labels.
        name = re.sub(r"_seg$", "-seg", re.sub(r"[^\w.-]+", "_", case.name).lstrip("-."))
        if renumber or may_identify(case.name, case.images[0], case.label):
            name = numbered(number)
        if first := renamed.get(name.lower()):
            problems.add(
                f"{case.images[0]} and {first.images[0]} would both be case '{name}'. Rename or remove one."
            )
        renamed[name.lower()] = replace(case, name=name)
    return list(renamed.values())


def _with_patients(cases: list[SourceCase]) -> list[SourceCase]:
    first_cases: dict[str, str] = {}
    result = []
    for case in cases:
        patient = patient_of(case.note, case.images[0])
        pseudonym = first_cases.setdefault(patient, case.name) if patient else case.name
        result.append(replace(case, note=replace(case.note, patient=pseudonym)))
    return result


def _hide_labels(cases: list[SourceCase], keep: int) -> list[SourceCase]:
    """One fixed order, so the cases kept for a smaller number are among those kept for a larger."""
    labelled = [case.name for case in cases if case.label]
    if keep > len(labelled):
        raise InputError(f"--keep-cases is {keep}, but only {len(labelled)} scans have labels.")
    random.Random(0).shuffle(labelled)
    return [case if case.name in labelled[:keep] else replace(case, label=None) for case in cases]
