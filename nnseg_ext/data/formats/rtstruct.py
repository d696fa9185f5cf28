"""DICOM RT Structure Sets: closed contours on the slices of a scan."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import pydicom
from pydicom import Dataset, uid

from nnseg_ext.data.colours import class_rgb
from nnseg_ext.data.files import staged
from nnseg_ext.data.formats import dicom
from nnseg_ext.data.formats.contours import fill, trace
from nnseg_ext.data.formats.dicom_series import Series
from nnseg_ext.data.formats.segments import Segment, Wanted
from nnseg_ext.data.grid import LPS_TO_RAS, Grid
from nnseg_ext.data.names import Names
from nnseg_ext.errors import InputError

_CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
# How far a contour may lie from a slice, as a share of the slice distance.
MAX_OFF_SLICE = 0.25
_DETACHED_STUDY = "1.2.840.10008.3.1.2.3.1"


def names(file: Path) -> list[str]:
    """Those of the volumes: points and lines mark no structure."""
    with dicom.parsing(file):
        return [name for name, contours in _regions(file) if contours]


def _regions(file: Path) -> Iterator[tuple[str, list[Dataset]]]:
    structure_set = pydicom.dcmread(file, force=True)
    contours = {
        item.ReferencedROINumber: item.get("ContourSequence", ()) for item in structure_set.ROIContourSequence
    }
    if "RTROIObservationsSequence" not in structure_set and len(contours) < len(
        structure_set.StructureSetROISequence
    ):
        raise EOFError("it ends among its contours")
    for region in structure_set.StructureSetROISequence:
        closed = [item for item in contours.get(region.ROINumber, ()) if item.ContourGeometricType in _CLOSED]
        yield str(region.ROIName), closed


def read(file: Path, grid: Grid, wanted: Wanted) -> Iterator[Segment]:
    with dicom.parsing(file):
        segments = [
            _rasterise(file, name, contours, grid) for name, contours in _regions(file) if wanted(name)
        ]
    yield from segments


def _points(contour: Dataset) -> np.ndarray:
    # From the raw text: pydicom would make an object of every number.
    text: Any = contour.get_item("ContourData").value
    return np.array(text.strip(b"\0 ").split(b"\\"), float).reshape(int(contour.NumberOfContourPoints), 3)


def _rasterise(file: Path, name: str, contours: list[Dataset], grid: Grid) -> Segment:
    to_index = np.linalg.inv(grid.index_affine) @ LPS_TO_RAS
    outlines = [nib.affines.apply_affine(to_index, _points(contour)) for contour in contours]
    segment = Segment(name, annotated=bool(outlines))
    if not outlines:
        return segment
    axis = int(np.max([np.ptp(outline, axis=0) for outline in outlines], axis=0).argmin())
    size = np.delete(grid.shape, axis)
    planes = defaultdict(list)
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
    for index, flats in planes.items():
        segment.add(
            np.expand_dims(fill(flats, size), axis), np.insert([0, 0], axis, index).tolist(), grid.shape
        )
    return segment


def _item(**attributes: Any) -> Dataset:
    item = Dataset()
    for keyword, value in attributes.items():
        setattr(item, keyword, value)
    return item


def write(file: Path, classes: np.ndarray, series: Series, names: Names, structures: list[str]) -> None:
    import highdicom  # Slow to load, and reading does not need it.

    headers = series.references()
    first, frame = headers[0], headers[0].FrameOfReferenceUID
    images = [
        _item(ReferencedSOPClassUID=h.SOPClassUID, ReferencedSOPInstanceUID=h.SOPInstanceUID) for h in headers
    ]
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
        if contours := list(_contours(stored == label, series, images)):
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
                ContourGeometricType=_CLOSED[0],
                NumberOfContourPoints=len(points),
                ContourData=points.round(3).ravel().tolist(),
            )
