"""Which files make a case, and which label belongs to which scan."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from nnseg_ext.data.files import visible_entries
from nnseg_ext.data.volumes import ENDINGS
from nnseg_ext.errors import InputError, Problems

Scans = dict[str, list[Path]]

_CHANNEL = re.compile(r"(.+)_(\d{4})")
_ROLE = re.compile(r"(?<![a-z])(images?|img|volume|ct|labels?|lbl|segmentation|seg|mask|gt)(?![a-z])|[\W_]")


def find_files(source: Path) -> dict[str, Path]:
    """The image files of a folder, or one file, by name without ending."""
    if not source.exists():
        raise InputError(f"{source}: no such file or folder.")
    found: dict[str, Path] = {}
    for file in visible_entries(source) if source.is_dir() else [source]:
        if ending := next((ending for ending in ENDINGS if file.name.lower().endswith(ending)), None):
            name = unicodedata.normalize("NFC", file.name[: -len(ending)])
            if found.setdefault(name, file) != file:
                raise InputError(f"{file} and {found[name].name} are both case '{name}'. Remove one.")
    if not found:
        raise InputError(f"{source}: found no file that ends in {', '.join(ENDINGS)}.")
    return found


def group_channels(files: dict[str, Path], channels: int | None = None) -> Scans:
    """Join `case_0000`, `case_0001`, ... into one scan each, where all files follow that pattern.

    Patients are often numbered the same way, so `channels` says how many files a scan should have.
    """
    singles = {name: [file] for name, file in files.items()}
    numbered: dict[str, dict[int, Path]] = defaultdict(dict)
    for name, file in files.items():
        if not (match := _CHANNEL.fullmatch(name)):
            return singles
        numbered[match[1]][int(match[2])] = file
    count = channels or max(len(group) for group in numbered.values())
    if any(sorted(group) != list(range(count)) for group in numbered.values()):
        return singles
    return {name: [group[index] for index in range(count)] for name, group in numbered.items()}


def find_scans(source: Path, channels: int) -> Scans:
    return group_channels(find_files(source), channels)


def find_labelled(images: Path, labels: Path) -> tuple[Scans, dict[str, Path]]:
    """All scans, and the label file of each scan that has one."""
    image_files, label_files = find_files(images), find_files(labels)
    if label_files.keys() <= image_files.keys():
        scans = {name: [file] for name, file in image_files.items()}
    else:
        scans = group_channels(image_files)
    partners = match_names(label_files, scans)
    problems = Problems()
    for name in label_files.keys() - partners.keys():
        problems.add(
            f"{label_files[name]}: no single scan in {images} matches it. Name it like its scan, or "
            "its scan's channels NAME_0000, NAME_0001 and so on, with the same channels for every case."
        )
    problems.raise_any()
    return scans, {partners[name]: file for name, file in label_files.items()}


def match_names(names: Collection[str], candidates: Collection[str]) -> dict[str, str]:
    """Pair equal names, then those that differ in a role word only (`img01`, `label01`), if unambiguous."""
    partners = {name: name for name in names if name in candidates}
    by_core: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, group in enumerate((names, candidates)):
        for name in group:
            if name not in partners:
                by_core[_ROLE.sub("", name.lower())][side].append(name)
    return partners | {
        ours[0]: theirs[0] for ours, theirs in by_core.values() if len(ours) == len(theirs) == 1
    }
