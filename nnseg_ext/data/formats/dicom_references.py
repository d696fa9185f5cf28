"""A scan's headers, fit for a new object to refer to and to copy its patient and study from."""

import re

from pydicom import DataElement, Dataset, config, valuerep

from nnseg_ext.data.formats import dicom
from nnseg_ext.data.formats.dicom_series import Series
from nnseg_ext.errors import InputError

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
_CHOICES = {"PatientSex": ("M", "F", "O"), "PatientIdentityRemoved": ("YES", "NO")}
_PARSERS = {"DA": valuerep.DA, "TM": valuerep.TM, "DT": valuerep.DT}
_CHECKED = {*_PARSERS, "AS", "CS", "DS", "IS", "SH", "LO"}
# General, patient and clinical trial attributes, and the study's id.
_COPIED_GROUPS = (0x0008, 0x0010, 0x0012, 0x0020)


def source_headers(series: Series) -> list[Dataset]:
    """One for each slice or, where the slices are the frames of a file, just that file's."""
    headers = [dicom.read_header(file) for file in dict.fromkeys(each.file for each in series.slices)]
    if lacking := [key for key in _REFERRED_TO if not all(header.get(key) for header in headers)]:
        raise InputError(
            f"{series.source}: a DICOM result cannot refer to it without {lacking}. Use another --format."
        )
    with dicom.parsing(series.source):
        first = headers[0]
        # A result takes its patient and study from the first header.
        for tag in [tag for tag in first.keys() if tag.group in _COPIED_GROUPS]:  # noqa: SIM118
            if not _mend(first, tag):
                del first[tag]
        for header in headers:
            for key in _MAY_BE_EMPTY:
                header.setdefault(key, None)
            shared = header.get("SharedFunctionalGroupsSequence") or [Dataset()]
            for measures in shared[0].get("PixelMeasuresSequence") or [header]:
                if not measures.get("SliceThickness"):
                    measures.SliceThickness = round(series.grid.stored_spacing[2], 4)
    return headers


def _mend(header: Dataset, tag: int) -> bool:
    """Whether the attribute is valid, once a date or time has lost its separators."""
    try:
        element: DataElement = header[tag]
        if element.VR not in _CHECKED or element.VM != 1:
            return True
        text = str(element.value)
        if element.VR in ("DA", "TM"):
            text = re.sub("[-./]" if element.VR == "DA" else ":", "", text)
        valuerep.validate_value(element.VR, text, config.RAISE)
        if element.VR in _PARSERS:
            _PARSERS[element.VR](text)
            element.value = text
    except ValueError:
        return False
    return text in _CHOICES.get(element.keyword, (text,))
