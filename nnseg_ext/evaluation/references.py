"""The references that predictions are scored against."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np

from nnseg_ext.data.case_table import CASES_TABLE, CaseNote, read_case_table
from nnseg_ext.data.discovery import find_labelled, find_labels
from nnseg_ext.data.labels import (
    Labels,
    LabelSource,
    is_label_map,
    label_files,
    names_in,
    read_label_map,
    read_labels,
    structure_names,
)
from nnseg_ext.data.legend import NNUNET_NAMES, legend_file
from nnseg_ext.data.names import Names, as_whole_numbers
from nnseg_ext.data.pairing import Partner
from nnseg_ext.data.slice_lists import SliceList, read_slice_lists
from nnseg_ext.data.sources import may_identify, numbered, patient_of
from nnseg_ext.data.sparse import mark_unannotated
from nnseg_ext.data.volumes import is_dicom, read_grid, read_label_values
from nnseg_ext.errors import InputError, Problems
from nnseg_ext.geometry.grid import Grid
from nnseg_ext.progress import map_cases

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reference:
    name: str
    """As its files have it."""
    source: LabelSource
    scan: Path | None
    note: CaseNote
    slices: SliceList | None


@dataclass(frozen=True)
class References:
    cases: dict[str, Reference]
    """By the name that the outputs show."""
    partners: dict[str, Partner]
    """By the name that their files have, and with the scans that have no reference."""
    names: Names
    names_given: bool
    """Otherwise the references give names without values, or values without names."""
    sparse: bool | None
    orientation: str | None
    files: list[Path]
    """All that they are read from."""

    @classmethod
    def find(
        cls,
        source: Path,
        problems: Problems,
        names: Path | None = None,
        sparse: bool | None = None,
        slices: Path | None = None,
        cases: Path | None = None,
        images: Path | None = None,
        orientation: str | None = None,
        earlier: Mapping[str, str] | None = None,
    ) -> "References":
        """An nnU-Net data set's `labelsTr` or `labelsTs` brings its own names and table of cases.

        `earlier` has the numbers that cases had before, by their key, and they keep those.
        """
        if images:
            scans, files = find_labelled(images, source, problems)
            partners = {name: replace(scan.partner, label=files.get(name)) for name, scan in scans.items()}
        else:
            partners = find_labels(source, problems)
            files = {name: partner.label for name, partner in partners.items() if partner.label}
        problems.raise_any()
        own_table = None
        if (description := source.resolve().parent / NNUNET_NAMES).is_file():
            names, own_table = names or description, next(description.parent.glob(CASES_TABLE), None)
        first = next(iter(files.values()))
        names = names or (legend_file(label_files(first)[0]) if is_label_map(first) else None)
        structures = (
            Names.read(names, overlap=True)
            if names
            else _names_from_files(list(files.values()), source, orientation)
        )
        if structures.scribbled:
            raise InputError(
                f'{names}: 0 means "not drawn" in it, and strokes cannot score a result, as false structures '
                "lie where nobody drew. Give whole slices, and names that call 0 the background."
            )
        listed = read_slice_lists(slices) if slices else {}
        notes = read_case_table(table, structures) if (table := cases or own_table) else {}
        noted = {case: note for case, note in notes.items() if note.not_annotated or note.absent}
        # A table may list a whole cohort. One that lists none of the references is a slip.
        for file, mentioned in ((slices, listed), (cases, noted if notes.keys() & files.keys() else notes)):
            if file and (unknown := sorted(mentioned.keys() - files.keys())):
                raise InputError(f"{file}: {', '.join(unknown)} is not among the references' names.")

        found, earlier = {}, earlier or {}
        free = (each for each in map(numbered, count(1)) if each not in earlier.values())
        for name, labels in files.items():
            scan, shown = partners[name].scan, name
            if may_identify(name, scan, labels):
                shown = earlier.get(partners[name].key) or next(free)
                log.info(f"{shown} is {name}")
            note = notes.get(name, CaseNote())
            found[shown] = Reference(
                name, labels, scan, replace(note, patient=patient_of(note, scan)), listed.get(name)
            )
        if len(found) < len(files):
            raise InputError(f"{source}: a case is named like {numbered(1)}, as DICOM cases are. Rename it.")
        read = [
            *filter(None, (names, slices, table)),
            *(file for each in files.values() for file in label_files(each)),
        ]
        return cls(found, partners, structures, names is not None, sparse, orientation, read)

    def patients(self) -> dict[str, str]:
        """For each case, the first case of its patient."""
        first: dict[str, str] = {}
        return {
            case: first.setdefault(own.note.patient, case) if own.note.patient else case
            for case, own in self.cases.items()
        }

    def read(self, case: str) -> Labels:
        reference, grid = self.cases[case], None
        # Formats with names can be cropped to what is drawn, and only DICOM knows where uneven slices lie.
        if reference.scan and (is_dicom(reference.scan) or not is_label_map(reference.source)):
            grid = read_grid(reference.scan, self.orientation)
            grid = None if is_label_map(reference.source) and grid.slice_positions is None else grid
        labels = read_labels(reference.source, self.names, grid, orientation=self.orientation)
        labels = labels.with_note(reference.note, self.names, reference.source)
        mark_unannotated(labels, self.names, reference.source, self.sparse, reference.slices)
        return labels

    def read_prediction(self, source: LabelSource, case: str, grid: Grid) -> Labels:
        by_value = not self.names_given and is_label_map(self.cases[case].source)
        named = not is_label_map(source) or (not by_value and legend_file(label_files(source)[0]) is not None)
        if not self.names_given and named == by_value:
            raise InputError(
                f"{source}: only one of it and its reference names its structures. Give --names."
            )
        label_map = read_label_map(source, self.names, self.orientation, by_value)
        labels = read_labels(source, self.names, grid, False, self.orientation, label_map)
        if labels.volume.voxels.max() == self.names.ignore:
            raise InputError(
                f"{source}: it holds the value for `ignore`. It must use the references' values."
            )
        return labels


def _names_from_files(files: list[LabelSource], source: Path, orientation: str | None) -> Names:
    """The names that the references carry or, for label maps, their values."""
    problems = Problems()
    lists = [named for file in files if (named := structure_names(file)) is not None]
    if lists:
        if len(lists) < len(files):
            raise InputError(f"{source}: only some references name their structures. Give --names.")
        return names_in(lists, source)

    def values(file: Path) -> list[int]:
        with problems.caught():
            voxels = as_whole_numbers(read_label_values(file, orientation).voxels, file)
            return np.flatnonzero(np.bincount(voxels[voxels > 0])).tolist()
        return []

    maps = [label_files(file)[0] for file in files]
    found = sorted({value for each in map_cases(values, maps, "Finding structures") for value in each})
    problems.raise_any()
    return Names.parse({f"label {value}": value for value in found}, source)
