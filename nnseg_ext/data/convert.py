"""From the user's scans and labels to an nnU-Net raw data set."""

import logging
import re
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from isal import igzip, isal_zlib

from nnseg_ext.data import dataset
from nnseg_ext.data.artifacts import RECORDS, Key, checksum, remembered
from nnseg_ext.data.case_labels import read_annotation, read_label_maps
from nnseg_ext.data.case_table import CASES_TABLE
from nnseg_ext.data.files import staged, write_json
from nnseg_ext.data.formats.nifti import without_conflict
from nnseg_ext.data.labels import read_labels
from nnseg_ext.data.locks import locked
from nnseg_ext.data.names import Names
from nnseg_ext.data.sources import SourceCase, Sources, gather
from nnseg_ext.data.sparse import annotated_slices
from nnseg_ext.data.summary import Converted, described, print_summary
from nnseg_ext.data.tables import write_table
from nnseg_ext.data.volumes import files_of, in_hounsfield_units, read_scan, write_volume
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.errors import InputError, Problems
from nnseg_ext.geometry.straightening import Straightening
from nnseg_ext.progress import map_cases

log = logging.getLogger(__name__)

ENDING = ".nii.gz"


def convert(
    sources: Sources, number: int, name: str, workspace: Workspace | None = None, update: bool = False
) -> Path:
    """Check every case and write `Dataset<number>_<name>`. On any problem nothing is written.

    A call that was cut off goes on with the cases that it had not reached.

    Args:
        sources: The scans and labels.
        number: The new data set's id, from 1 to 999.
        name: Its name.
        workspace: nnU-Net's three folders. By default those of the `nnUNet_*` variables.
        update: Replace the data set of an earlier call.

    Returns:
        The data set's folder.

    Raises:
        InputError: The id is taken, or files cannot be used. The message names each one.
    """
    workspace = workspace or Workspace.from_environment()
    if not 1 <= number <= 999 or not re.fullmatch(r"[A-Za-z0-9][\w-]*", name):
        raise InputError("The id must be from 1 to 999, and the name only letters, digits, _ and -.")
    if (taken := workspace.datasets_with_id(number)) and not update:
        raise InputError(
            f"The id {number} is taken by {taken[0]}, in or beside {workspace.raw}. Choose another."
        )
    problems = Problems()
    names, cases = gather(sources, problems)
    folder = workspace.raw / f"Dataset{number:03d}_{name}"
    draft = folder.with_name(f".unfinished.{folder.name}")

    with locked(draft, beside=True):

        def write(case: SourceCase) -> Converted | None:
            options = [sources.sparse, sources.keep_every, sources.orientation]
            key = Key.of(case.slices, vars(case.note), vars(names), *options, files=files_of(case.files()))
            with problems.caught():
                converted = remembered(
                    draft / RECORDS / case.name, key, partial(_write_case, case, names, sources, draft)
                )
                return replace(converted, source=case)
            return None

        written = [case for case in map_cases(write, cases, "Converting") if case]
        voxels = sum(
            (case.counts.sum(axis=0) for case in written if case.counts is not None),
            np.zeros(names.ignore + 1),
        )
        problems.report_skipped()
        if written:
            channels = _channel_names(written, sources.channels, problems)
        if not problems.messages and not voxels[1:-1].any():
            problems.add(f"{sources.label_folders[0]}: none of the named structures is drawn in any file.")
        if problems.messages:
            shutil.rmtree(draft)
        problems.raise_any()
        print_summary(written, names)
        _remove_other_files(draft, written)
        _write_description(draft, written, names, channels, has_ignored=bool(voxels[-1]))
        _keep_equal_files(folder, draft)
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    # A data set may be passed on, and holds nothing but plain files.
    shutil.rmtree(folder / RECORDS)

    if absent := [structure for structure, index in names.classes.items() if not voxels[index]]:
        log.warning(f"Never drawn, so the model cannot learn them: {', '.join(absent)}")
    log.info(f"Converted as {', '.join(channels)} into {folder}")
    return folder


def _write_case(case: SourceCase, names: Names, sources: Sources, folder: Path) -> Converted:
    with ThreadPoolExecutor(1) as helper:
        reading = helper.submit(read_label_maps, case, names, sources)
        scan = read_scan(case.images, sources.orientation)
    # nnU-Net's readers take three axes only, evenly spaced and at right angles.
    way = Straightening.of(scan.grid)
    grid, notices = without_conflict(way.grid), way.notices
    counts, not_annotated, drawing = None, [], "none"
    if case.label_sources:
        annotation, remarks = read_annotation(case, scan.grid, names, sources, reading.result())
        notices += remarks
        if len(annotation.not_annotated) == len(names.structures):
            notices.append("none of the structures is annotated, so it counts as unlabelled")
        else:
            if not annotated_slices(annotation.classes, names.ignore).any():
                raise InputError(
                    f"{case.label_sources[0]}: no slice is annotated. Remove it, and its scan counts as "
                    "unlabelled."
                )
            annotation = replace(annotation, codes=way.labels(annotation.codes, names.ignore))
            dataset.write_annotation(folder, case.name, ENDING, annotation, grid)
            counts, drawing = names.count(annotation.classes), described(annotation, names)
            not_annotated = [
                name for name, label in names.classes.items() if label in annotation.not_annotated
            ]

    if case.pseudo_labels:
        given = read_labels(
            case.pseudo_labels, names.as_in_results, scan.grid, orientation=sources.orientation
        )
        notices += [f"pseudo-labels: {notice}" for notice in given.notices]
        stem = folder / dataset.PSEUDO_LABELS / case.name
        write_volume(Path(f"{stem}{ENDING}"), way.labels(given.volume.voxels), grid)
        write_json(
            Path(f"{stem}.json"), [name for name in names.structures if name not in given.not_annotated]
        )

    images = folder / (dataset.UNLABELLED_IMAGES if counts is None else dataset.LABELLED_IMAGES)
    for index, channel in enumerate(scan.voxels):
        compact = channel.astype(np.float32) if channel.itemsize > 4 else channel
        write_volume(images / f"{case.name}_{index:04d}{ENDING}", way.scan(compact), grid)
    # Its record is kept, and paths can hold patients' names.
    return Converted(
        replace(case, images=[], labels=(), rounds={}, correction=None, pseudo_labels=None),
        grid,
        tuple(in_hounsfield_units(scan)),
        notices,
        counts,
        not_annotated,
        drawing,
    )


def _remove_other_files(folder: Path, written: list[Converted]) -> None:
    """Those of a call that was cut off, for cases that have since gone or changed their kind."""
    kept = {Path(RECORDS, case.source.name) for case in written}
    for case in written:
        images = dataset.UNLABELLED_IMAGES if case.counts is None else dataset.LABELLED_IMAGES
        kept |= {
            Path(images, f"{case.source.name}_{index:04d}{ENDING}") for index in range(len(case.hounsfield))
        }
        kept |= set() if case.counts is None else {Path(dataset.LABELS, f"{case.source.name}{ENDING}")}
        for own, used in (
            (dataset.PSEUDO_LABELS, case.source.pseudo_labels),
            (dataset.PARTIAL, case.counts is not None),
        ):
            kept |= {Path(own, f"{case.source.name}{ending}") for ending in (ENDING, ".json") if used}
    for file in folder.glob("*/*"):
        if file.relative_to(folder) not in kept:
            file.unlink()


def _keep_equal_files(earlier: Path, draft: Path) -> None:
    """Another processor compresses the same voxels to other bytes, which would outdate every stage."""
    for new in draft.glob(f"*/*{ENDING}"):
        if (old := earlier / new.relative_to(draft)).is_file() and checksum(old) != checksum(new):
            with suppress(OSError, EOFError, isal_zlib.error):  # type: ignore[arg-type]
                if igzip.decompress(old.read_bytes()) == igzip.decompress(new.read_bytes()):
                    with staged(new) as copy:
                        shutil.copyfile(old, copy)


def _channel_names(written: list[Converted], given: Sequence[str] | None, problems: Problems) -> list[str]:
    kinds = [case.hounsfield for case in written]
    usual = max(sorted(set(kinds), reverse=True), key=kinds.count)
    channels = list(given or ("CT" if hounsfield else "MR" for hounsfield in usual))
    for case in written:
        file = case.source.images[0]
        if len(case.hounsfield) != len(channels):
            problems.add(f"{file}: it has {len(case.hounsfield)} channels, and {len(channels)} are expected.")
        elif case.hounsfield != usual and (not given or "ct" in map(str.lower, given)):
            problems.add(
                f"{file}: only some scans are in Hounsfield units, and this one differs from most. Export "
                "CT without rescaling or offset; if these are not CT, name them with --channels."
            )
    return channels


def _write_description(
    folder: Path, written: list[Converted], names: Names, channels: list[str], has_ignored: bool
) -> None:
    description = {
        "channel_names": {str(index): channel for index, channel in enumerate(channels)},
        "labels": {"background": 0, **names.classes, **({"ignore": names.ignore} if has_ignored else {})},
        "numTraining": sum(case.counts is not None for case in written),
        "file_ending": ENDING,
        "overwrite_image_reader_writer": "NibabelIOWithReorient",
        "nnseg": {"format_version": dataset.FORMAT_VERSION, "values": names.as_in_results.to_json()},
    }
    write_json(folder / "dataset.json", description)
    rows = [
        (
            case.source.name,
            case.source.note.patient,
            case.source.images[0].resolve(),
            ";".join(names.slugs[name] for name in case.not_annotated),
        )
        for case in written
    ]
    write_table(folder / CASES_TABLE, ("case", "patient", "source", "not_annotated"), rows)
