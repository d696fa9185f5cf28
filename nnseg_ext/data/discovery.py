"""Finding scans and labels in a tree of folders, and which label belongs to which scan."""

import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from pydicom import Dataset

from nnseg_ext.data.files import visible_entries
from nnseg_ext.data.formats import dicom
from nnseg_ext.data.formats.dicom_series import first_image
from nnseg_ext.data.labels import is_dicom
from nnseg_ext.data.results import PROBABILITIES
from nnseg_ext.data.volumes import ENDINGS, ending, image_files, stem
from nnseg_ext.errors import InputError, Problems

log = logging.getLogger(__name__)

Scans = dict[str, list[Path]]
"""By case, a file or a DICOM folder for each channel."""

_CHANNEL = re.compile(r"(.+)_(\d{4})")
_LABEL_WORDS = "labels?|lbl|segmentations?|segs?|masks?|gt|rtstruct|structures"
_LABEL = re.compile(rf"(?<![a-z])({_LABEL_WORDS})(?![a-z])")
_ROLE = re.compile(rf"(?<![a-z])(images?|imaging|img|volume|ct|{_LABEL_WORDS})(?![a-z])|[\W_]")


def find_images(source: Path) -> dict[str, Path]:
    """Every image file and every folder with a DICOM series, by name."""
    found = list(_walk_images(source, files=True)) if _existing(source).is_dir() else [source]
    if source.is_file() and not ending(source):
        if dicom.modality(source) in dicom.IMAGE_MODALITIES:
            raise InputError(f"{source}: this is one slice. Give the folder of its series.")
        found = []
    # Labels often lie beside their scans.
    scans = [path for path in found if path.is_dir() or not _says_label(path, source)] or found
    if skipped := len(found) - len(scans):
        log.warning(f"{skipped} files among the scans are named like labels, and are not taken for scans.")
    if not scans:
        raise InputError(f"{source}: found no DICOM series, and no file that ends in {', '.join(ENDINGS)}.")
    return _name(scans, source)


def find_scans(source: Path, channels: int | None = None) -> Scans:
    return group_channels(find_images(source), channels)


def find_labels(source: Path, cases: Collection[str] = (), among_scans: bool = False) -> dict[str, Path]:
    """Every label file and folder of masks, by name. Known `cases` tell label maps from masks."""
    found = list(_walk_labels(source, cases, top=True)) if _existing(source).is_dir() else [source]
    found = [path for path in found if path.is_dir() or _is_label_file(path)]
    if among_scans:
        found = [path for path in found if is_dicom(path) or _says_label(path, source)]
    if not found:
        raise InputError(
            f"{source}: found no RTSTRUCT or DICOM-SEG, and no label file ({', '.join(ENDINGS)})."
        )
    return _name(found, source)


def find_labelled(images: Path, labels: Path, problems: Problems) -> tuple[Scans, dict[str, Path]]:
    """All scans, and the labels of each scan that has some."""
    entries = find_images(images)
    grouped = group_channels(entries)
    found = find_labels(labels, {*entries, *grouped}, among_scans=images.samefile(_existing(labels)))
    scans = {name: [path] for name, path in entries.items()} if found.keys() <= entries.keys() else grouped
    by_series = _match_series(found, scans)
    unmatched = [name for name in found if name not in by_series]
    partners = by_series | match_names(unmatched, [case for case in scans if case not in by_series.values()])
    if (
        len(scans) == 1
        and not partners
        and all(path.parent == labels or path == labels for path in found.values())
    ):
        # One scan and its labels, or its folder of masks, need no common name.
        only = next(iter(found.values())) if len(found) == 1 else labels
        found, partners = {labels.name: only}, {labels.name: next(iter(scans))}

    paired: dict[str, Path] = {}
    for name, path in found.items():
        if name not in partners:
            problems.add(
                f"{path}: no single scan in {images} matches it. Name it like its scan, or its scan's "
                "channels NAME_0000, NAME_0001 and so on, with the same channels for every case."
            )
        elif paired.setdefault(partners[name], path) != path:
            problems.add(f"{path} and {paired[partners[name]]} label the same scan. Remove one.")
        else:
            with problems.caught():
                _check_frame(path, scans[partners[name]][0])
    return scans, paired


def group_channels(entries: dict[str, Path], channels: int | None = None) -> Scans:
    """Join `case_0000`, `case_0001`, ... into one scan each, where all names follow that pattern.

    Patients are often numbered the same way, so `channels` says how many files a scan should have.
    """
    singles = {name: [path] for name, path in entries.items()}
    numbered: dict[str, dict[int, Path]] = defaultdict(dict)
    for name, path in entries.items():
        if not (match := _CHANNEL.fullmatch(name)):
            return singles
        numbered[match[1]][int(match[2])] = path
    count = channels or max(len(group) for group in numbered.values())
    if any(sorted(group) != list(range(count)) for group in numbered.values()):
        return singles
    return {name: [group[index] for index in range(count)] for name, group in numbered.items()}


def match_names(names: Collection[str], candidates: Collection[str]) -> dict[str, str]:
    """Pair equal names, then those that differ in a role word only (`img01`, `label01`), if unambiguous."""
    equal = set(names) & set(candidates)
    by_core: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, group in enumerate((names, candidates)):
        for name in group:
            if name not in equal:
                by_core[_core(name)][side].append(name)
    alike = {ours[0]: theirs[0] for ours, theirs in by_core.values() if len(ours) == len(theirs) == 1}
    return {name: name for name in names if name in equal} | alike


def _existing(source: Path) -> Path:
    if not source.exists():
        raise InputError(f"{source}: no such file or folder.")
    return source


def _core(name: str) -> str:
    return _ROLE.sub("", name.lower())


def _says_label(path: Path, root: Path) -> bool:
    return any(
        _LABEL.search(part.lower()) for part in (path.relative_to(root).parts or [path.name] * path.is_file())
    )


def _subfolders(folder: Path) -> list[Path]:
    """Without links back up the tree, which would never end."""
    entries = (entry for entry in visible_entries(folder) if entry.is_dir())
    return [entry for entry in entries if not folder.resolve().is_relative_to(entry.resolve())]


def _walk_images(folder: Path, files: bool) -> Iterator[Path]:
    """Below a folder of image files only DICOM counts: other files there are results or spares."""
    own = list(image_files(folder).values()) if files else []
    yield from own
    try:
        if first_image(folder):
            yield folder
    except InputError:
        yield folder  # Reading it will name the damaged file, after the other scans have had their turn.
    for subfolder in _subfolders(folder):
        yield from _walk_images(subfolder, files and not own)


def _is_label_file(file: Path) -> bool:
    return ending(file) is not None or dicom.modality(file) in dicom.LABEL_MODALITIES


def _walk_labels(folder: Path, cases: Collection[str], top: bool = False) -> Iterator[Path]:
    files = [file for file in visible_entries(folder) if file.is_file() and _is_label_file(file)]
    stems = [stem(file) for file in files if ending(file) not in (None, ".seg.nrrd")]
    # Masks are named after structures, and label maps after their case or their role.
    if (
        stems
        and not top
        and all(_core(name) and not _LABEL.search(name.lower()) for name in stems)
        and not match_names(stems, cases)
    ):
        yield folder
        return
    yield from files
    for subfolder in _subfolders(folder):
        if subfolder.name != PROBABILITIES:
            yield from _walk_labels(subfolder, cases)


def _name(paths: list[Path], root: Path) -> dict[str, Path]:
    """A file's own name where that tells it apart; otherwise as little of its path as does."""
    parts = {}
    for path in paths:
        *folders, last = path.relative_to(root).parts or (
            root.resolve().name if root.is_dir() else root.name,
        )
        parts[path] = (*folders, last if path.is_dir() else stem(path))
    own_names = Counter(own[-1] for own in parts.values())
    prefixes = Counter(own[:depth] for own in parts.values() for depth in range(1, len(own) + 1))
    named: dict[str, Path] = {}
    for path, own in parts.items():
        if ending(path) and own_names[own[-1]] == 1 and _core(own[-1]):
            name = own[-1]
        else:
            depth = next((depth for depth in range(1, len(own)) if prefixes[own[:depth]] == 1), len(own))
            name = "_".join(own[:depth])
        name = unicodedata.normalize("NFC", name)
        if named.setdefault(name, path) != path:
            raise InputError(f"{path} and {named[name]} are both case '{name}'. Rename or remove one.")
    return named


def series_header(scan: Path) -> Dataset | None:
    """One slice's header, if the scan is DICOM."""
    file = first_image(scan) if scan.is_dir() else None
    return dicom.read_header(file) if file else None


def _match_series(labels: dict[str, Path], scans: Scans) -> dict[str, str]:
    """DICOM labels say which series they were drawn on."""
    drawn_on = {
        name: dicom.referenced_series(dicom.read_header(path))
        for name, path in labels.items()
        if is_dicom(path)
    }
    if not drawn_on:
        return {}
    headers = {case: series_header(paths[0]) for case, paths in scans.items()}
    series = {str(header.get("SeriesInstanceUID")): case for case, header in headers.items() if header}
    cases = {name: {series[uid] for uid in uids if uid in series} for name, uids in drawn_on.items()}
    return {name: found.pop() for name, found in cases.items() if len(found) == 1}


def _check_frame(label: Path, scan: Path) -> None:
    if is_dicom(label) and (header := series_header(scan)):
        ours, theirs = dicom.frames_of_reference(dicom.read_header(label)), dicom.frames_of_reference(header)
        if ours and theirs and not ours & theirs:
            raise InputError(f"{label}: drawn on another scan than {scan}; their frames of reference differ.")
