"""What all DICOM objects share: recognising them, and their coordinates."""

import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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

from nnseg_ext.data.grid import LPS_TO_RAS
from nnseg_ext.errors import InputError

IMAGE_MODALITIES = ("CT", "MR", "PT")
LABEL_MODALITIES = ("RTSTRUCT", "SEG")
SOFTWARE = "nnseg_ext"
_MODALITY_TAG = 0x00080060
_IMAGE_TAGS = [Tag(name) for name in ("ImageType", "Modality", "PixelData")]
_DAMAGE = (
    *(OSError, EOFError, ValueError, KeyError, IndexError, AttributeError, TypeError, RuntimeError),
    *(struct.error, InvalidDicomError, BytesLengthException),
)

# These warnings quote the offending value, which can be a UID or a name, and real exports are full of them.
warnings.filterwarnings("ignore", category=UserWarning, module="pydicom.valuerep")


@contextmanager
def parsing(file: Path) -> Iterator[None]:
    """pydicom parses lazily, so damage and missing attributes surface as many kinds of error."""
    try:
        yield
    except _DAMAGE as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[-1]
        raise InputError(f"{file}: damaged or incomplete DICOM ({cause}). Export it again.") from error


def modality(file: Path) -> str | None:
    """None for a file that is not DICOM, and "" for a localiser. Reads the header's start only."""
    with file.open("rb") as stream:
        if not _starts_as_dicom(file, stream):
            return None
        with parsing(file):
            header = read_partial(stream, stop_when=lambda tag, *_: tag > _MODALITY_TAG, force=True)
            is_index = header.file_meta.get("MediaStorageSOPClassUID") == MediaStorageDirectoryStorage
            if not stream.read(1) and not is_index:
                raise EOFError("it ends within its header")
            return _kind(header)


def read_image(file: Path, tags: list[BaseTag]) -> pydicom.Dataset | None:
    """These attributes of a CT, MR or PET image, and its pixels on demand. None for any other file."""
    with file.open("rb") as stream, suppress(*_DAMAGE):
        if _starts_as_dicom(file, stream):
            header = pydicom.dcmread(stream, defer_size=1024, force=True, specific_tags=[*_IMAGE_TAGS, *tags])
            if "PixelData" in header:
                return header if _kind(header) in IMAGE_MODALITIES else None
    if modality(file) in IMAGE_MODALITIES:
        with parsing(file):
            raise EOFError("it has no pixels")
    return None


def _starts_as_dicom(file: Path, stream: BinaryIO) -> bool:
    """Planning systems often leave out the preamble, so the ending counts too."""
    marked = stream.read(132)[128:] == b"DICM"
    stream.seek(0)
    return marked or file.suffix.lower() == ".dcm"


def _kind(header: pydicom.Dataset) -> str:
    return "" if "LOCALIZER" in (header.get("ImageType") or ()) else str(header.get("Modality", ""))


def read_header(file: Path) -> pydicom.Dataset:
    with parsing(file):
        return pydicom.dcmread(file, stop_before_pixels=True, force=True)


def plane_affine(
    orientation: Any, pixel_spacing: Any, position: Any, step: np.ndarray | None = None
) -> np.ndarray:
    """From (column, row, slice) to RAS millimetres. `step` leads to the next slice, in LPS."""
    across, down = np.array(orientation, float).reshape(2, 3)
    between_rows, between_columns = map(float, pixel_spacing)
    axes = [across * between_columns, down * between_rows, np.cross(across, down) if step is None else step]
    return LPS_TO_RAS @ nib.affines.from_matvec(np.column_stack(axes), np.array(position, float))


def referenced_series(label: pydicom.Dataset) -> set[str]:
    """The series that an RTSTRUCT or a SEG was drawn on."""
    series = list(label.get("ReferencedSeriesSequence", ()))
    for frame in label.get("ReferencedFrameOfReferenceSequence", ()):
        for study in frame.get("RTReferencedStudySequence", ()):
            series += study.get("RTReferencedSeriesSequence", ())
    return {str(uid) for item in series if (uid := item.get("SeriesInstanceUID"))}


def frames_of_reference(dataset: pydicom.Dataset) -> set[str]:
    items = (dataset, *dataset.get("ReferencedFrameOfReferenceSequence", ()))
    return {str(uid) for item in items if (uid := item.get("FrameOfReferenceUID"))}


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
