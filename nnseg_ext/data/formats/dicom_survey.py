"""What a folder of DICOM files holds: stacks of slices, labels, and files that are neither."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import uid
from pydicom.tag import Tag

from nnseg_ext.data.files import stamp, visible_entries
from nnseg_ext.data.formats import dicom
from nnseg_ext.errors import InputError

# Fewer slices than this, beside a longer series, are scouts or key images.
MIN_SLICES = 3
# Bolus tracking images the same few places again and again.
MAX_TRACKED_PLACES = 4
SAME_PLACE_MM = 0.01

_VOLUME_CLASSES = (uid.CTImageStorage, uid.MRImageStorage)
_SCREEN_TYPES = {"SCREEN SAVE", "DOSE_INFO", "DOSE_SUMMARY", "PROTOCOL"}
_POSITION, _PIXELS, _FRAMES = map(
    Tag, ("ImagePositionPatient", "PixelData", "PerFrameFunctionalGroupsSequence")
)
_SHARED = [
    Tag(name)
    for name in (
        *("SOPClassUID", "Modality", "ImageType", "PatientID", "StudyInstanceUID", "FrameOfReferenceUID"),
        *("SeriesInstanceUID", "SeriesNumber", "SeriesDescription", "NumberOfFrames", "Rows", "Columns"),
        *("ImageOrientationPatient", "PixelSpacing", "RescaleSlope", "RescaleIntercept", "SamplesPerPixel"),
        *("PhotometricInterpretation", "BitsAllocated", "BitsStored", "PixelRepresentation"),
    )
]
_TAGS = [*_SHARED, _POSITION, _PIXELS, _FRAMES, Tag("SharedFunctionalGroupsSequence")]


@dataclass(frozen=True, eq=False)
class SeriesLayout:
    """What most slices of a series have in common."""

    title: str
    patient: str
    study: str
    series: str
    frame_of_reference: str
    size: tuple[int, int]
    """Columns and rows."""
    orientation: tuple[float, ...]
    spacing: tuple[float, ...]
    slope: float
    intercept: float
    syntax: uid.UID
    pixel_options: dict[str, Any]
    stack: tuple[object, ...]
    """Equal for the slices of one stack."""


@dataclass(frozen=True, eq=False, slots=True)
class Slice:
    file: Path
    position: tuple[float, ...]
    layout: SeriesLayout
    pixel_offset: int
    frame: int | None = None
    """In a multi-frame file, from 0."""


@dataclass(frozen=True, eq=False)
class Survey:
    stacks: list[list[Slice]] = field(default_factory=list)
    """Those that may be a scan."""
    lone_slices: list[Slice] = field(default_factory=list)
    labels: list[Path] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)
    """DICOM files that are no part of a scan, each with what it is."""
    other_files: list[Path] = field(default_factory=list)
    """Those that are not DICOM."""
    damage: list[str] = field(default_factory=list)


def survey(source: Path) -> Survey:
    """Of the files in a folder, or of one file. Finding, pairing and reading a scan share one pass."""
    files = [file for file in visible_entries(source) if file.is_file()] if source.is_dir() else [source]
    return _survey(tuple(files), (Path.cwd(), *map(stamp, files)))


def is_plainly_series(files: Sequence[Path]) -> bool:
    """Whether a few of a folder's files show a scan, which spares reading all headers before any work."""
    count = MAX_TRACKED_PLACES + 1
    sample = _sort_out(files[max(len(files) - count, 0) // 2 :][:count])
    return any(len(_places(stack)) == count and stack[0].frame is None for stack in sample.stacks)


@lru_cache(maxsize=1024)
def _survey(files: tuple[Path, ...], _state: tuple[object, ...]) -> Survey:
    return _sort_out(files)


def _sort_out(files: Sequence[Path]) -> Survey:
    found, stacks = Survey(), defaultdict[object, list[Slice]](list)
    layouts: dict[tuple[object, ...], SeriesLayout | str] = {}
    for file in files:
        try:
            with dicom.parsing(file):
                header = dicom.read_attributes(file, _TAGS)
                if header is None:
                    found.other_files.append(file)
                elif _PIXELS not in header:
                    _add_without_pixels(found, file, header)
                elif isinstance(slices := _slices(file, header, layouts), str):
                    found.skipped[file] = slices
                else:
                    for each in slices:
                        stacks[each.layout.stack, each.frame is not None and file].append(each)
        except InputError as error:
            found.damage.append(str(error))

    longest = max((len(_places(stack)) for stack in stacks.values()), default=0)
    for stack in stacks.values():
        places, title = len(_places(stack)), stack[0].layout.title
        paths = [each.file for each in stack]
        if places <= MAX_TRACKED_PLACES and len(stack) > (1 if places == 1 else 2 * places):
            found.skipped.update(
                dict.fromkeys(paths, f"{title}, one place again and again, as in bolus tracking")
            )
        elif places < MIN_SLICES <= longest:
            found.skipped.update(dict.fromkeys(paths, f"{title}, too short for a scan"))
        elif places == 1:
            found.lone_slices.append(stack[0])
        else:
            found.stacks.append(stack)
    used = {each.file for stack in found.stacks for each in stack}
    return replace(found, skipped={file: what for file, what in found.skipped.items() if file not in used})


def _places(stack: list[Slice]) -> set[tuple[int, ...]]:
    return {tuple(round(mm / SAME_PLACE_MM) for mm in each.position) for each in stack}


def _add_without_pixels(found: Survey, file: Path, header: pydicom.Dataset) -> None:
    modality = dicom.modality(file)
    if modality in dicom.LABEL_MODALITIES:
        found.labels.append(file)
    elif modality in dicom.IMAGE_MODALITIES and "Image" in uid.UID(header.get("SOPClassUID") or "Image").name:
        raise EOFError("it has no pixels")
    else:
        found.skipped[file] = f"a DICOM file without a scan ({modality or 'an index'})"


def _slices(
    file: Path, header: pydicom.Dataset, layouts: dict[tuple[object, ...], SeriesLayout | str]
) -> list[Slice] | str:
    """The file's slices, or what it is if it has none."""
    syntax = header.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian).value
    pixels: Any = header.get_item(_PIXELS, keep_deferred=True)
    if _FRAMES in header:
        return _not_a_scan(header, placed=True) or list(_frames(file, header, pixels))
    # By the attributes' bytes: turning them into numbers takes longer than reading a slice's pixels.
    key = (
        syntax,
        _POSITION in header,
        *(item.value if (item := header.get_item(tag)) else None for tag in _SHARED),
    )
    if key not in layouts:
        if (
            not (other := _not_a_scan(header, _POSITION in header))
            and int(header.get("NumberOfFrames") or 1) > 1
        ):
            raise InputError(f"{file}: its frames do not say where they lie. Export one file for each slice.")
        layouts[key] = other or _layout(header, pixels, header, header, header)
    if isinstance(layout := layouts[key], str):
        return layout
    return [Slice(file, _position(header), layout, pixels.value_tell)]


def _frames(file: Path, header: pydicom.Dataset, pixels: Any) -> Iterator[Slice]:
    for index, groups in enumerate(dicom.frame_groups(header)):
        parts: tuple[Any, ...] = (
            groups["PlaneOrientation"],
            groups["PixelMeasures"],
            groups.get("PixelValueTransformation", {}),
        )
        yield Slice(
            file,
            _position(groups["PlanePosition"]),
            _layout(header, pixels, *parts),
            pixels.value_tell,
            index,
        )


def _position(item: pydicom.Dataset) -> tuple[float, ...]:
    x, y, z = map(float, item.ImagePositionPatient)
    return x, y, z


def _not_a_scan(header: pydicom.Dataset, placed: bool) -> str | None:
    modality, kinds = header.get("Modality"), set(np.ravel(header.get("ImageType") or ()).tolist())
    if "LOCALIZER" in kinds:
        return f"{_title(header)}, a localiser"
    if modality == "RTDOSE" or (not placed and modality not in dicom.IMAGE_MODALITIES):
        return f"a DICOM file without a scan ({modality})"
    # A slice that should have a position and has none is damaged, and reading it says so.
    is_slice = header.get("SOPClassUID") in _VOLUME_CLASSES and not kinds & {"DERIVED", "SECONDARY"}
    if kinds & _SCREEN_TYPES or header.get("SamplesPerPixel", 1) != 1 or not (placed or is_slice):
        return f"{_title(header)}, a screen capture"
    return None


def _title(header: pydicom.Dataset) -> str:
    return f"series {header.get('SeriesNumber')} '{header.get('SeriesDescription') or ''}'"


def _layout(header: pydicom.Dataset, pixels: Any, plane: Any, measures: Any, rescale: Any) -> SeriesLayout:
    orientation, spacing = (
        tuple(map(float, plane.ImageOrientationPatient)),
        tuple(map(float, measures.PixelSpacing)),
    )
    patient, study, series, frame = (
        str(header.get(name) or "")
        for name in ("PatientID", "StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
    )
    size = header.Columns, header.Rows
    return SeriesLayout(
        *(_title(header), patient, study, series, frame),
        size=size,
        orientation=orientation,
        spacing=spacing,
        slope=float(rescale.get("RescaleSlope") or 1),
        intercept=float(rescale.get("RescaleIntercept") or 0),
        syntax=header.file_meta.TransferSyntaxUID,
        pixel_options=pydicom.pixels.as_pixel_options(
            header, pixel_keyword="PixelData", pixel_vr=pixels.VR, number_of_frames=1
        ),
        stack=(series, *size, *np.round([*orientation, *spacing], 2).tolist()),
    )
