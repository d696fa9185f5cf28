"""Which label files belong to which case."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nnseg_ext.data.formats import dicom
from nnseg_ext.data.formats.dicom_series import series_layout
from nnseg_ext.data.formats.mask_folder import Masks
from nnseg_ext.data.inventory import Inventory
from nnseg_ext.data.labels import LabelSource, is_dicom_label
from nnseg_ext.data.volumes import ending, is_dicom, stem
from nnseg_ext.errors import Problems

_LABEL_WORDS = {
    *("label", "labels", "lbl", "segmentation", "segmentations", "seg", "segs", "mask", "masks"),
    *("gt", "rtstruct", "structures"),
}
_ROLE_WORDS = {"image", "images", "imaging", "img", "volume", "ct", *_LABEL_WORDS}


@dataclass(frozen=True)
class Partner:
    """What labels are paired with: a scan or, for predictions, a reference."""

    parts: tuple[str, ...]
    """Its path below the folder that it was found in."""
    scan: Path | None = None
    label: LabelSource | None = None
    key: str = ""
    """Stands for that path, which may hold a patient's name, in records of what the case was called."""

    def identity(self) -> tuple[set[str], set[str]]:
        """Its DICOM series and frames of reference, as far as they are known."""
        if self.scan and is_dicom(self.scan) and (layout := series_layout(self.scan)):
            return {layout.series} - {""}, {layout.frame_of_reference} - {""}
        return _drawn_on(self.label)


@dataclass
class Pairing:
    by_case: dict[str, list[LabelSource]] = field(default_factory=lambda: defaultdict(list))
    unpaired: list[Path] = field(default_factory=list)

    def checked(self, partners: Mapping[str, Partner], problems: Problems) -> dict[str, LabelSource]:
        """One source for each case that has any."""
        for case, (first, *others) in self.by_case.items():
            for other in others:
                problems.add(f"{other} and {first} label the same scan. Remove one.")
            if (
                (ours := _drawn_on(first)[1])
                and (theirs := partners[case].identity()[1])
                and not ours & theirs
            ):
                problems.add(
                    f"{first}: drawn on another scan than {partners[case].scan or partners[case].label}; "
                    "their frames of reference differ."
                )
        return {case: self.by_case[case][0] for case in partners if case in self.by_case}


def core(*names: str) -> tuple[str, ...]:
    """Letters and numbers, without the words for a file's role. `img_01` and `label01` have the same."""
    text = " ".join(word for word in _words(" ".join(names)) if word not in _ROLE_WORDS)
    return tuple(re.sub(r"(?<=\D) (?=\D)", "", text).split())


def says_label(file: Path) -> bool:
    return ending(file) == ".seg.nrrd" or not _LABEL_WORDS.isdisjoint(_words(stem(file)))


def pair(
    files: Sequence[Path], found: Inventory, partners: Mapping[str, Partner], lone: bool = True
) -> Pairing:
    """By the series that a file refers to, else by its name, else by its folder. Never by a doubtful match.

    With `lone`, a single partner also takes labels that have nothing in common with it.
    """
    by_name = _unique((name, name) for name in partners)
    by_path = _unique((core(*each.parts), name) for name, each in partners.items())
    by_core = _unique(
        (key, name) for name, each in partners.items() for key in (core(name), core(each.parts[-1]))
    )
    series = (uid for name, each in partners.items() for uid in ((own, name) for own in each.identity()[0]))
    by_series = _unique(series) if any(map(is_dicom, files)) else {}
    by_folder = _unique(
        (folder, name)
        for name, each in partners.items()
        if each.scan
        for folder in each.scan.absolute().parents
    )

    def by_own_name(file: Path) -> str | None:
        parts = found.parts(file)
        referred = {by_series[uid] for uid in _drawn_on(file)[0] if uid in by_series}
        if len(referred) == 1:
            return referred.pop()
        exact = by_name.get(unicodedata.normalize("NFC", parts[-1]))
        return (len(parts) > 1 and by_path.get(core(*parts))) or exact or by_core.get(core(parts[-1]))

    def by_its_folder(file: Path) -> str | None:
        parts = found.parts(file)[:-1]
        for depth in range(len(parts), 0, -1):
            case = (
                by_path.get(core(*parts[:depth]))
                or by_name.get(parts[depth - 1])
                or by_core.get(core(parts[depth - 1]))
            )
            case = case or by_folder.get(found.root.absolute().joinpath(*parts[:depth]))
            if case:
                # `c4_seg` is not the label of the only scan in its folder if that is `c3`.
                numbers = {int(word) for word in _words(" ".join(partners[case].parts)) if word.isdecimal()}
                strange = any(word.isdecimal() and int(word) not in numbers for word in _words(stem(file)))
                return None if strange and says_label(file) and ending(file) != ".seg.nrrd" else case
        return None

    result, groups = Pairing(), defaultdict[tuple[str, Path], list[Path]](list)
    for file in files:
        if case := by_own_name(file):
            result.by_case[case].append(file)
        elif case := by_its_folder(file):
            groups[case, file.parent].append(file)
        else:
            result.unpaired.append(file)
    if (
        lone
        and len(partners) == 1
        and not result.by_case
        and not groups
        and len({file.parent for file in files}) == 1
    ):
        (case,), result.unpaired = partners, []
        if len(files) == 1:
            result.by_case[case].append(files[0])
        else:
            groups[case, files[0].parent] += files
    for (case, _), group in groups.items():
        result.by_case[case] += label_sources(group, partners[case].parts[-1])
    return result


def label_sources(files: Sequence[Path], scan_name: str = "") -> list[LabelSource]:
    """In one case's folder. Masks are named after structures, and whole labels after their role."""

    def is_whole(file: Path) -> bool:
        own = core(stem(file))
        named = is_dicom(file) or ending(file) == ".seg.nrrd"
        return named or own in ((), core(scan_name)) or (len(files) == 1 and says_label(file))

    masks = tuple(file for file in files if not is_whole(file))
    return [*filter(is_whole, files), *[Masks(masks)] * bool(masks)]


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", unicodedata.normalize("NFC", text).lower())


def _unique(entries: Iterable[tuple[object, str]]) -> dict[object, str]:
    """The keys that lead to one case only."""
    cases = defaultdict(set)
    for key, case in entries:
        cases[key].add(case)
    return {key: found.pop() for key, found in cases.items() if key and len(found) == 1}


def _drawn_on(label: LabelSource | None) -> tuple[set[str], set[str]]:
    """The series and the frames of reference that a DICOM label names."""
    return (
        dicom.read_references(label) if isinstance(label, Path) and is_dicom_label(label) else (set(), set())
    )
