"""From folders of scans and labels to an nnU-Net raw data set."""

import filecmp
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnseg_ext.data import dataset
from nnseg_ext.data.case_table import CASES_TABLE, write_case_table
from nnseg_ext.data.discovery import find_labelled, find_scans
from nnseg_ext.data.files import staged, write_json
from nnseg_ext.data.grid import Grid
from nnseg_ext.data.names import Names
from nnseg_ext.data.sparse import SliceList, annotated_slices, mark_unannotated, read_slice_lists
from nnseg_ext.data.volumes import in_hounsfield_units, read_scan, write_volume
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.errors import InputError, Problems
from nnseg_ext.progress import map_cases

log = logging.getLogger(__name__)

ENDING = ".nii.gz"


@dataclass(frozen=True)
class Sources:
    """The user's files, and what the user says about them."""

    images: Path
    labels: Path
    names: Path | Names
    unlabeled: Path | None = None
    sparse: bool | None = None
    """Whether an axial slice with nothing drawn on it was not annotated. None: ask if in doubt."""
    slices: Path | None = None
    """A JSON file with the annotated slices of some cases. It overrides `sparse` for those."""
    channels: Sequence[str] | None = None
    """Channel names, as in nnU-Net. By default `CT` for Hounsfield units, otherwise `MR`."""

    def read_names(self) -> Names:
        return self.names if isinstance(self.names, Names) else Names.read(self.names)


@dataclass(frozen=True)
class _Source:
    case: str
    images: list[Path]
    label: Path | None
    slices: SliceList | None


@dataclass(frozen=True)
class _Written:
    source: _Source
    hounsfield: tuple[bool, ...]
    voxels: np.ndarray | None = None
    """The count of each class, the ignored one last."""
    annotated_slices: int = 0


def convert(sources: Sources, number: int, name: str, workspace: Workspace | None = None) -> Path:
    """Check every case and write `Dataset<number>_<name>`. On any problem nothing is written."""
    workspace = workspace or Workspace.from_environment()
    if not 1 <= number <= 999 or not re.fullmatch(r"[A-Za-z0-9][\w-]*", name):
        raise InputError("The id must be from 1 to 999, and the name only letters, digits, _ and -.")
    if taken := workspace.datasets_with_id(number):
        raise InputError(
            f"The id {number} is taken by {taken[0]}, in or beside {workspace.raw}. Choose another."
        )
    names = sources.read_names()
    cases = _gather(sources)
    folder = workspace.raw / f"Dataset{number:03d}_{name}"
    problems = Problems()

    with staged(folder) as draft:

        def write(source: _Source) -> _Written | None:
            with problems.caught():
                return _write_case(source, names, sources.sparse, draft)
            return None

        written = [case for case in map_cases(write, cases, "Converting") if case]
        with problems.caught():
            channels = _channel_names(written, sources.channels) if written else []
        problems.raise_any()
        voxels = np.sum([case.voxels for case in written if case.voxels is not None], axis=0)
        if not voxels[1:-1].any():
            raise InputError(f"{sources.labels}: none of the named structures is drawn in any file.")
        _write_description(draft, written, names, channels, has_ignored=bool(voxels[-1]))

    labelled = sum(case.label is not None for case in cases)
    log.info(
        f"Converted {labelled} labelled scans ({sum(case.annotated_slices for case in written)} annotated "
        f"slices) and {len(cases) - labelled} unlabelled, as {', '.join(channels)}, into {folder}"
    )
    if absent := [structure for structure, index in names.classes.items() if not voxels[index]]:
        log.warning(f"Never drawn, so the model cannot learn them: {', '.join(absent)}")
    return folder


def _gather(sources: Sources) -> list[_Source]:
    scans, labels = find_labelled(sources.images, sources.labels)
    listed = read_slice_lists(sources.slices) if sources.slices else {}
    if unknown := sorted(listed.keys() - labels.keys()):
        raise InputError(f"{sources.slices}: {', '.join(unknown)} is not among the labelled scans' names.")
    if bare := sorted(scans.keys() - labels.keys()):
        log.warning(
            f"{len(bare)} scans in {sources.images} have no labels, and count as unlabelled: {bare[:5]}"
        )
    found = [(name, files, labels.get(name)) for name, files in scans.items()]
    if sources.unlabeled:
        for name, files in find_scans(sources.unlabeled, channels=len(found[0][1])).items():
            # Copies under another name are found, and left out, when the data set is planned.
            if name not in scans or not filecmp.cmp(files[0], scans[name][0], shallow=False):
                found.append((name, files, None))

    cases: dict[str, _Source] = {}
    problems = Problems()
    for name, files, label in found:
        # nnU-Net takes a name that ends in _seg for another case's labels.
        case = re.sub(r"_seg$", "-seg", re.sub(r"[^\w.-]+", "_", name).lstrip("-."))
        if first := cases.get(case.lower()):
            problems.add(
                f"{files[0]} and {first.images[0]} would both be case '{case}'. Rename or remove one."
            )
        cases[case.lower()] = _Source(case, files, label, listed.get(name))
    problems.raise_any()
    return list(cases.values())


def _write_case(source: _Source, names: Names, sparse: bool | None, folder: Path) -> _Written:
    scan = read_scan(source.images)
    # nnU-Net's readers take three axes only.
    grid = Grid(scan.grid.affine, scan.grid.stored_shape[:3], scan.grid.header)
    images = folder / (dataset.LABELLED_IMAGES if source.label else dataset.UNLABELLED_IMAGES)
    for index, channel in enumerate(scan.voxels):
        compact = channel.astype(np.float32) if channel.itemsize > 4 else channel
        write_volume(images / f"{source.case}_{index:04d}{ENDING}", compact, grid)
    hounsfield = tuple(in_hounsfield_units(scan))
    if source.label is None:
        return _Written(source, hounsfield)

    labels = names.read_labels(source.label, on=grid)
    mark_unannotated(labels, names.ignore, source.label, sparse, source.slices)
    annotated = int(annotated_slices(labels.voxels, names.ignore).sum())
    if not annotated:
        raise InputError(
            f"{source.label}: no slice is annotated. Remove it, and its scan counts as unlabelled."
        )
    write_volume(folder / dataset.LABELS / f"{source.case}{ENDING}", labels.voxels, grid)
    voxels = np.sum(
        [np.bincount(plane.ravel(), minlength=names.ignore + 1) for plane in labels.voxels], axis=0
    )
    return _Written(source, hounsfield, voxels, annotated)


def _channel_names(written: list[_Written], given: Sequence[str] | None) -> list[str]:
    kinds = [case.hounsfield for case in written]
    usual = max(sorted(set(kinds), reverse=True), key=kinds.count)
    channels = list(given or ("CT" if hounsfield else "MR" for hounsfield in usual))
    problems = Problems()
    for case in written:
        file = case.source.images[0]
        if len(case.hounsfield) != len(channels):
            problems.add(f"{file}: it has {len(case.hounsfield)} channels, and {len(channels)} are expected.")
        elif case.hounsfield != usual and (not given or "ct" in map(str.lower, given)):
            problems.add(
                f"{file}: only some scans are in Hounsfield units, and this one differs from most. Export "
                "CT without rescaling or offset; if these are not CT, name them with --channels."
            )
    problems.raise_any()
    return channels


def _write_description(
    folder: Path, written: list[_Written], names: Names, channels: list[str], has_ignored: bool
) -> None:
    description = {
        "channel_names": {str(index): channel for index, channel in enumerate(channels)},
        "labels": {"background": 0, **names.classes, **({"ignore": names.ignore} if has_ignored else {})},
        "numTraining": sum(case.source.label is not None for case in written),
        "file_ending": ENDING,
        "overwrite_image_reader_writer": "NibabelIOWithReorient",
        "nnseg": {"format_version": dataset.FORMAT_VERSION, "values": names.to_json()},
    }
    write_json(folder / "dataset.json", description)
    write_case_table(folder / CASES_TABLE, {case.source.case: case.source.images[0] for case in written})
