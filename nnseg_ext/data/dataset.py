"""An nnU-Net raw data set, converted by this package or not."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from os.path import expandvars
from pathlib import Path
from typing import Any

import numpy as np

from nnseg_ext.data.annotation import Annotation, undecided_table
from nnseg_ext.data.artifacts import checksum, size_and_tail
from nnseg_ext.data.case_table import CASES_TABLE, CaseNote, read_case_table
from nnseg_ext.data.files import digest, read_json, require_version, visible_entries, write_json
from nnseg_ext.data.labels import read_labels
from nnseg_ext.data.names import Names
from nnseg_ext.data.volumes import Volume, read_label_values, read_scan, write_volume
from nnseg_ext.errors import InputError
from nnseg_ext.geometry.grid import Grid

FORMAT_VERSION = 1
ENDINGS = (".nii.gz", ".nii", ".seg.nrrd", ".nrrd", ".mha")
LABELLED_IMAGES, LABELS, UNLABELLED_IMAGES = "imagesTr", "labelsTr", "imagesUnlabeled"
PSEUDO_LABELS, PARTIAL = "pseudoLabels", "labelsPartial"
PARTIAL_VERSION = 1


@dataclass(frozen=True)
class Case:
    name: str
    images: list[Path]
    label: Path | None
    note: CaseNote

    @property
    def patient(self) -> str:
        return self.note.patient or self.name


def stored_names(description: dict[str, Any], source: Path | str = "dataset.json") -> Names:
    """The values in the label files of the data set that this `dataset.json` describes."""
    if regions := [
        name for name, value in description["labels"].items() if isinstance(value, list) and len(value) > 1
    ]:
        raise InputError(
            f"{source}: {', '.join(regions)}: region labels are not supported. Give each one value."
        )
    names = Names.parse(description["labels"], source)
    if [values[0] for values in names.structures.values()] != list(names.classes.values()):
        raise InputError(f"{source}: nnU-Net needs label values 1, 2, 3, ... Use `nnseg convert` for gaps.")
    return names


def user_names(description: dict[str, Any]) -> Names:
    """The values that the user's own files had, and that results carry."""
    return (
        Names.parse(description["nnseg"]["values"]) if "nnseg" in description else stored_names(description)
    )


def write_annotation(folder: Path, case: str, ending: str, annotation: Annotation, grid: Grid) -> None:
    """As nnU-Net's label file and, if voxels are decided for some structures only, as its codes too."""
    write_volume(folder / LABELS / f"{case}{ending}", annotation.classes, grid)
    codes, listing = folder / PARTIAL / f"{case}{ending}", folder / PARTIAL / f"{case}.json"
    if annotation.partial:
        write_volume(codes, annotation.codes, grid)
        write_json(listing, {"format_version": PARTIAL_VERSION, "undecided": annotation.partial})
    else:
        for file in (listing, codes):
            file.unlink(missing_ok=True)


class Dataset:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        file = folder / "dataset.json"
        self.description: dict[str, Any] = read_json(file)
        if missing := {"channel_names", "labels", "file_ending"} - self.description.keys():
            raise InputError(f"{file}: it lacks {', '.join(sorted(missing))}.")
        if "nnseg" in self.description:
            require_version(self.description["nnseg"].get("format_version"), FORMAT_VERSION, file)
        self.ending: str = self.description["file_ending"]
        if self.ending not in ENDINGS:
            raise InputError(f"{file}: {self.ending} files are not supported; use {', '.join(ENDINGS)}.")
        self.names = stored_names(self.description, file)
        self.user_names = user_names(self.description)
        # Version 1 may hold files without an orientation. Its models learnt them as nibabel reads them.
        self.orientation = "LAS" if "nnseg" in self.description else None
        self.cases = self._find_cases()

    def read_scan(self, case: Case) -> Volume:
        return read_scan(case.images, self.orientation)

    def read(self, case: Case) -> tuple[Volume, Volume | None]:
        scan = self.read_scan(case)
        if len(scan.voxels) != (expected := len(self.description["channel_names"])):
            raise InputError(
                f"{case.images[0]}: {len(scan.voxels)} channels, but dataset.json has {expected}."
            )
        return scan, self.read_labels(case, scan.grid) if case.label else None

    def read_labels(self, case: Case, grid: Grid | None = None) -> Volume:
        assert case.label is not None
        return (
            read_labels(case.label, self.names, grid, allow_crop=False, orientation=self.orientation)
            .with_note(case.note, self.names, case.label)
            .volume
        )

    def annotation(self, case: Case, labels: Volume | None = None) -> Annotation:
        """`labels` is what `read_labels` gave, if it was asked before."""
        codes, ignore = (labels or self.read_labels(case)).voxels, self.names.ignore
        for file in self.partial_files(case.name)[:1]:
            # The label file wins, as a person may have corrected it.
            partial = read_label_values(file, self.orientation).voxels.astype(np.uint8)
            codes = np.where((codes == ignore) & (partial > ignore), partial, codes)
        return Annotation(codes, self.undecided(case.name))

    def undecided(self, case: str) -> np.ndarray:
        """That of its annotation, without reading its voxels."""
        partial = []
        for listing in self.partial_files(case)[1:]:
            require_version((content := read_json(listing)).get("format_version"), PARTIAL_VERSION, listing)
            partial = content["undecided"]
        return undecided_table(self.names.ignore, self.not_annotated(case), partial)

    def partial_files(self, case: str) -> list[Path]:
        """The codes of its annotation and their meanings, if it has voxels that are decided in part."""
        files = [self.folder / PARTIAL / f"{case}{ending}" for ending in (self.ending, ".json")]
        return files if all(file.exists() for file in files) else []

    def imported(self, case: str) -> tuple[Path, list[int]] | None:
        """Another tool's pseudo-labels for a case, and the classes that it knows."""
        listing = self.folder / PSEUDO_LABELS / f"{case}.json"
        if not listing.exists():
            return None
        return listing.with_name(f"{case}{self.ending}"), [
            self.names.classes[name] for name in self.names.select(read_json(listing))
        ]

    def needs_teacher(self, case: str) -> bool:
        """Whether imported pseudo-labels lack any structure."""
        return (imported := self.imported(case)) is None or len(imported[1]) < len(self.names.structures)

    def not_annotated(self, case: str) -> list[int]:
        """The classes that nobody drew in a labelled case, and that its background may hide."""
        return [self.names.classes[name] for name in self.cases[case].note.not_annotated]

    def signature(self) -> str:
        """Changes with the structures, cases and patients that plans are made for, but not with labels."""
        cases = [
            (case.name, case.patient, bool(case.label), case.note.not_annotated)
            for case in self.cases.values()
        ]
        imported = {name: own[1] for name in self.cases if (own := self.imported(name))}
        return digest([self.description, cases, *[imported] * bool(imported)])

    @cached_property
    def case_signatures(self) -> dict[str, str]:
        """Each changes with its case's content, and survives a copy to another machine."""
        return self._signatures(checksum)

    @cached_property
    def version_1_signatures(self) -> dict[str, str]:
        """As version 1 of a checkpoint's provenance has them. They can miss a change to a `.nii` scan."""
        return self._signatures(size_and_tail)

    def _signatures(self, of_scan: Callable[[Path], object]) -> dict[str, str]:
        return {
            name: digest(
                [
                    list(map(of_scan, case.images)),
                    case.label and digest(case.label.read_bytes()),
                    vars(case.note),
                    *map(checksum, self.partial_files(name)),
                    *([checksum(own[0]), own[1]] if (own := self.imported(name)) else ()),
                ]
            )
            for name, case in self.cases.items()
        }

    def _find_cases(self) -> dict[str, Case]:
        files: dict[str, tuple[list[Path], Path | None]] = {}
        if "dataset" in self.description:
            for name, entry in self.description["dataset"].items():
                images = [self.folder / expandvars(image) for image in entry["images"]]
                files[name] = images, self.folder / expandvars(entry["label"])
        else:
            for name, images in self._scans_in(LABELLED_IMAGES).items():
                files[name] = images, self.folder / LABELS / f"{name}{self.ending}"
        if not files:
            raise InputError(f"{self.folder / LABELLED_IMAGES}: found no CASE_0000{self.ending}.")
        if missing := [str(label) for _, label in files.values() if label and not label.is_file()]:
            raise InputError(f"Missing {', '.join(missing)}. Scans without labels go in {UNLABELLED_IMAGES}.")
        # A scan that was labelled later may still lie among the unlabelled ones.
        for name, images in self._scans_in(UNLABELLED_IMAGES).items():
            files.setdefault(name, (images, None))
        table = self.folder / CASES_TABLE
        notes = read_case_table(table, self.names) if table.exists() else {}
        if unknown := sorted(notes.keys() - files.keys()):
            raise InputError(
                f"{table}: the data set has no case {', '.join(unknown)}. Mend or remove its row."
            )
        return {name: Case(name, *files[name], notes.get(name, CaseNote())) for name in sorted(files)}

    def _scans_in(self, subfolder: str) -> dict[str, list[Path]]:
        scans = defaultdict(list)
        for file in visible_entries(self.folder / subfolder):
            if match := re.fullmatch(rf"(.+)_\d{{4}}{re.escape(self.ending)}", file.name):
                scans[match[1]].append(file)
        return scans
