"""DICOM Segmentation objects."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import highdicom
import numpy as np
from pydicom import Dataset
from pydicom.sr.coding import Code

from nnseg_ext.data.colours import class_rgb
from nnseg_ext.data.files import staged
from nnseg_ext.data.formats import dicom
from nnseg_ext.data.formats.dicom_references import source_headers
from nnseg_ext.data.formats.dicom_series import Series
from nnseg_ext.data.formats.segments import Segment, Spellings, Wanted
from nnseg_ext.data.names import Names
from nnseg_ext.data.spelling import SIDES, plain, words
from nnseg_ext.geometry.grid import Grid, check_shape

_ANATOMY, _TISSUE = Code("91723000", "SCT", "Anatomical Structure"), Code("85756007", "SCT", "Tissue")
_ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")


def names(file: Path) -> list[Spellings]:
    with dicom.parsing(file):
        return list(_spellings(dicom.read_header(file)).values())


def _spellings(header: Dataset) -> dict[int, Spellings]:
    """A segment's label, with the side or the type that its codes add. Alone, it may go by the label too."""
    # A label-map SEG describes its background as segment 0.
    items = [item for item in header.SegmentSequence if item.SegmentNumber]
    result: dict[int, Spellings] = {}
    for item in items:
        label, kind = str(item.SegmentLabel), _meanings(item, "SegmentedPropertyType")
        twins = [
            other for other in items if other is not item and plain(str(other.SegmentLabel)) == plain(label)
        ]
        parts = [
            label,
            *(kind if any(_meanings(twin, "SegmentedPropertyType") != kind for twin in twins) else ()),
        ]
        modifiers = _meanings(item, "SegmentedPropertyTypeModifier") + _meanings(
            item, "AnatomicRegionModifier"
        )
        sides = [each for each in dict.fromkeys(modifiers) if twins or not SIDES.intersection(words(label))]
        name = " ".join([*parts, *(each for each in sides if each.lower() not in words(label))])
        result[item.SegmentNumber] = (name,) if twins else (name, label)
    return result


def _meanings(item: Dataset, code: str) -> list[str]:
    """Of a code sequence at any depth: writers differ in where they put the modifiers."""
    keywords = (f"{code}CodeSequence", f"{code}Sequence")
    return [
        str(each.CodeMeaning)
        for element in item.iterall()
        if element.keyword in keywords
        for each in element.value
    ]


def read(file: Path, grid: Grid, wanted: Wanted, orientation: str | None) -> Iterator[Segment]:
    with dicom.parsing(file):
        image = highdicom.imread(file)
        check_shape(file, (image.Columns, image.Rows, 1))
        segments = {number: Segment(name) for number, (name, *_) in _spellings(image).items() if wanted(name)}
        threshold = image.get("MaximumFractionalValue", 1) / 2
        for index, groups in enumerate(dicom.frame_groups(image)):
            if image.SegmentationType == "LABELMAP":
                pixels = image.get_stored_frame(index + 1)
                masks = {number: pixels == number for number in np.unique(pixels) if number in segments}
            elif (number := groups["SegmentIdentification"].ReferencedSegmentNumber) in segments:
                masks = {number: image.get_stored_frame(index + 1) > threshold}
            else:
                continue
            affine = dicom.plane_affine(
                groups["PlaneOrientation"].ImageOrientationPatient,
                groups["PixelMeasures"].PixelSpacing,
                groups["PlanePosition"].ImagePositionPatient,
            )
            affine[:3, 3] = grid.evened(affine[:3, 3])
            plane = Grid(affine, (image.Columns, image.Rows, 1))
            for number, mask in masks.items():
                segments[number].place(plane.from_stored(mask.T[..., None]), plane, grid, file)
    yield from segments.values()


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
    headers, stored = source_headers(series), series.grid.to_stored(classes).T
    frames = (
        np.stack([names.mask(stored, name) for name in structures], axis=-1)
        if names.overlap
        else numbers[stored]
    )
    if series.slices[0].frame is not None:
        # In the order of the file's own frames.
        ordered = np.zeros((int(headers[0].NumberOfFrames), *frames.shape[1:]), frames.dtype)
        ordered[np.array([each.frame for each in series.slices])] = frames
        frames = ordered
    # highdicom remarks on the form of the patient's name, and quotes it.
    with warnings.catch_warnings(), dicom.parsing(series.source):
        warnings.simplefilter("ignore", UserWarning)
        result = highdicom.seg.Segmentation(
            headers,
            np.ascontiguousarray(frames),
            "BINARY",
            descriptions,
            omit_empty_frames=bool(frames.any()),
            **identity,
        )
    with staged(file) as draft:
        result.save_as(draft)
