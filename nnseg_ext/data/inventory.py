"""Every entry under an input folder: something to read, something skipped for a reason, or a fault."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from nnseg_ext.data.formats.dicom_survey import Slice, is_plainly_series, survey
from nnseg_ext.data.legend import COLOUR_TABLE, NAMES, NNUNET_NAMES
from nnseg_ext.data.outputs import RECEIPTS, Receipt, is_set_aside
from nnseg_ext.data.results import PROBABILITIES
from nnseg_ext.data.rounds import Round
from nnseg_ext.data.volumes import ENDINGS, data_file, ending, stem
from nnseg_ext.data.workspace import is_work_folder
from nnseg_ext.errors import InputError, Problems

_ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")
_OTHER_IMAGES = (
    *(".mgz", ".mgh", ".mnc", ".gipl", ".vtk", ".vti", ".par", ".rec", ".head", ".brik", ".tif", ".tiff"),
    *(".npy", ".npz", ".h5", ".hdf5", ".mat", ".b2nd", ".raw", ".zraw", ".img", ".mrb", ".mitk", ".stl"),
)
_PICTURES = (".png", ".bmp")
# With so many numbered pictures, a folder holds a scan or its masks, and not previews or icons.
MIN_PICTURE_STACK = 5


@dataclass
class Inventory:
    root: Path
    problems: Problems
    """Takes the faults, and the entries that are skipped."""
    images: list[Path] = field(default_factory=list)
    """NIfTI, NRRD and MetaImage files, which may be scans or labels."""
    series: list[Path] = field(default_factory=list)
    """DICOM scans: folders of slices, and multi-frame files."""
    dicom_labels: list[Path] = field(default_factory=list)
    _lone_slices: list[Slice] = field(default_factory=list)

    @classmethod
    def of(cls, root: Path, problems: Problems, for_labels: bool = False) -> "Inventory":
        """Unless it is `for_labels`, a folder that is plainly a series is searched only when it is read."""
        if not root.exists():
            raise InputError(f"{root}: no such file or folder.")
        found = cls(root, problems)
        if root.is_dir():
            found._add_folder(root, (), for_labels)
        else:
            header = root.with_name(re.sub(r"(?i)\.img(\.gz)?$", ".hdr", root.name))
            found._add_files([header if header.exists() else root], root, for_labels)
        found._judge_lone_slices()
        return found

    def parts(self, path: Path) -> tuple[str, ...]:
        """The names that lead from the root to an entry, without a file's ending."""
        *folders, last = (
            path.relative_to(self.root).parts if self.root.is_dir() and path != self.root else [""]
        )
        return *folders, (last or path.resolve().name) if path.is_dir() else stem(path)

    def _add_folder(self, folder: Path, above: tuple[Path, ...], for_labels: bool) -> None:
        try:
            entries = sorted(folder.iterdir())
        except OSError as error:
            self.problems.add(f"{folder}: cannot be opened ({error.strerror}). Mend that, or move it away.")
            return
        files, folders, above = [], [], (*above, folder.resolve())
        for entry in entries:
            if entry.name.startswith("."):
                if ending(entry) and not entry.name.startswith("._"):
                    self.problems.skip(entry, "a hidden file")
            elif (
                is_set_aside(entry)
                or is_work_folder(entry)
                or (entry.name == PROBABILITIES and entry.is_dir())
            ):
                self.problems.skip(entry, "other work of nnseg")
            elif entry.is_file():
                files.append(entry)
            elif (own := Round.at(entry)) and own.folder == entry:
                self.problems.skip(entry, "a round, which needs a --labels of its own")
            elif not entry.is_dir():
                self.problems.add(
                    f"{entry}: a link that leads nowhere, or no regular file. Mend or remove it."
                )
            elif any(each.is_relative_to(entry.resolve()) for each in above):
                self.problems.skip(entry, "a link back up the tree")
            else:
                folders.append(entry)
        self._add_files(files, folder, for_labels)
        for subfolder in folders:
            self._add_folder(subfolder, above, for_labels)

    def _add_files(self, files: list[Path], source: Path, for_labels: bool) -> None:
        """`source` is the folder of these files, or the one file."""
        images = [file for file in files if ending(file)]
        self.images += images
        used = {*images, *map(data_file, images)}
        if not (others := [file for file in files if file not in used]):
            return
        if not for_labels and is_plainly_series(others):
            self.series.append(source)
            self._add_unread([file for file in others if _looks_like_data(file)])
            return
        found = survey(source)
        # A folder with slices is one scan. Reading it names what is wrong, without stopping the others.
        if any(stack[0].frame is None for stack in found.stacks):
            self.series.append(source)
        else:
            self.series += dict.fromkeys(stack[0].file for stack in found.stacks)
        if source not in self.series[-1:]:
            self.problems.messages += found.damage[:1]
        self._lone_slices += found.lone_slices
        self.dicom_labels += [file for file in found.labels if file in others]
        for file, reason in found.skipped.items():
            self.problems.skip(file, reason)
        self._add_unread(sorted(set(others) & set(found.other_files)))

    def _add_unread(self, files: list[Path]) -> None:
        pictures = Counter(_without_numbers(file) for file in files if file.suffix.lower() in _PICTURES)
        formats = f"DICOM or one of {', '.join(ENDINGS)}"
        for file in files:
            base = re.sub(r"(?i)(\.tar)?\.\w+$", "", file.name)
            if pictures[_without_numbers(file)] >= MIN_PICTURE_STACK:
                self.problems.add(f"{file.parent}: its pictures have no geometry. Export them as {formats}.")
            elif not _looks_like_data(file):
                if file.name not in (NAMES, NNUNET_NAMES, COLOUR_TABLE) and not is_result(file):
                    self.problems.skip(file, "no image")
            elif base and (
                file.with_name(base).is_dir() or any(file.with_name(base + each).exists() for each in ENDINGS)
            ):
                self.problems.skip(file, "another form of what has the same name beside it")
            elif file.suffix.lower() in _ARCHIVES:
                self.problems.add(f"{file}: an archive is not read. Unpack it, or move it away.")
            else:
                self.problems.add(
                    f"{file}: this format is not read. Export it as {formats}, or move it away."
                )

    def _judge_lone_slices(self) -> None:
        """Beside its patient's scan, one is a key image. Otherwise it is all that is left of a scan."""
        if not self._lone_slices:
            return
        layouts = [stack[0].layout for source in self.series for stack in survey(source).stacks]
        known = {each for layout in layouts for each in (layout.patient, layout.study) if each}
        for lone in self._lone_slices:
            beside = lone.file.parent.parent != self.root and any(
                s.parent == lone.file.parent.parent for s in self.series
            )
            if beside or known & {lone.layout.patient, lone.layout.study}:
                self.problems.skip(lone.file, f"{lone.layout.title}, a single slice")
            else:
                self.problems.add(
                    f"{lone.file}: this is one slice. Give the folder of its whole series, or move it away."
                )


def skip_beside_slices(series: Path, problems: Problems) -> None:
    """Note the other files in the folder of a series, which a quick search for scans has not looked at."""
    found = survey(series)
    others = dict.fromkeys(
        (file for file in found.other_files if not ending(file) and not _looks_like_data(file)), "no image"
    )
    for file, reason in (found.skipped | others | dict.fromkeys(found.labels, "labels, and no scan")).items():
        problems.skip(file, reason)


def is_result(file: Path) -> bool:
    """Whether an nnseg command wrote a file of this name here."""
    return Receipt.of(file, file.parent, file.parent / RECEIPTS).record.exists()


def _looks_like_data(file: Path) -> bool:
    return file.suffix.lower() in (*_ARCHIVES, *_OTHER_IMAGES)


def _without_numbers(file: Path) -> str:
    return re.sub(r"\d+", "", file.name)
