"""Finding the scans and the labels in a tree of folders, and naming their cases."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from nnseg_ext.data.files import digest
from nnseg_ext.data.formats.mask_folder import Masks
from nnseg_ext.data.inventory import Inventory, is_result
from nnseg_ext.data.label_likeness import holds_labels
from nnseg_ext.data.labels import LabelSource
from nnseg_ext.data.outputs import Output
from nnseg_ext.data.pairing import Partner, core, label_sources, pair, says_label
from nnseg_ext.data.volumes import ENDINGS, ending, stem
from nnseg_ext.errors import InputError, Problems

_CHANNEL = re.compile(r"(.+)_(\d{4})")


@dataclass(frozen=True)
class Scan:
    channels: list[Path]
    """A file or a DICOM series for each."""
    parts: tuple[str, ...]
    """Its path below the folder that it was found in."""
    key: str
    """As a `Partner` has it."""

    @property
    def partner(self) -> Partner:
        return Partner(self.parts, self.channels[0], key=self.key)


Found = TypeVar("Found", Scan, Partner)


def find_scans(
    source: Path, problems: Problems, channels: int | None = None, earlier: Mapping[str, str] | None = None
) -> dict[str, Scan]:
    """By case. `earlier` has the names that scans had before, by their `key`, and they keep those."""
    found = Inventory.of(source, problems)
    paths, labels = _split(found)
    singles = _singles(paths or labels, found)
    scans = with_earlier_names(_group_channels(singles, channels), earlier or {})
    if paths:
        _skip_labels(labels, found, singles)
    for file in found.dicom_labels:
        problems.skip(file, "labels, and no scan")
    return scans


def find_labelled(
    images: Path, labels: Path, problems: Problems
) -> tuple[dict[str, Scan], dict[str, LabelSource]]:
    """All scans, and the labels of each scan that has some."""
    drawn = Inventory.of(labels, problems, for_labels=True)
    same = images.exists() and images.samefile(labels)
    found = drawn if same else Inventory.of(images, problems)
    own = set() if same else {file.resolve() for file in drawn.images if not _lies_in(images, labels)}
    paths, beside = _split(found, without=None if same else own)

    # What lies in both trees is a scan or a label by its content, and nnseg's own results are neither.
    among_scans = {path.resolve() for path in (*found.images, *found.dicom_labels)} - own
    files = [*drawn.images, *drawn.dicom_labels]
    not_labels = {path.resolve() for path in paths}
    if same or _lies_in(images, labels):
        not_labels |= {file.resolve() for file in files if file.resolve() in among_scans and is_result(file)}
    files = [file for file in files if file.resolve() not in not_labels]
    chosen = {file.resolve() for file in files}
    beside = [file for file in beside if file.resolve() not in chosen]
    # A synthetic scan can look like a label map. Having a label of its own tells it from one.
    cores = {core(stem(file)) for file in files} - {core(found.parts(path)[-1]) for path in paths}
    paths += [file for file in beside if not paths or core(stem(file)) in cores]

    singles = _singles(paths, found)
    require_labels(drawn, files)
    scans, pairing = singles, pair(files, drawn, _partners(singles), lone=False)
    if pairing.unpaired:
        scans = _group_channels(singles)
        pairing = pair(files, drawn, _partners(scans))
    for file in pairing.unpaired:
        problems.add(
            f"{file}: no single scan in {images} matches it. Name it like its scan, or its scan's "
            "channels NAME_0000, NAME_0001 and so on, with the same channels for every case."
        )
    _skip_labels([file for file in beside if file not in paths], found, singles)
    for file in found.dicom_labels:
        if file.resolve() not in chosen:
            problems.skip(file, "labels outside the folder of labels")
    skip_series(drawn, but=paths)
    return scans, pairing.checked(_partners(scans), problems)


def find_labels(source: Path, problems: Problems) -> dict[str, Partner]:
    """Labels without their scans, by case. A folder of masks is one case."""
    found = Inventory.of(source, problems, for_labels=True)
    files = sorted([*found.images, *found.dicom_labels])
    require_labels(found, files)
    skip_series(found)
    folders = defaultdict(list)
    for file in files:
        folders[file.parent].append(file)
    sources: dict[Path, LabelSource] = {}
    for folder, own in folders.items():
        whole = label_sources(own) if len(found.parts(own[0])) > 1 else []
        sources |= (
            {folder: whole[0]}
            if len(whole) == 1 and isinstance(whole[0], Masks)
            else {file: file for file in own}
        )
    return {
        name: Partner(found.parts(path), label=sources[path], key=digest(found.parts(path)))
        for name, path in _name(list(sources), found).items()
    }


def earlier_names(predictions: Path) -> dict[str, str]:
    """The cases that were predicted into a folder, by their scan's `key`."""
    return {
        facts["scan"]: facts["case"]
        for facts in Output(predictions, "predict").written().values()
        if "scan" in facts
    }


def require_labels(found: Inventory, files: Sequence[Path]) -> None:
    if not files:
        found.problems.add(
            f"{found.root}: found no RTSTRUCT or DICOM-SEG, and no label file ({', '.join(ENDINGS)})."
        )
        found.problems.raise_any()


def skip_series(labels: Inventory, but: Sequence[Path] = ()) -> None:
    """Scans lie beside their contours. Where there are none, an image series was meant as a mask."""
    used = {path.resolve() for path in but}
    for source in labels.series:
        if source.resolve() in used:
            continue
        if labels.dicom_labels:
            labels.problems.skip(source, "a scan among the labels")
        else:
            labels.problems.add(
                f"{source}: a DICOM image series is not read as labels. Export it as DICOM-SEG or NIfTI."
            )


def _lies_in(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())


def _partners(scans: Mapping[str, Scan]) -> dict[str, Partner]:
    return {name: scan.partner for name, scan in scans.items()}


def _split(found: Inventory, without: set[Path] | None = None) -> tuple[list[Path], list[Path]]:
    """The scans, and the image files that hold labels. `without` has the files that are known to."""
    scans, labels = list(found.series), list[Path]()
    for file in [*found.images, *found.dicom_labels]:
        if without and file.resolve() in without:
            continue
        if is_result(file) and file != found.root:
            found.problems.skip(file, "a result of nnseg")
        elif ending(file):
            # A further channel of a scan may well be a mask.
            channel = _CHANNEL.fullmatch(stem(file))
            further = (
                channel and file.with_name(f"{channel[1]}_0000{ending(file)}") in scans[-int(channel[2]) :]
            )
            (labels if not further and holds_labels(file) else scans).append(file)
    if not scans and without is None:
        # Synthetic scans can all look like label maps, and then only their names tell.
        return [file for file in labels if not says_label(file)], list(filter(says_label, labels))
    return scans, labels


def _skip_labels(files: list[Path], found: Inventory, singles: dict[str, Scan]) -> None:
    """Label files among the scans, which are not the labels that were asked for."""
    stray = files
    for scans in (singles, _group_channels(singles)):
        stray = pair(stray, found, _partners(scans)).unpaired
    for file in files:
        if file in stray:
            found.problems.add(
                f"{file}: it holds labels, and no single scan matches it. Rename it, or move it away."
            )
        else:
            found.problems.skip(file, "labels, and no scan")


def _singles(paths: list[Path], found: Inventory) -> dict[str, Scan]:
    if not paths:
        found.problems.add(
            f"{found.root}: found no DICOM series, and no scan that ends in {', '.join(ENDINGS)}."
        )
        found.problems.raise_any()
    # A folder's files come before its subfolders, and cases are numbered in this order.
    paths = sorted(
        paths, key=lambda path: (path.parts, 1, "") if path.is_dir() else (path.parent.parts, 0, path.name)
    )
    return {
        name: Scan([path], found.parts(path), digest(found.parts(path)))
        for name, path in _name(paths, found).items()
    }


def _group_channels(singles: dict[str, Scan], channels: int | None = None) -> dict[str, Scan]:
    """Join `case_0000`, `case_0001`, ... into one scan each, where all names follow that pattern.

    Patients are often numbered the same way, so `channels` says how many files a scan should have.
    """
    numbered: dict[str, dict[int, Scan]] = defaultdict(dict)
    for name, scan in singles.items():
        if not (match := _CHANNEL.fullmatch(name)):
            return singles
        numbered[match[1]][int(match[2])] = scan
    count = channels or max(len(group) for group in numbered.values())
    if any(sorted(group) != list(range(count)) for group in numbered.values()):
        return singles
    return {
        name: Scan(
            [group[index].channels[0] for index in range(count)],
            (*group[0].parts[:-1], group[0].parts[-1].removesuffix("_0000")),
            group[0].key,
        )
        for name, group in numbered.items()
    }


def _name(paths: list[Path], found: Inventory) -> dict[str, Path]:
    """A file's own name where that tells it apart; otherwise as little of its path as does."""
    parts = {path: found.parts(path) for path in paths}
    own_names = Counter(own[-1] for own in parts.values())
    prefixes = Counter(own[:depth] for own in parts.values() for depth in range(1, len(own) + 1))
    named: dict[str, Path] = {}
    for path, own in parts.items():
        if ending(path) and own_names[own[-1]] == 1 and core(own[-1]):
            name = own[-1]
        else:
            depth = next((depth for depth in range(1, len(own)) if prefixes[own[:depth]] == 1), len(own))
            name = "_".join(own[:depth])
        name = unicodedata.normalize("NFC", name)
        if named.setdefault(name, path) != path:
            raise InputError(f"{path} and {named[name]} are both case '{name}'. Rename or remove one.")
    return named


def with_earlier_names(cases: Mapping[str, Found], earlier: Mapping[str, str]) -> dict[str, Found]:
    """In the same order. A newcomer whose name an earlier case holds goes by its whole path."""
    held = {earlier[case.key] for case in cases.values() if case.key in earlier}
    named: dict[str, Found] = {}
    for name, case in cases.items():
        name = earlier.get(case.key) or ("_".join(case.parts) if name in held else name)
        if (first := named.setdefault(name, case)) is not case:
            raise InputError(
                f"{Path(*case.parts)} and {Path(*first.parts)} are both case '{name}'. Rename one."
            )
    return named
