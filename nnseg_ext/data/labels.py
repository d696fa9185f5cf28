"""Labels of any format, as classes on a scan's grid."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from nnseg_ext.data.case_table import CaseNote
from nnseg_ext.data.formats import dicom, mask_folder, rtstruct, slicer
from nnseg_ext.data.formats.segments import Segment, Wanted, misplaced
from nnseg_ext.data.grid import Box, Grid
from nnseg_ext.data.names import Names, slug
from nnseg_ext.data.volumes import Volume, ending, image_files, read_volume
from nnseg_ext.errors import InputError


class NamedFormat(Protocol):
    def names(self, source: Path, /) -> list[str]: ...

    def read(self, source: Path, grid: Grid, wanted: Wanted, /) -> Iterator[Segment]: ...


@dataclass(frozen=True)
class Labels:
    volume: Volume
    not_annotated: list[str] = field(default_factory=list)
    """Structures that may be in the scan, but that nobody drew."""
    notices: list[str] = field(default_factory=list)

    def with_note(self, note: CaseNote, names: Names, source: Path) -> "Labels":
        """Apply what the table of cases says. What is drawn of a structure that it calls unannotated goes."""
        classes = self.volume.voxels
        if drawn := [name for name in note.absent if (classes == names.classes[name]).any()]:
            raise InputError(f"{source}: it shows {', '.join(drawn)}, which the table of cases calls absent.")
        for name in note.not_annotated:
            classes[classes == names.classes[name]] = 0
        unknown = {*self.not_annotated, *note.not_annotated} - set(note.absent)
        return replace(self, not_annotated=[name for name in names.structures if name in unknown])


def is_dicom(source: Path) -> bool:
    return source.is_file() and ending(source) is None


def _named_format(source: Path) -> NamedFormat | None:
    if source.is_dir():
        return mask_folder
    if not is_dicom(source):
        return (
            slicer
            if ending(source) == ".seg.nrrd" or (ending(source) == ".nrrd" and slicer.names(source))
            else None
        )
    if dicom.modality(source) == "RTSTRUCT":
        return rtstruct
    from nnseg_ext.data.formats import dicom_seg  # Loads highdicom, which is slow.

    return dicom_seg


def structure_names(source: Path) -> list[str] | None:
    """None for a plain label map."""
    named = _named_format(source)
    return named.names(source) if named else None


def names_in(lists: Iterable[Sequence[str]], source: Path) -> Names:
    """Every structure that any file names, numbered in alphabetical order."""
    spellings = {slug(name): name.strip() for names in lists for name in sorted(names, reverse=True)}
    found = [spellings[key] for key in sorted(spellings.keys() - {"", "background", "ignore"})]
    return Names.parse(found, source)


def read_ahead(source: Path, names: Names) -> Volume | None:
    """A plain label map's classes, which need no scan and so can be read beside it."""
    return None if _named_format(source) else names.read_labels(source)


def read_labels(
    source: Path, names: Names, scan: Grid | None, allow_crop: bool = True, ahead: Volume | None = None
) -> Labels:
    """Without `scan` the labels keep their own grid, which DICOM labels do not have.

    `allow_crop` is for label maps. The formats with names often store only the part that is drawn on.
    """
    named = _named_format(source)
    if named is None:
        return Labels(_place_map(ahead or names.read_labels(source), scan, allow_crop, source))
    if scan is None:
        if is_dicom(source):
            raise InputError(f"{source}: DICOM labels need their scan. Give the scans with --images.")
        scan = read_volume(next(iter(image_files(source).values()))).grid
    segments = list(named.read(source, scan, lambda name: names.structure_for(name) is not None))
    classes, contested = _compose(segments, names, scan.shape)

    notices = []
    if unlisted := sorted({name.strip() for name in named.names(source) if not names.knows(name)}):
        notices.append(f"left out, as the names file lacks them: {', '.join(unlisted)}")
    if overhanging := sorted({segment.name.strip() for segment in segments if segment.overhangs}):
        notices.append(f"partly outside the scan, and cut to it: {', '.join(overhanging)}")
    if contested:
        notices.append(f"{contested} voxels lie in two structures, and go to the smaller")
    annotated = {names.structure_for(segment.name) for segment in segments if segment.annotated}
    return Labels(
        Volume(classes, scan), [name for name in names.structures if name not in annotated], notices
    )


def _place_map(labels: Volume, scan: Grid | None, allow_crop: bool, source: Path) -> Volume:
    if scan is None or labels.grid.mismatch(scan) is None:
        return labels
    corner = scan.corner_of(labels.grid) if allow_crop else None
    if corner is None or min(corner) < 0 or np.any(np.add(corner, labels.grid.shape) > scan.shape):
        raise misplaced(source, labels.grid, scan)
    classes = np.zeros(scan.shape, np.uint8)
    classes[tuple(slice(at, at + length) for at, length in zip(corner, labels.grid.shape, strict=True))] = (
        labels.voxels
    )
    return Volume(classes, scan)


def _compose(segments: list[Segment], names: Names, shape: tuple[int, ...]) -> tuple[np.ndarray, int]:
    """The smaller structure wins a voxel, so a lesion survives inside its organ. Also counts such voxels."""
    numbers = names.classes | {"ignore": names.ignore}
    pieces: dict[int, list[tuple[Box, np.ndarray]]] = defaultdict(list)
    for segment in segments:
        pieces[numbers[names.structure_for(segment.name) or ""]] += segment.pieces
    sizes = {label: sum(np.count_nonzero(mask) for _, mask in own) for label, own in pieces.items()}
    classes, contested = np.zeros(shape, np.uint8), 0
    for label in sorted(pieces, key=lambda label: (sizes[label], label), reverse=True):
        for box, mask in pieces[label]:
            held = classes[box][mask]
            contested += int(np.count_nonzero((held != 0) & (held != label)))
            classes[box][mask] = label
    return classes, contested
