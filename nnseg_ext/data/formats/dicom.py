"""What all DICOM objects share: recognising them, and their coordinates."""

import struct
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO

import nibabel as nib
import numpy as np
import pydicom
from pydicom.errors import BytesLengthException, InvalidDicomError
from pydicom.filereader import read_partial
from pydicom.tag import BaseTag, Tag
from pydicom.uid import MediaStorageDirectoryStorage, generate_uid

from nnseg_ext.data.files import stamp
from nnseg_ext.errors import unreadable
from nnseg_ext.geometry.grid import LPS_TO_RAS

IMAGE_MODALITIES = ("CT", "MR", "PT")
LABEL_MODALITIES = ("RTSTRUCT", "SEG")
SOFTWARE = "nnseg_ext"
_MODALITY_TAG = 0x00080060
# Structure sets, segmentations and plans go on for long after these, and no scan has them.
_NOT_IN_SCANS = frozenset(
    int(Tag(name)) for name in ("StructureSetROISequence", "SegmentSequence", "RTPlanLabel")
)
_REFERENCE_TAGS = [
    Tag(name)
    for name in ("ReferencedSeriesSequence", "FrameOfReferenceUID", "ReferencedFrameOfReferenceSequence")
]
# The file's own attributes or, without those, the general ones.
_FIRST_GROUPS = (b"\2\0", b"\x08\0")
_DAMAGE = (
    *(OSError, EOFError, ValueError, KeyError, IndexError, AttributeError, TypeError, RuntimeError),
    *(struct.error, InvalidDicomError, BytesLengthException),
)

# These warnings quote the offending value, which can be a UID or a name, and real exports are full of them.
warnings.filterwarnings("ignore", category=UserWarning, module="pydicom.valuerep")


def parsing(file: Path) -> AbstractContextManager[None]:
    """pydicom parses lazily, so damage and missing attributes surface as many kinds of error."""
    return unreadable(file, _DAMAGE, "damaged or incomplete DICOM", "Export it again.")


def modality(file: Path) -> str | None:
    """None for a file that is not DICOM. Reads the header's start only."""
    with file.open("rb") as stream:
        if not _starts_as_dicom(file, stream):
            return None
        with parsing(file):
            header = read_partial(stream, stop_when=lambda tag, *_: tag > _MODALITY_TAG, force=True)
            is_index = header.file_meta.get("MediaStorageSOPClassUID") == MediaStorageDirectoryStorage
            if not stream.read(1) and not is_index:
                raise EOFError("it ends within its header")
            return str(header.get("Modality", ""))


def read_attributes(file: Path, tags: list[BaseTag]) -> pydicom.Dataset | None:
    """Just these, with long values left on the disk. None for a file that is not DICOM."""
    with file.open("rb") as stream:
        if not _starts_as_dicom(file, stream):
            return None
        return read_partial(stream, lambda tag, *_: int(tag) in _NOT_IN_SCANS, 1024, True, list(tags))


def _starts_as_dicom(file: Path, stream: BinaryIO) -> bool:
    """Older archives and planning systems leave out the preamble, and start with the first attribute."""
    start = stream.read(132)
    stream.seek(0)
    bare = (
        start[:2] in _FIRST_GROUPS
        and start[3:4] == b"\0"
        and (start[4:6].isupper() or start[5:8] == bytes(3))
    )
    return start[128:] == b"DICM" or bare or file.suffix.lower() in (".dcm", ".ima")


def read_header(file: Path) -> pydicom.Dataset:
    with parsing(file):
        return pydicom.dcmread(file, stop_before_pixels=True, force=True)


def frame_groups(header: pydicom.Dataset) -> Iterator[dict[str, pydicom.Dataset]]:
    """For each frame, its functional groups by name, such as `PlanePosition`: its own, or else the shared."""

    def by_name(groups: pydicom.Dataset) -> dict[str, pydicom.Dataset]:
        return {
            each.keyword.removesuffix("Sequence"): each.value[0]
            for each in groups
            if each.VR == "SQ" and each.value
        }

    shared = by_name((header.get("SharedFunctionalGroupsSequence") or [pydicom.Dataset()])[0])
    for own in header.PerFrameFunctionalGroupsSequence:
        yield shared | by_name(own)


def plane_affine(
    orientation: Any, pixel_spacing: Any, position: Any, step: np.ndarray | None = None
) -> np.ndarray:
    """From (column, row, slice) to RAS millimetres. `step` leads to the next slice, in LPS."""
    across, down = np.array(orientation, float).reshape(2, 3)
    between_rows, between_columns = map(float, pixel_spacing)
    axes = [across * between_columns, down * between_rows, np.cross(across, down) if step is None else step]
    return LPS_TO_RAS @ nib.affines.from_matvec(np.column_stack(axes), np.array(position, float))


def read_references(label: Path) -> tuple[set[str], set[str]]:
    """The series that an RTSTRUCT or a SEG was drawn on, and its frames of reference."""
    return _references(label.absolute(), stamp(label))


@lru_cache(maxsize=4096)
def _references(label: Path, _stamp: str) -> tuple[set[str], set[str]]:
    with parsing(label):
        header = read_attributes(label, _REFERENCE_TAGS) or pydicom.Dataset()
        frames = list(header.get("ReferencedFrameOfReferenceSequence", ()))
        series = list(header.get("ReferencedSeriesSequence", ()))
        for study in (each for frame in frames for each in frame.get("RTReferencedStudySequence", ())):
            series += study.get("RTReferencedSeriesSequence", ())
        return (
            {str(uid) for item in series if (uid := item.get("SeriesInstanceUID"))},
            {str(uid) for item in (header, *frames) if (uid := item.get("FrameOfReferenceUID"))},
        )


def new_series() -> dict[str, Any]:
    """The arguments with which highdicom starts an object in a series of its own."""
    return {
        "series_instance_uid": generate_uid(),
        "series_number": 900,
        "sop_instance_uid": generate_uid(),
        "instance_number": 1,
        "series_description": "Automatic segmentation, research use only",
        "manufacturer": SOFTWARE,
        "manufacturer_model_name": SOFTWARE,
        "software_versions": version(SOFTWARE),
        "device_serial_number": "0",
        "specific_character_set": "ISO_IR 192",
    }


def long_string(text: str) -> str:
    """Text as the value representation LO allows it."""
    return " ".join(text.replace("\\", "/").split()).encode()[:64].decode(errors="ignore")
