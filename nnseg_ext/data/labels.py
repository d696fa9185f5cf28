"""Labels of any format, as classes on a scan's grid."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from nnseg_ext.data.case_table import CaseNote
from nnseg_ext.data.formats import dicom, mask_folder, rtstruct, slicer
from nnseg_ext.data.formats.mask_folder import Masks
from nnseg_ext.data.formats.segments import Piece, Segment, Spellings, Wanted, joined, misplaced
from nnseg_ext.data.legend import in_own_values
from nnseg_ext.data.names import Names
from nnseg_ext.data.spelling import loose, plain, slug, typed
from nnseg_ext.data.volumes import Volume, ending, is_dicom, laid_on, read_grid, read_label_values
from nnseg_ext.errors import InputError
from nnseg_ext.geometry.grid import Grid

LabelSource = Path | Masks


class NamedFormat(Protocol):
    def names(self, source: Any, /) -> list[Spellings]: ...

    def read(
        self, source: Any, grid: Grid, wanted: Wanted, orientation: str | None, /
    ) -> Iterator[Segment]: ...


@dataclass(frozen=True)
class Labels:
    volume: Volume
    """A voxel in several structures has the class of the smallest."""
    not_annotated: list[str] = field(default_factory=list)
    """Structures that may be in the scan, but that nobody drew."""
    notices: list[str] = field(default_factory=list)
    overlapped: dict[int, Piece] = field(default_factory=dict)
    """The whole mask of each class that lost voxels to another, the smallest first."""

    def with_note(self, note: CaseNote, names: Names, source: LabelSource) -> "Labels":
        """Apply what the table of cases says. What is drawn of a structure that it calls unannotated goes."""
        classes, overlapped = self.volume.voxels, dict(self.overlapped)
        absent = {name: names.classes[name] for name in note.absent}
        if drawn := [
            name for name, label in absent.items() if label in overlapped or (classes == label).any()
        ]:
            raise InputError(f"{source}: it shows {', '.join(drawn)}, which the table of cases calls absent.")
        for name in note.not_annotated:
            classes[classes == names.classes[name]] = 0
            overlapped.pop(names.classes[name], None)
        for label, (box, mask) in overlapped.items() if note.not_annotated else ():
            classes[box][mask & (classes[box] == 0)] = label
        unknown = {*self.not_annotated, *note.not_annotated} - set(note.absent)
        return replace(
            self, not_annotated=[name for name in names.structures if name in unknown], overlapped=overlapped
        )


def label_files(source: LabelSource) -> tuple[Path, ...]:
    return source.files if isinstance(source, Masks) else (source,)


def is_dicom_label(source: LabelSource) -> bool:
    return isinstance(source, Path) and is_dicom(source)


def _named_format(source: LabelSource) -> NamedFormat | None:
    if isinstance(source, Masks):
        return mask_folder
    if not is_dicom(source):
        return (
            slicer
            if ending(source) in (".seg.nrrd", ".nrrd", ".nhdr") and slicer.has_segments(source)
            else None
        )
    if dicom.modality(source) == "RTSTRUCT":
        return rtstruct
    from nnseg_ext.data.formats import dicom_seg  # Loads highdicom, which is slow.

    return dicom_seg


def is_label_map(source: LabelSource) -> bool:
    return _named_format(source) is None


def structure_names(source: LabelSource) -> list[str] | None:
    """None for a plain label map."""
    named = _named_format(source)
    return [spellings[0] for spellings in named.names(source)] if named else None


def names_in(lists: Iterable[Sequence[str]], source: Path) -> Names:
    """Every structure that any file names, numbered in alphabetical order.

    Files may punctuate a name differently. But two spellings that one file holds side by side stay apart.
    """
    files = [
        {plain(name): typed(name) for name in sorted(names, reverse=True) if slug(name)} for names in lists
    ]
    alike = [[loose(name) for name in file] for file in files]
    apart = {key for keys in alike for key in keys if keys.count(key) > 1}
    spellings = {
        (loose(name), key if loose(name) in apart else ""): name
        for file in files
        for key, name in file.items()
    }
    found = [name for name in spellings.values() if slug(name) not in ("background", "ignore")]
    return Names.parse(sorted(found, key=lambda name: (slug(name), name)), source)


def read_label_map(
    source: LabelSource, names: Names, orientation: str | None = None, by_value: bool = False
) -> Labels | None:
    """A plain label map on its own grid, which needs no scan and so can be read beside it. Otherwise None.

    A legend beside it says what its values mean, unless it is read `by_value`.
    """
    if isinstance(source, Masks) or not is_label_map(source):
        return None
    own, unlisted = (names, []) if by_value else in_own_values(names, source)
    values = read_label_values(source, orientation)
    lacking, notices = [name for name, group in own.structures.items() if not group], _left_out(unlisted)
    # This also refuses a value without a name.
    volume = Volume(own.encode(values.voxels, source), values.grid)
    if not own.overlap:
        return Labels(volume, lacking, notices)
    regions = defaultdict[int, list[Piece]](list)
    for label, group in enumerate((*own.structures.values(), own.unannotated), start=1):
        segment = Segment("")
        segment.add(np.isin(np.rint(values.voxels), group), (0, 0, 0), values.grid.shape)
        regions[label] += segment.pieces
    classes, overlapped = _compose(regions, values.grid.shape)
    return Labels(Volume(classes, values.grid), lacking, notices, overlapped)


def read_labels(
    source: LabelSource,
    names: Names,
    scan: Grid | None,
    allow_crop: bool = True,
    orientation: str | None = None,
    label_map: Labels | None = None,
) -> Labels:
    """Without `scan` the labels keep their own grid, which DICOM labels do not have.

    `allow_crop` is for label maps. The formats with names often store only the part that is drawn on.
    `label_map` is what `read_label_map` gave, if it was asked before.
    """
    if labels := label_map or read_label_map(source, names, orientation):
        return labels if scan is None else _place_map(labels, scan, allow_crop, source, names)
    named = _named_format(source)
    assert named is not None
    if scan is None:
        if is_dicom_label(source):
            raise InputError(f"{source}: DICOM labels need their scan. Give the scans with --images.")
        scan = read_grid(label_files(source)[0], orientation)
    spellings = named.names(source)
    meanings = names.match(spellings, source)
    if isinstance(source, Masks) and not meanings:
        raise InputError(
            f"{source}: its files are taken for one mask each, but none is named like a structure, such as "
            f"{next(iter(names.structures))}. Name a label map like its scan, or add the masks' names to the "
            "names file."
        )
    numbers, pieces = names.classes | {"ignore": names.ignore}, defaultdict[int, list[Piece]](list)
    numbers |= {"background": (strokes := names.ignore + 1)} if names.scribbled else {}
    segments = list(named.read(source, scan, lambda name: meanings.get(name) in numbers, orientation))
    for segment in segments:
        pieces[numbers[meanings[segment.name]]] += segment.pieces
    classes, overlapped = _compose(pieces, scan.shape)
    if names.scribbled:
        classes[classes == 0] = names.ignore
        classes[classes == strokes] = 0
        overlapped.pop(strokes, None)

    notices = _left_out(name for name, *_ in spellings if name not in meanings)
    if named is rtstruct and (markers := rtstruct.markers(label_files(source)[0])):
        if asked := names.match([(name,) for name in markers], source).items() - {
            (name, "background") for name in markers
        }:
            raise InputError(
                f"{source}: '{min(asked)[0]}' has only points or open lines, which enclose nothing."
            )
        notices.append(f"left out, as they are points or lines: {', '.join(sorted(markers))}")
    if overhanging := sorted({segment.name.strip() for segment in segments if segment.overhangs}):
        notices.append(f"partly outside the scan, and cut to it: {', '.join(overhanging)}")
    annotated = {meanings[segment.name] for segment in segments if segment.annotated}
    return Labels(
        Volume(classes, scan),
        [name for name in names.structures if name not in annotated],
        notices,
        overlapped,
    )


def unnamed_drawing(source: LabelSource, names: Names, scan: Grid, orientation: str | None) -> list[str]:
    """The segments that are drawn, and that `names` does not know."""
    if (named := _named_format(source)) is None:
        return []
    meanings = names.match(named.names(source), source)
    segments = named.read(source, scan, lambda name: name not in meanings, orientation)
    return [segment.name for segment in segments if segment.pieces]


def _left_out(unlisted: Iterable[str]) -> list[str]:
    listed = ", ".join(sorted({name.strip() for name in unlisted}))
    return [f"left out, as the names file lacks them: {listed}"] if listed else []


def _place_map(labels: Labels, scan: Grid, allow_crop: bool, source: LabelSource, names: Names) -> Labels:
    def placed(voxels: np.ndarray, outside: int = 0) -> Volume:
        own = laid_on(Volume(voxels, labels.volume.grid), scan)
        if own.grid.mismatch(scan) is None:
            # Slice lists count as the label map stores them, but only the scan knows where uneven slices lie.
            return own if scan.slice_positions is None else Volume(own.voxels, scan)
        corner = scan.corner_of(own.grid) if allow_crop else None
        if corner is None or min(corner) < 0 or np.any(np.add(corner, own.grid.shape) > scan.shape):
            raise misplaced(source, own.grid, scan)
        result = np.full(scan.shape, outside, voxels.dtype)
        result[tuple(slice(at, at + length) for at, length in zip(corner, own.grid.shape, strict=True))] = (
            own.voxels
        )
        return Volume(result, scan)

    overlapped = {}
    for label, (box, mask) in labels.overlapped.items():
        whole_mask, segment = np.zeros(labels.volume.grid.shape, bool), Segment("")
        whole_mask[box] = mask
        segment.add(placed(whole_mask).voxels, (0, 0, 0), scan.shape)
        overlapped[label] = segment.pieces[0]
    return replace(
        labels, volume=placed(labels.volume.voxels, names.ignore * names.scribbled), overlapped=overlapped
    )


def _compose(
    pieces: Mapping[int, list[Piece]], shape: tuple[int, ...]
) -> tuple[np.ndarray, dict[int, Piece]]:
    """The smaller structure wins a voxel, so a lesion survives in its organ. Also gives those that lost."""
    sizes = {label: sum(np.count_nonzero(mask) for _, mask in own) for label, own in pieces.items()}
    order = sorted(pieces, key=lambda label: (sizes[label], label))
    classes, losers = np.zeros(shape, np.uint8), []
    for label in order:
        for box, mask in pieces[label]:
            held = classes[box]
            if label not in losers and (mask & (held != 0) & (held != label)).any():
                losers.append(label)
            np.copyto(held, label, where=mask & (held == 0))
    return classes, {label: joined(pieces[label]) for label in losers}
