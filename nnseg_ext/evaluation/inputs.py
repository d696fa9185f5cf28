"""The references, and each method's prediction files."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnseg_ext.data.case_table import CASES_TABLE, read_case_table
from nnseg_ext.data.discovery import find_files, match_names
from nnseg_ext.data.files import visible_entries
from nnseg_ext.data.grid import Grid
from nnseg_ext.data.names import Names, as_whole_numbers
from nnseg_ext.data.sparse import SliceList, mark_unannotated, read_slice_lists
from nnseg_ext.data.volumes import ENDINGS, Volume, read_label_values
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
    """By the reference's case name."""


@dataclass(frozen=True)
class References:
    files: dict[str, Path]
    names: Names
    sparse: bool | None
    slices: dict[str, SliceList]
    not_annotated: dict[str, list[str]]

    @classmethod
    def find(
        cls, source: Path, names: Path | None, sparse: bool | None, slices: Path | None, cases: Path | None
    ) -> "References":
        """An nnU-Net data set's `labelsTr` or `labelsTs` brings its own names and table of cases."""
        files = find_files(source)
        if (description := source.resolve().parent / "dataset.json").is_file():
            names = names or description
            cases = cases or next(description.parent.glob(CASES_TABLE), None)
        structures = Names.read(names) if names else _names_from_values(list(files.values()))
        listed = read_slice_lists(slices) if slices else {}
        notes = read_case_table(cases) if cases else {}
        lacking = {
            case: structures.select(note.not_annotated) for case, note in notes.items() if note.not_annotated
        }
        own_table = cases is not None and cases.parent == description.parent
        for file, mentioned in ((slices, listed), (None if own_table else cases, lacking)):
            if file and (unknown := sorted(mentioned.keys() - files.keys())):
                raise InputError(f"{file}: {', '.join(unknown)} is not among the references' names.")
        return cls(files, structures, sparse, listed, lacking)

    def read(self, case: str) -> Volume:
        labels = self.names.read_labels(self.files[case])
        mark_unannotated(labels, self.names.ignore, self.files[case], self.sparse, self.slices.get(case))
        return labels

    def read_prediction(self, file: Path, grid: Grid) -> np.ndarray:
        classes = self.names.read_labels(file, on=grid).voxels
        if classes.max() == self.names.ignore:
            raise InputError(f"{file}: it holds the value for `ignore`. It must use the references' values.")
        return classes


def find_runs(sources: Sequence[Path], references: References) -> list[Run]:
    """A method is its folder's name. Its seeds are subfolders, or folders such as `NAME_seed1`."""
    sources = [source.absolute() for source in sources]
    if repeated := [source for source, count in Counter(s.resolve() for s in sources).items() if count > 1]:
        raise InputError(f"{repeated[0]} is given twice.")
    runs, problems = [], Problems()
    for source, name in zip(sources, _distinct_names(sources), strict=True):
        entries = visible_entries(source)
        seeds = [entry for entry in entries if entry.is_dir()]
        if any(entry.name.lower().endswith(ENDINGS) for entry in entries) or not seeds:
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


def _pair(source: Path, references: References) -> dict[str, Path]:
    files = find_files(source)
    if source.is_file() and len(references.files) == 1:
        return dict.fromkeys(references.files, source)
    partners = match_names(references.files, files)
    if not partners:
        raise InputError(
            f"{source}: no file is named like a reference, such as {next(iter(references.files))}."
        )
    if missing := sorted(references.files.keys() - partners.keys()):
        log.warning(
            f"{source}: no prediction for {len(missing)} cases, which get the worst scores: {missing[:5]}"
        )
    if extra := sorted(files.keys() - set(partners.values())):
        log.warning(f"{source}: {len(extra)} files have no reference and are not scored: {extra[:5]}")
    return {case: files[name] for case, name in partners.items()}


def _names_from_values(files: list[Path]) -> Names:
    problems = Problems()

    def values(file: Path) -> list[int]:
        with problems.caught():
            voxels = as_whole_numbers(read_label_values(file).voxels, file)
            return np.flatnonzero(np.bincount(voxels[voxels > 0])).tolist()
        return []

    found = sorted({value for each in map_cases(values, files, "Finding structures") for value in each})
    problems.raise_any()
    return Names.parse({f"label {value}": value for value in found}, files[0].parent)
