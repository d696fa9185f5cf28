"""The one image series in a folder of DICOM files."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom
from pydicom import uid

from nnseg_ext.data.files import visible_entries
from nnseg_ext.data.formats import dicom
from nnseg_ext.data.grid import Grid, check_shape
from nnseg_ext.errors import InputError

# Fewer slices than this, beside a longer series, are scouts or bolus tracking.
MIN_SLICES = 3
# How far a slice may lie from its place in an even stack, as a share of the slice distance.
MAX_UNEVENNESS = 0.2
_VOLUME_CLASSES = (uid.CTImageStorage, uid.MRImageStorage)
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
class _Slice:
    file: Path
    header: pydicom.Dataset
    position: np.ndarray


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
    for file in visible_entries(folder):
        if not file.is_file() or dicom.modality(file) not in dicom.IMAGE_MODALITIES:
            continue
        with dicom.parsing(file):
            header = pydicom.dcmread(file, defer_size=1024, force=True)
            if int(header.get("NumberOfFrames") or 1) > 1:
                raise InputError(
                    f"{file}: multi-frame images are not supported. Export one file for each slice."
                )
            if "ImagePositionPatient" not in header and header.get("SOPClassUID") not in _VOLUME_CLASSES:
                continue  # A screen capture, such as a dose report.
            position = np.array(header.ImagePositionPatient, float)
            plane = np.round([*header.ImageOrientationPatient, *header.PixelSpacing], 2).tolist()
            stack = stacks[(header.get("SeriesInstanceUID"), header.Rows, header.Columns, *plane)]
            # A file that was copied twice is one slice.
            stack[(header.get("SOPInstanceUID") or file, *position)] = _Slice(file, header, position)
    return [list(stack.values()) for stack in stacks.values()]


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
    header = each.header
    if header.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian).value.is_compressed:
        # It brings every codec, and rescales by itself, but is slower on plain files.
        import SimpleITK as sitk

        return sitk.GetArrayFromImage(sitk.ReadImage(str(each.file), imageIO="GDCMImageIO"))[0]
    stored = pydicom.pixels.pixel_array(header)
    del header.PixelData
    slope, intercept = float(header.get("RescaleSlope") or 1), float(header.get("RescaleIntercept") or 0)
    if slope == 1 and intercept.is_integer():
        return stored + np.int32(intercept)
    return stored * slope + intercept


def _fits_int16(plane: np.ndarray) -> bool:
    return plane.dtype.kind in "iu" and plane.min() >= -(2**15) and plane.max() < 2**15
