"""The user's files, and the cases that they make."""

import filecmp
import random
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from nnseg_ext.data.case_table import CaseNote, read_case_table
from nnseg_ext.data.discovery import Scan, find_labelled, find_scans, require_labels, skip_series
from nnseg_ext.data.files import digest, visible_entries
from nnseg_ext.data.formats.dicom_series import series_layout
from nnseg_ext.data.inventory import Inventory, skip_beside_slices
from nnseg_ext.data.labels import LabelSource, is_dicom_label, label_files, names_in, structure_names
from nnseg_ext.data.layers import Correction
from nnseg_ext.data.legend import NAMES, legend_file
from nnseg_ext.data.names import Names
from nnseg_ext.data.pairing import pair
from nnseg_ext.data.rounds import CHECKED, DONE, PROPOSALS, TASKS, Assignment, Round
from nnseg_ext.data.slice_lists import SliceList, read_slice_lists
from nnseg_ext.data.volumes import data_file, is_dicom
from nnseg_ext.errors import InputError, Problems
from nnseg_ext.geometry.grid import axis_directions

_UID = re.compile(r"\d+(\.\d+){5,}")


@dataclass(frozen=True)
class Sources:
    """The user's files, and what the user says about them."""

    images: Path
    """The folder of scans."""
    labels: Path | Sequence[Path] = ()
    """Folders of labels, or rounds from `suggest`. Where several cover a voxel, the later one wins."""
    names: Path | Names | None = None
    """By default every structure that the label files name."""
    unlabeled: Path | None = None
    """A further folder of scans, without labels."""
    sparse: bool | None = None
    """Whether a slice with nothing drawn on it was not annotated. None: ask if in doubt."""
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
    pseudo_labels: Path | None = None
    """Another tool's results, to teach with where labels are missing."""
    earlier_names: Mapping[str, str] = field(default_factory=dict)
    """The names that cases had in an earlier conversion, by any of their `keys`."""
    corrections: Mapping[str, Correction] = field(default_factory=dict)
    """By the case's name in the data set. They lie under all other labels."""

    def __post_init__(self) -> None:
        """Paths may be given as text."""
        for name in ("images", "labels", "names", "unlabeled", "slices", "cases", "pseudo_labels"):
            if isinstance(given := getattr(self, name), str):
                object.__setattr__(self, name, Path(given))

    @property
    def label_folders(self) -> list[Path]:
        return [self.labels] if isinstance(self.labels, Path) else list(map(Path, self.labels))

    def paths(self) -> list[Path]:
        return [each for each in (*vars(self).values(), *self.label_folders) if isinstance(each, Path)]


@dataclass(frozen=True)
class SourceCase:
    name: str
    """In the data set."""
    images: list[Path]
    labels: tuple[LabelSource, ...]
    """Each lies over the ones before it."""
    slices: SliceList | None
    note: CaseNote
    """Its patient is the name of that patient's first case."""
    keys: tuple[str, ...] = ()
    """Hashes of its scan's whole path, and of that path below the folder of scans."""
    correction: Correction | None = None
    pseudo_labels: LabelSource | None = None
    rounds: Mapping[LabelSource, Assignment] = field(default_factory=dict)
    """What was asked for those of its labels that belong to a round."""

    @property
    def label_sources(self) -> list[LabelSource]:
        return [*([self.correction.source] if self.correction else ()), *self.labels]

    def files(self) -> list[Path]:
        labels = [label_files(source) for source in (*self.label_sources, self.pseudo_labels) if source]
        labels += [tuple(asked.round.files) for asked in self.rounds.values()]
        return [*self.images, *(file for own in labels for file in (*own, legend_file(own[0])) if file)]


def gather(sources: Sources, problems: Problems) -> tuple[Names, list[SourceCase]]:
    if sources.orientation:
        axis_directions(sources.orientation)
    scans, labels, rounds = _find(sources, problems)
    names = _names(sources, [source for own in labels.values() for source in own], problems)
    listed = read_slice_lists(sources.slices) if sources.slices else {}
    if unknown := sorted(listed.keys() - labels.keys()):
        problems.add(f"{sources.slices}: {', '.join(unknown)} is not among the labelled scans' names.")

    found = [(name, scan, labels.get(name, ())) for name, scan in scans.items()]
    if sources.unlabeled:
        for name, scan in find_scans(sources.unlabeled, problems, len(found[0][1].channels)).items():
            # Copies under another name are found, and left out, when the data set is planned.
            if name not in scans or not _same(scan.channels[0], scans[name].channels[0]):
                found.append((name, scan, ()))
    for _, scan, _ in found:
        if is_dicom(scan.channels[0]):
            skip_beside_slices(scan.channels[0], problems)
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

    cases = []
    imported = _find_pseudo_labels(sources, [(name, scan) for name, scan, _ in found], problems)
    for name, scan, own in found:
        keys = digest(str(scan.channels[0].resolve())), scan.key
        cases.append(
            SourceCase(
                name,
                scan.channels,
                own,
                listed.get(name),
                notes.get(name, CaseNote()),
                keys,
                pseudo_labels=imported.get(name),
                rounds={source: rounds[source] for source in own if source in rounds},
            )
        )
    # One folder's search skips what another's finds.
    used = {file.resolve() for case in cases for file in case.files()} | {
        path.resolve() for path in sources.paths()
    }
    problems.skipped = {
        entry: reason for entry, reason in problems.skipped.items() if entry.resolve() not in used
    }
    cases = _with_patients(_with_safe_names(cases, sources, problems))
    cases = _hide_labels(cases, sources.keep_cases) if sources.keep_cases else cases
    return names, with_corrections(cases, sources.corrections, problems)


def with_corrections(
    cases: list[SourceCase], corrections: Mapping[str, Correction], problems: Problems
) -> list[SourceCase]:
    for name in corrections.keys() - {case.name for case in cases}:
        problems.skip(label_files(corrections[name].source)[0], "its scan is no longer given")
    return [replace(case, correction=corrections.get(case.name)) for case in cases]


def _find(
    sources: Sources, problems: Problems
) -> tuple[dict[str, Scan], dict[str, tuple[LabelSource, ...]], dict[LabelSource, Assignment]]:
    """The scans, the labels of each that has some, and what was asked for those from a round."""
    if not sources.label_folders:
        raise InputError(f"{sources.images}: no labels are given. `nnseg suggest` says what to draw first.")
    found, rounds = [], dict[LabelSource, Assignment]()
    for folder in sources.label_folders:
        if own := Round.at(folder):
            scans, assignments = _find_in_round(sources.images, own, problems)
            found.append((scans, {asked.case: source for source, asked in assignments.items()}))
            rounds |= assignments
        elif folder.resolve().name == PROPOSALS and Round.at(folder.resolve().parent):
            raise InputError(
                f"{folder}: proposals are no labels until a person has saved them into {DONE}. Give the "
                "round's own folder."
            )
        else:
            found.append(find_labelled(sources.images, folder, problems))
    scans = {name: scan for name, scan in found[0][0].items() if not sources.include or sources.include(name)}
    if any(own.keys() != found[0][0].keys() for own, _ in found):
        raise InputError(
            f"{sources.images}: its cases differ from one --labels to the next. Name all labels alike."
        )
    labels = {name: tuple(own[name] for _, own in found if name in own) for name in scans}
    if not any(labels.values()):
        problems.report_skipped()
        problems.raise_any()
        raise InputError(f"{sources.label_folders[0]}: no scan has labels.")
    return scans, {name: own for name, own in labels.items() if own}, rounds


def _find_in_round(
    images: Path, own: Round, problems: Problems
) -> tuple[dict[str, Scan], dict[LabelSource, Assignment]]:
    """The scans, and the files that a person saved."""
    saved = bool(visible_entries(own.done))
    scans, labels = find_labelled(images, own.done, problems) if saved else ({}, {})
    for case, file in own.edited_proposals().items():
        if case not in labels:
            problems.add(f"{file} was changed, but only what is in {own.done} counts. Move it there.")
    if not saved:
        problems.raise_any()
        raise InputError(f"{own.done} is empty. Save the drawn files there, or leave this round out.")
    tasks, assignments = own.tasks(scans), dict[LabelSource, Assignment]()
    for case, source in labels.items():
        asked = tasks.get(case, [])
        if isinstance(source, Path) and own.is_untouched(case, source):
            asked = [task for task in asked if task.status == CHECKED]
            if not asked:
                problems.skip(source, f"a mere copy of its proposal, and not marked {CHECKED} in {TASKS}")
                continue
        assignments[source] = Assignment(own, case, asked)
    return scans, assignments


def _find_pseudo_labels(
    sources: Sources, scans: list[tuple[str, Scan]], problems: Problems
) -> dict[str, LabelSource]:
    if sources.pseudo_labels is None:
        return {}
    found = Inventory.of(sources.pseudo_labels, problems, for_labels=True)
    require_labels(found, files := sorted([*found.images, *found.dicom_labels]))
    skip_series(found, but=[scan.channels[0] for _, scan in scans])
    partners = {name: scan.partner for name, scan in scans}
    pairing = pair(files, found, partners)
    for file in pairing.unpaired:
        problems.add(f"{file}: no single scan matches it. Name it like its scan, or move it away.")
    return pairing.checked(partners, problems)


def _same(first: Path, second: Path) -> bool:
    return first.samefile(second) or filecmp.cmp(data_file(first), data_file(second), shallow=False)


def _names(sources: Sources, labels: list[LabelSource], problems: Problems) -> Names:
    if sources.names is not None:
        return sources.names if isinstance(sources.names, Names) else Names.read(sources.names)
    # A round's names hold the values that were asked for, and tell a renamed segment from a new one.
    for folder in reversed(sources.label_folders):
        if (own := Round.at(folder)) and (own.folder / NAMES).is_file():
            return Names.read(own.folder / NAMES)
    lists = []
    for path in labels:
        with problems.caught():
            if (named := structure_names(path)) is None:
                if legend := legend_file(label_files(path)[0]):
                    return Names.read(legend)
                raise InputError(
                    f"{label_files(path)[0].parent}: label maps do not name their values. Give --names."
                )
            lists.append(named)
    if not any(lists):
        problems.raise_any()
    return names_in(lists, sources.label_folders[0])


def may_identify(name: str, scan: Path | None, label: LabelSource | None) -> bool:
    """DICOM exports name their folders after patients and UIDs, so those names must go no further."""
    return bool((scan and is_dicom(scan)) or (label and is_dicom_label(label)) or _UID.search(name))


def patient_of(note: CaseNote, scan: Path | None) -> str:
    """As the table of cases or else a DICOM scan says. Empty if neither does."""
    layout = series_layout(scan) if scan and is_dicom(scan) and not note.patient else None
    return layout.patient if layout else note.patient


def numbered(number: int) -> str:
    return f"scan{number:04d}"


def _with_safe_names(cases: list[SourceCase], sources: Sources, problems: Problems) -> list[SourceCase]:
    earlier, renamed = sources.earlier_names, dict[str, SourceCase]()
    # A scan is known by its whole path or, if its folder has moved, by its path within that.
    unmoved = {earlier[case.keys[0]] for case in cases if case.keys[0] in earlier}
    used = set(earlier.values())
    free = (name for name in map(numbered, count(1)) if name not in used)
    for case in cases:
        # nnU-Net takes a name that ends in _seg for another case's labels.
        name = re.sub(r"_seg$", "-seg", re.sub(r"[^\w.-]+", "_", case.name).lstrip("-."))
        moved = earlier.get(case.keys[1])
        if known := earlier.get(case.keys[0]) or (moved not in unmoved and moved):
            name = known
        else:
            number = next(free)
            if sources.renumber or may_identify(case.name, case.images[0], next(iter(case.labels), None)):
                name = number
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
    labelled = [case.name for case in cases if case.labels]
    if keep > len(labelled):
        raise InputError(f"--keep-cases is {keep}, but only {len(labelled)} scans have labels.")
    random.Random(0).shuffle(labelled)
    return [case if case.name in labelled[:keep] else replace(case, labels=(), rounds={}) for case in cases]
