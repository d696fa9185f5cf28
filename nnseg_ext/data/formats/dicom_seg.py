"""DICOM Segmentation objects."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import highdicom
import numpy as np
from pydicom import Dataset
from pydicom.sr.coding import Code

from nnseg_ext.data.colours import class_rgb
from nnseg_ext.data.files import staged
from nnseg_ext.data.formats import dicom
from nnseg_ext.data.formats.dicom_series import Series
from nnseg_ext.data.formats.segments import Segment, Wanted
from nnseg_ext.data.grid import Grid, check_shape
from nnseg_ext.data.names import Names

_ANATOMY, _TISSUE = Code("91723000", "SCT", "Anatomical Structure"), Code("85756007", "SCT", "Tissue")
_ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")


def names(file: Path) -> list[str]:
    with dicom.parsing(file):
        return list(_labels(dicom.read_header(file)).values())


def _labels(header: Dataset) -> dict[int, str]:
    """A label-map SEG describes its background as segment 0."""
    return {
        item.SegmentNumber: str(item.SegmentLabel) for item in header.SegmentSequence if item.SegmentNumber
    }


def read(file: Path, grid: Grid, wanted: Wanted) -> Iterator[Segment]:
    with dicom.parsing(file):
        image = highdicom.imread(file)
        check_shape(file, (image.Columns, image.Rows, 1))
        segments = {number: Segment(name) for number, name in _labels(image).items() if wanted(name)}
        threshold = image.get("MaximumFractionalValue", 1) / 2
        for index, own in enumerate(image.PerFrameFunctionalGroupsSequence):
            groups = (own, *image.get("SharedFunctionalGroupsSequence", ()))
            if image.SegmentationType == "LABELMAP":
                pixels = image.get_stored_frame(index + 1)
                masks = {number: pixels == number for number in np.unique(pixels) if number in segments}
            elif (number := _item(groups, "SegmentIdentification").ReferencedSegmentNumber) in segments:
                masks = {number: image.get_stored_frame(index + 1) > threshold}
            else:
                continue
            affine = dicom.plane_affine(
                _item(groups, "PlaneOrientation").ImageOrientationPatient,
                _item(groups, "PixelMeasures").PixelSpacing,
                _item(groups, "PlanePosition").ImagePositionPatient,
            )
            plane = Grid(affine, (image.Columns, image.Rows, 1))
            for number, mask in masks.items():
                segments[number].place(plane.from_stored(mask.T[..., None]), plane, grid, file)
    yield from segments.values()


def _item(groups: tuple[Dataset, ...], name: str) -> Any:
    """A functional group's item: the frame's own, or else the shared one."""
    return [group[f"{name}Sequence"][0] for group in groups if f"{name}Sequence" in group][0]  # noqa: RUF015


def write(file: Path, classes: np.ndarray, series: Series, names: Names, structures: list[str]) -> None:
    identity = dicom.new_series()
    algorithm = highdicom.AlgorithmIdentificationSequence(
        dicom.SOFTWARE, _ARTIFICIAL_INTELLIGENCE, identity["software_versions"]
    )
    numbers, descriptions = np.zeros(names.ignore, np.uint8), []
    for number, name in enumerate(structures, start=1):
        numbers[names.classes[name]] = number
        colour = highdicom.color.CIELabColor.from_rgb(*class_rgb(names.classes[name]))
        label = dicom.long_string(name)
        descriptions.append(
            highdicom.seg.SegmentDescription(
                number, label, _ANATOMY, _TISSUE, "AUTOMATIC", algorithm, display_color=colour
            )
        )
    frames = np.ascontiguousarray(series.grid.to_stored(numbers[classes]).T)
    # highdicom remarks on the form of the patient's name, and quotes it.
    with warnings.catch_warnings(), dicom.parsing(series.folder):
        warnings.simplefilter("ignore", UserWarning)
        result = highdicom.seg.Segmentation(
            series.references(),
            frames,
            "BINARY",
            descriptions,
            omit_empty_frames=bool(frames.any()),
            **identity,
        )
    with staged(file) as draft:
        result.save_as(draft)
