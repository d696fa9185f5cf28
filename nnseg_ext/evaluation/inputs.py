"""The references, and each method's prediction files."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnseg_ext.data.case_table import CASES_TABLE, CaseNote, read_case_table
from nnseg_ext.data.discovery import find_labelled, find_labels, match_names
from nnseg_ext.data.files import visible_entries
from nnseg_ext.data.grid import Grid
from nnseg_ext.data.labels import Labels, names_in, read_labels, structure_names
from nnseg_ext.data.names import Names, as_whole_numbers
from nnseg_ext.data.sources import may_identify, numbered
from nnseg_ext.data.sparse import SliceList, mark_unannotated, read_slice_lists
from nnseg_ext.data.volumes import image_files, read_label_values, read_scan, stem
from nnseg_ext.errors import InputError, Problems
from nnseg_ext.progress import map_cases

log = logging.getLogger(__name__)

_SEED = re.compile(r"(.+?)[_.-](seed[_-]?\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Run:
    """One method's predictions from one seed."""

    method: str
    seed: str
    files: dict[str, Path]
    """By the name that the outputs show for the case."""


@dataclass(frozen=True)
class Reference:
    name: str
    """As its files have it."""
    source: Path
    scan: Path | None
    note: CaseNote
    slices: SliceList | None


@dataclass(frozen=True)
class References:
    cases: dict[str, Reference]
    """By the name that the outputs show."""
    names: Names
    names_given: bool
    sparse: bool | None

    @classmethod
    def find(
        cls,
        source: Path,
        names: Path | None,
        sparse: bool | None,
        slices: Path | None,
        cases: Path | None,
        images: Path | None,
    ) -> "References":
        """An nnU-Net data set's `labelsTr` or `labelsTs` brings its own names and table of cases."""
        problems = Problems()
        scans, files = find_labelled(images, source, problems) if images else ({}, find_labels(source))
        problems.raise_any()
        own_table = None
        if (description := source.resolve().parent / "dataset.json").is_file():
            names, own_table = names or description, next(description.parent.glob(CASES_TABLE), None)
        structures = Names.read(names) if names else _names_from_files(list(files.values()), source)
        listed = read_slice_lists(slices) if slices else {}
        notes = read_case_table(table, structures) if (table := cases or own_table) else {}
        noted = {case: note for case, note in notes.items() if note.not_annotated or note.absent}
        for file, mentioned in ((slices, listed), (cases, noted)):
            if file and (unknown := sorted(mentioned.keys() - files.keys())):
                raise InputError(f"{file}: {', '.join(unknown)} is not among the references' names.")

        found = {}
        for number, (name, file) in enumerate(files.items(), start=1):
            scan = scans[name][0] if scans else None
            shown = numbered(number) if may_identify(name, scan, file) else name
            if shown != name:
                log.info(f"{shown} is {name}")
            found[shown] = Reference(name, file, scan, notes.get(name, CaseNote()), listed.get(name))
        if len(found) < len(files):
            raise InputError(f"{source}: a case is named like {numbered(1)}, as DICOM cases are. Rename it.")
        return cls(found, structures, names is not None, sparse)

    def read(self, case: str) -> Labels:
        reference = self.cases[case]
        # Formats with names can be cropped to what is drawn, so the scan says how far they reach.
        named = reference.scan is not None and structure_names(reference.source) is not None
        grid = read_scan([reference.scan]).grid if reference.scan and named else None
        labels = read_labels(reference.source, self.names, grid).with_note(
            reference.note, self.names, reference.source
        )
        mark_unannotated(labels.volume, self.names.ignore, reference.source, self.sparse, reference.slices)
        return labels

    def read_prediction(self, source: Path, case: str, grid: Grid) -> Labels:
        kinds = (
            {structure_names(each) is None for each in (source, self.cases[case].source)}
            if not self.names_given
            else ()
        )
        if len(kinds) > 1:
            raise InputError(
                f"{source}: only one of it and its reference names its structures. Give --names."
            )
        labels = read_labels(source, self.names, grid, allow_crop=False)
        if labels.volume.voxels.max() == self.names.ignore:
            raise InputError(
                f"{source}: it holds the value for `ignore`. It must use the references' values."
            )
        return labels


def find_runs(sources: Sequence[Path], references: References) -> list[Run]:
    """A method is its folder's name. Its seeds are subfolders, or folders such as `NAME_seed1`."""
    sources = [source.absolute() for source in sources]
    if repeated := [source for source, count in Counter(s.resolve() for s in sources).items() if count > 1]:
        raise InputError(f"{repeated[0]} is given twice.")
    runs, problems = [], Problems()
    for source, name in zip(sources, _distinct_names(sources), strict=True):
        seeds = _seed_folders(source, references)
        if not seeds:
            match = _SEED.fullmatch(name)
            found = [(match[1], match[2], source) if match else (name, "", source)]
        else:
            found = [(name, folder.name, folder) for folder in seeds]
        for method, seed, folder in found:
            with problems.caught():
                runs.append(Run(method, seed, _pair(folder, references)))
    problems.raise_any()
    return runs


def _distinct_names(sources: Sequence[Path]) -> list[str]:
    """Folders of one name, such as nnU-Net's `validation`, get as many parents as tell them apart."""
    paths = [source.resolve().parts if source.name == ".." else source.parts for source in sources]
    names = []
    for path in paths:
        depth = next(
            n for n in range(1, len(path) + 1) if sum(other[-n:] == path[-n:] for other in paths) == 1
        )
        names.append("/".join(path[-depth:]))
    return names


def _seed_folders(source: Path, references: References) -> list[Path]:
    """The subfolders, unless the folder has results of its own or they are named after cases."""
    entries = visible_entries(source)
    folders = [entry for entry in entries if entry.is_dir()]
    cases = [reference.name for reference in references.cases.values()]
    named = match_names([stem(entry) for entry in entries], cases)
    return [] if named or image_files(source) else folders


def _pair(source: Path, references: References) -> dict[str, Path]:
    shown = {reference.name: case for case, reference in references.cases.items()}
    files = find_labels(source, shown)
    if source.is_file() and len(shown) == 1:
        return dict.fromkeys(references.cases, source)
    partners = match_names(shown, files)
    if not partners:
        raise InputError(f"{source}: no file is named like a reference, such as {next(iter(shown))}.")
    if missing := sorted(shown.keys() - partners.keys()):
        log.warning(
            f"{source}: no prediction for {len(missing)} cases, which get the worst scores: {missing[:5]}"
        )
    if extra := sorted(files.keys() - set(partners.values())):
        log.warning(f"{source}: {len(extra)} files have no reference and are not scored: {extra[:5]}")
    return {shown[case]: files[name] for case, name in partners.items()}


def _names_from_files(files: list[Path], source: Path) -> Names:
    """The names that the references carry or, for label maps, their values."""
    problems = Problems()
    lists = [named for file in files if (named := structure_names(file)) is not None]
    if lists:
        if len(lists) < len(files):
            raise InputError(f"{source}: only some references name their structures. Give --names.")
        return names_in(lists, source)

    def values(file: Path) -> list[int]:
        with problems.caught():
            voxels = as_whole_numbers(read_label_values(file).voxels, file)
            return np.flatnonzero(np.bincount(voxels[voxels > 0])).tolist()
        return []

    found = sorted({value for each in map_cases(values, files, "Finding structures") for value in each})
    problems.raise_any()
    return Names.parse({f"label {value}": value for value in found}, source)
