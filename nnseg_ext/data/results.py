"""Writing predictions in the format that the user's tools take."""

from pathlib import Path
from typing import Literal

from nnseg_ext.data.formats import rtstruct, slicer
from nnseg_ext.data.formats.dicom_series import Series
from nnseg_ext.data.names import Names
from nnseg_ext.data.volumes import Volume, is_dicom, write_volume
from nnseg_ext.errors import InputError
from nnseg_ext.geometry.straightening import Straightening

Format = Literal["nifti", "nrrd", "seg.nrrd", "dicom-seg", "rtstruct"]
ENDINGS: dict[Format, str] = {
    "nifti": ".nii.gz",
    "nrrd": ".nrrd",
    "seg.nrrd": ".seg.nrrd",
    "dicom-seg": ".dcm",
    "rtstruct": ".dcm",
}
LABEL_MAPS = ("nifti", "nrrd")
VOLUMES, PROBABILITIES = "volumes.csv", "probabilities"


def check_format(kind: Format, scan: Path) -> None:
    if ENDINGS[kind] == ".dcm" and not is_dicom(scan):
        raise InputError(f"{scan}: {kind} refers to a DICOM series, and this is none. Use another --format.")


def write_result(
    file: Path, kind: Format, classes: Volume, names: Names, structures: list[str], scan: Path
) -> None:
    """`classes` is on the grid of `scan`."""
    check_format(kind, scan)
    if kind == "seg.nrrd":
        slicer.write(file, classes, names, structures)
    elif kind == "rtstruct":
        rtstruct.write(file, classes.voxels, Series.find(scan), names, structures)
    elif kind == "dicom-seg":
        from nnseg_ext.data.formats import dicom_seg  # Loads highdicom, which is slow.

        dicom_seg.write(file, classes.voxels, Series.find(scan), names, structures)
    else:
        write_volume(file, names.decode(classes.voxels), classes.grid)


def millilitres(classes: Volume, names: Names) -> dict[str, float]:
    straight = Straightening.of(classes.grid)
    counts = names.count(straight.labels(classes.voxels)).sum(axis=0)
    return {
        name: float(counts[names.members(name)].sum() * straight.grid.voxel_ml) for name in names.structures
    }
