"""The one image series in a folder of DICOM files."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import uid
from pydicom.tag import BaseTag, Tag

from nnseg_ext.data.files import visible_entries
from nnseg_ext.data.formats import dicom
from nnseg_ext.data.grid import Grid, check_shape
from nnseg_ext.errors import InputError

# Fewer slices than this, beside a longer series, are scouts or bolus tracking.
MIN_SLICES = 3
# How far a slice may lie from its place in an even stack, as a share of the slice distance.
MAX_UNEVENNESS = 0.2
_VOLUME_CLASSES = (uid.CTImageStorage, uid.MRImageStorage)
_INSTANCE, _POSITION = Tag("SOPInstanceUID"), Tag("ImagePositionPatient")
_SHARED = [
    Tag(name)
    for name in (
        *("SOPClassUID", "SeriesInstanceUID", "SeriesNumber", "SeriesDescription", "NumberOfFrames"),
        *("ImageOrientationPatient", "PixelSpacing", "Rows", "Columns", "RescaleSlope", "RescaleIntercept"),
        *(
            "SamplesPerPixel",
            "PhotometricInterpretation",
            "BitsAllocated",
            "BitsStored",
            "PixelRepresentation",
        ),
    )
]
_REFERRED_TO = (
    "StudyInstanceUID",
    "SeriesInstanceUID",
    "SOPInstanceUID",
    "SOPClassUID",
    "FrameOfReferenceUID",
)
# The standard lets these be empty but not missing. Anonymisers remove them all the same.
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID"),
    *("StudyDate", "StudyTime", "ReferringPhysicianName", "PositionReferenceIndicator"),
)


@dataclass(frozen=True, eq=False)
class _Layout:
    """What most slices of a series have in common."""

    stack: tuple[object, ...]
    pixel_options: dict[str, Any]
    slope: float
    intercept: float


@dataclass(frozen=True, eq=False)
class _Slice:
    file: Path
    header: pydicom.Dataset
    position: np.ndarray
    layout: _Layout


@dataclass(frozen=True, eq=False)
class Series:
    folder: Path
    slices: list[_Slice]
    """In the order of the grid's third stored axis."""
    grid: Grid

    @classmethod
    def find(cls, folder: Path) -> "Series":
        slices = _choose(folder, _stacks(folder))
        first = slices[0].header
        with dicom.parsing(slices[0].file):
            normal = np.cross(*np.array(first.ImageOrientationPatient, float).reshape(2, 3))
            slices.sort(key=lambda each: float(each.position @ normal))
            positions, shape = (
                np.array([each.position for each in slices]),
                (first.Columns, first.Rows, len(slices)),
            )
            check_shape(folder, shape)
            step = _even_step(folder, positions, normal)
            affine = dicom.plane_affine(first.ImageOrientationPatient, first.PixelSpacing, positions[0], step)
        return cls(folder, slices, Grid(affine, shape))

    def read(self) -> np.ndarray:
        """(column, row, slice), rescaled. It stays in 16 bits unless a slice needs more."""
        voxels = np.empty(self.grid.stored_shape[::-1], np.int16)
        for index, each in enumerate(self.slices):
            with dicom.parsing(each.file):
                plane = _decode(each)
                if voxels.dtype == np.int16 and not _fits_int16(plane):
                    voxels = voxels.astype(np.float32)
                voxels[index] = plane
        return voxels.T

    def references(self) -> list[pydicom.Dataset]:
        """The slices' headers, for an object that refers to them."""
        headers = [dicom.read_header(each.file) for each in self.slices]
        if lacking := [key for key in _REFERRED_TO if not all(header.get(key) for header in headers)]:
            raise InputError(
                f"{self.folder}: a DICOM result cannot refer to it without {lacking}. Use another --format."
            )
        for header in headers:
            for key in _MAY_BE_EMPTY:
                header.setdefault(key, None)
        return headers


def first_image(folder: Path) -> Path | None:
    files = (file for file in visible_entries(folder) if file.is_file())
    return next((file for file in files if dicom.modality(file) in dicom.IMAGE_MODALITIES), None)


def _stacks(folder: Path) -> list[list[_Slice]]:
    stacks: dict[tuple[object, ...], dict[object, _Slice]] = defaultdict(dict)
    layouts: dict[tuple[object, ...], _Layout | None] = {}
    for file in visible_entries(folder):
        if not file.is_file() or (header := dicom.read_image(file, [*_SHARED, _INSTANCE, _POSITION])) is None:
            continue
        with dicom.parsing(file):
            syntax = header.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian).value
            if (key := (syntax, _POSITION in header, *_stored(header, _SHARED))) not in layouts:
                layouts[key] = _layout(file, header)
            if layout := layouts[key]:
                position = np.array(header.ImagePositionPatient, float)
                # A file that was copied twice is one slice.
                own = (*_stored(header, [_INSTANCE]), *position) if _INSTANCE in header else file
                stacks[layout.stack][own] = _Slice(file, header, position, layout)
    return [list(stack.values()) for stack in stacks.values()]


def _stored(header: pydicom.Dataset, tags: list[BaseTag]) -> tuple[object, ...]:
    """The attributes' bytes. Turning them into numbers takes longer than reading a slice's pixels."""
    return tuple(item.value if (item := header.get_item(tag)) else None for tag in tags)


def _layout(file: Path, header: pydicom.Dataset) -> _Layout | None:
    if int(header.get("NumberOfFrames") or 1) > 1:
        raise InputError(f"{file}: multi-frame images are not supported. Export one file for each slice.")
    if _POSITION not in header and header.get("SOPClassUID") not in _VOLUME_CLASSES:
        return None  # A screen capture, such as a dose report.
    plane = np.round([*header.ImageOrientationPatient, *header.PixelSpacing], 2).tolist()
    return _Layout(
        (header.get("SeriesInstanceUID"), header.Rows, header.Columns, *plane),
        pydicom.pixels.as_pixel_options(header, pixel_keyword="PixelData"),
        float(header.get("RescaleSlope") or 1),
        float(header.get("RescaleIntercept") or 0),
    )


def _choose(folder: Path, stacks: list[list[_Slice]]) -> list[_Slice]:
    full = [stack for stack in stacks if len(stack) >= MIN_SLICES] or stacks
    if len(full) > 1:
        listed = "; ".join(
            f"series {stack[0].header.get('SeriesNumber')} '{stack[0].header.get('SeriesDescription', '')}' "
            f"with {len(stack)} slices"
            for stack in full
        )
        raise InputError(f"{folder}: it holds {len(full)} series: {listed}. Put each in a folder of its own.")
    if not full or len(full[0]) < 2:
        raise InputError(f"{folder}: found no CT, MR or PET series of two slices or more.")
    return full[0]


def _even_step(folder: Path, positions: np.ndarray, normal: np.ndarray) -> np.ndarray:
    heights = positions @ normal
    gaps = np.diff(heights)
    if gaps.min() < 0.01:
        raise InputError(
            f"{folder}: two slices lie at {heights[gaps.argmin()]:.1f} mm. Export one phase only."
        )
    step, usual = (positions[-1] - positions[0]) / len(gaps), np.percentile(gaps, 50, method="lower")
    off = np.linalg.norm(positions - positions[0] - np.arange(len(positions))[:, None] * step, axis=1)
    worst = np.abs(gaps - usual).argmax()
    if max(off.max(), abs(gaps[worst] - usual)) > MAX_UNEVENNESS * usual:
        raise InputError(
            f"{folder}: its slices are {usual:g} mm apart, but {gaps[worst]:g} mm between "
            f"{heights[worst]:.1f} and {heights[worst + 1]:.1f} mm. Slices are missing or unevenly placed: "
            "export the series again."
        )
    return step


def _decode(each: _Slice) -> np.ndarray:
    header, layout = each.header, each.layout
    if (syntax := header.file_meta.TransferSyntaxUID).is_compressed:
        # It brings every codec, and rescales by itself, but is slower on plain files.
        import SimpleITK as sitk

        return sitk.GetArrayFromImage(sitk.ReadImage(str(each.file), imageIO="GDCMImageIO"))[0]
    pixels = header["PixelData"]
    del header.PixelData
    options: dict[str, Any] = layout.pixel_options | {"pixel_vr": pixels.VR}
    stored, _ = pydicom.pixels.get_decoder(syntax).as_array(pixels.value, **options)
    if layout.slope == 1 and layout.intercept.is_integer():
        shift = int(layout.intercept)
        # Sums that fit into 16 bits come out right even where their terms wrap around.
        narrow = _fits_int16(np.array([int(stored.min()) + shift, int(stored.max()) + shift, shift]))
        return np.add(stored, shift, dtype=np.int16 if narrow else np.int64, casting="unsafe")
    return stored * layout.slope + layout.intercept


def _fits_int16(plane: np.ndarray) -> bool:
    if plane.dtype == np.int16:
        return True
    return plane.dtype.kind in "iu" and plane.min() >= -(2**15) and plane.max() < 2**15
