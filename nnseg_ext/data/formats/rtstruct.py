"""DICOM RT Structure Sets: closed contours on the slices of a scan."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import cycle
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import pydicom
from pydicom import Dataset, uid

from nnseg_ext.data.colours import class_rgb
from nnseg_ext.data.files import staged, stamp
from nnseg_ext.data.formats import dicom
from nnseg_ext.data.formats.contours import enclosed, trace
from nnseg_ext.data.formats.dicom_references import source_headers
from nnseg_ext.data.formats.dicom_series import Series
from nnseg_ext.data.formats.segments import Segment, Spellings, Wanted
from nnseg_ext.data.names import Names
from nnseg_ext.errors import InputError
from nnseg_ext.geometry.grid import LPS_TO_RAS, Grid
from nnseg_ext.progress import MAX_WORKERS

_CLOSED, _XOR, _OPEN = "CLOSED_PLANAR", "CLOSEDPLANAR_XOR", "OPEN_PLANAR"
_FILLED = (_CLOSED, _XOR, "INTERPOLATED_PLANAR")
# How far a contour may lie from a slice, as a share of the slice distance.
MAX_OFF_SLICE = 0.25
_DETACHED_STUDY = "1.2.840.10008.3.1.2.3.1"


def names(file: Path) -> list[Spellings]:
    """Those of the volumes: points and wires mark no structure."""
    with dicom.parsing(file):
        return [(name,) for name, contours in _regions(file) if any(map(_is_outline, contours))]


def markers(file: Path) -> list[str]:
    """The names of the points and wires."""
    with dicom.parsing(file):
        return [name for name, contours in _regions(file) if contours and not any(map(_is_outline, contours))]


def _is_outline(contour: Dataset) -> bool:
    kind = contour.ContourGeometricType
    return kind in _FILLED or (
        kind not in ("POINT", "OPEN_NONPLANAR") and int(contour.NumberOfContourPoints) > 2
    )


def _regions(file: Path) -> list[tuple[str, list[Dataset]]]:
    return _parsed(file.absolute(), stamp(file))


# Names and contours are asked for one after the other, by each of the threads that read cases.
@lru_cache(maxsize=MAX_WORKERS)
def _parsed(file: Path, _stamp: str) -> list[tuple[str, list[Dataset]]]:
    structure_set, contours = pydicom.dcmread(file, force=True), defaultdict[int, list[Dataset]](list)
    for item in structure_set.ROIContourSequence:
        contours[item.ReferencedROINumber] += item.get("ContourSequence", ())
    regions = {region.ROINumber: str(region.ROIName) for region in structure_set.StructureSetROISequence}
    if "RTROIObservationsSequence" not in structure_set and len(contours) < len(regions):
        raise EOFError("it ends among its contours")
    if len(regions) < len(structure_set.StructureSetROISequence) or any(
        contours[n] for n in contours.keys() - regions.keys()
    ):
        raise ValueError("some contours belong to no single structure")
    return [(name, contours[number]) for number, name in regions.items()]


def read(file: Path, grid: Grid, wanted: Wanted, orientation: str | None) -> Iterator[Segment]:
    with dicom.parsing(file):
        segments = [
            _rasterise(file, name, contours, grid)
            for name, contours in _regions(file)
            if wanted(name) and any(map(_is_outline, contours))
        ]
    yield from segments


def _points(contour: Dataset) -> np.ndarray:
    # From the raw text: pydicom would make an object of every number.
    text: Any = contour.get_item("ContourData").value
    return np.array(text.strip(b"\0 ").split(b"\\"), float).reshape(int(contour.NumberOfContourPoints), 3)


def _rasterise(file: Path, name: str, contours: list[Dataset], grid: Grid) -> Segment:
    to_index, outlines = np.linalg.inv(grid.index_affine), []
    for contour in contours:
        points, kind = _points(contour), contour.ContourGeometricType
        if kind not in _FILLED and not (kind == _OPEN and np.allclose(points[0], points[-1], atol=0.01)):
            raise InputError(
                f"{file}: '{name}' has a contour of the type {kind}, which encloses nothing. Close or remove "
                "it, or leave this structure out with a names file."
            )
        outlines.append(nib.affines.apply_affine(to_index, grid.evened(points * LPS_TO_RAS.diagonal()[:3])))
    axis = int(np.max([np.ptp(outline, axis=0) for outline in outlines], axis=0).argmin())
    size, segment, planes = np.delete(grid.shape, axis), Segment(name, annotated=True), defaultdict(list)
    for outline in outlines:
        index, flat = round(outline[:, axis].mean()), np.delete(outline, axis, axis=1)
        if not 0 <= index < grid.shape[axis]:
            segment.overhangs = True
            continue
        if (off := np.abs(outline[:, axis] - index).max()) > MAX_OFF_SLICE:
            raise InputError(
                f"{file}: contours of '{name}' lie {off * grid.spacing[axis]:.1f} mm off the scan's slices. "
                "Give the series that they were drawn on."
            )
        segment.overhangs |= bool((flat < -1).any() or (flat > size).any())
        planes[index].append(flat)
    exclusive = any(contour.ContourGeometricType == _XOR for contour in contours)
    for index, flats in planes.items():
        corner, mask = enclosed(flats, size, exclusive)
        segment.add(np.expand_dims(mask, axis), np.insert(corner, axis, index).tolist(), grid.shape)
    return segment


def _item(**attributes: Any) -> Dataset:
    item = Dataset()
    for keyword, value in attributes.items():
        setattr(item, keyword, value)
    return item


def write(file: Path, classes: np.ndarray, series: Series, names: Names, structures: list[str]) -> None:
    import highdicom  # Slow to load, and reading does not need it.

    headers = source_headers(series)
    first, frame = headers[0], headers[0].FrameOfReferenceUID
    images = []
    for header, each in zip(cycle(headers), series.slices):
        images.append(
            _item(ReferencedSOPClassUID=header.SOPClassUID, ReferencedSOPInstanceUID=header.SOPInstanceUID)
        )
        if each.frame is not None:
            images[-1].ReferencedFrameNumber = each.frame + 1
    # Explicit VR would limit a contour to 64 kB.
    result = highdicom.SOPClass(
        study_instance_uid=first.StudyInstanceUID,
        sop_class_uid=uid.RTStructureSetStorage,
        modality="RTSTRUCT",
        transfer_syntax_uid=uid.ImplicitVRLittleEndian,
        **dicom.new_series(),
    )
    result.copy_patient_and_study_information(first)
    source = _item(SeriesInstanceUID=first.SeriesInstanceUID, ContourImageSequence=images)
    study = _item(
        ReferencedSOPClassUID=_DETACHED_STUDY,
        ReferencedSOPInstanceUID=first.StudyInstanceUID,
        RTReferencedSeriesSequence=[source],
    )
    result.update(
        _item(
            OperatorsName=None,
            FrameOfReferenceUID=frame,
            PositionReferenceIndicator=first.PositionReferenceIndicator,
            StructureSetLabel=dicom.SOFTWARE,
            StructureSetDate=result.InstanceCreationDate,
            StructureSetTime=result.InstanceCreationTime,
            ApprovalStatus="UNAPPROVED",
            ReferencedFrameOfReferenceSequence=[
                _item(FrameOfReferenceUID=frame, RTReferencedStudySequence=[study])
            ],
            StructureSetROISequence=[],
            ROIContourSequence=[],
            RTROIObservationsSequence=[],
        )
    )
    stored = series.grid.to_stored(classes)
    for number, name in enumerate(structures, start=1):
        label = names.classes[name]
        result.StructureSetROISequence.append(
            _item(
                ROINumber=number,
                ReferencedFrameOfReferenceUID=frame,
                ROIName=dicom.long_string(name),
                ROIGenerationAlgorithm="AUTOMATIC",
            )
        )
        region = _item(ReferencedROINumber=number, ROIDisplayColor=list(class_rgb(label)))
        if contours := list(_contours(names.mask(stored, name), series, images)):
            region.ContourSequence = contours
        result.ROIContourSequence.append(region)
        result.RTROIObservationsSequence.append(
            _item(
                ObservationNumber=number,
                ReferencedROINumber=number,
                RTROIInterpretedType="ORGAN",
                ROIInterpreter=None,
            )
        )
    with staged(file) as draft:
        result.save_as(draft, enforce_file_format=True)


def _contours(mask: np.ndarray, series: Series, images: list[Dataset]) -> Iterator[Dataset]:
    """`mask` is (column, row, slice). A hole is a contour inside another."""
    in_plane = (LPS_TO_RAS @ series.grid.affine)[:3, :2]
    for index in np.flatnonzero(mask.any(axis=(0, 1))):
        for outline in trace(mask[:, :, index]):
            points = outline @ in_plane.T + series.slices[index].position
            yield _item(
                ContourImageSequence=[images[index]],
                ContourGeometricType=_CLOSED,
                NumberOfContourPoints=len(points),
                ContourData=points.round(3).ravel().tolist(),
            )
