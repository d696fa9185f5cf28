"""Writing predictions in the format that the user's tools take."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from nnseg_ext.data.colours import class_rgb
from nnseg_ext.data.files import staged, write_json
from nnseg_ext.data.formats import rtstruct, slicer
from nnseg_ext.data.formats.dicom_series import Series
from nnseg_ext.data.locks import locked
from nnseg_ext.data.names import Names
from nnseg_ext.data.tables import read_table, write_table
from nnseg_ext.data.volumes import Volume, write_volume
from nnseg_ext.errors import InputError

Format = Literal["nifti", "nrrd", "seg.nrrd", "dicom-seg", "rtstruct"]
ENDINGS: dict[Format, str] = {
    "nifti": ".nii.gz",
    "nrrd": ".nrrd",
    "seg.nrrd": ".seg.nrrd",
    "dicom-seg": ".dcm",
    "rtstruct": ".dcm",
}
VOLUMES, COLOUR_TABLE, NAMES, PROBABILITIES = (
    "volumes.csv",
    "result_colours.ctbl",
    "result_names.json",
    "probabilities",
)
_VOLUME_COLUMNS = ("case", "structure", "volume_ml")


def check_format(kind: Format, scan: Path) -> None:
    if ENDINGS[kind] == ".dcm" and not scan.is_dir():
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
        _write_legend(file.parent, names)


def _write_legend(folder: Path, names: Names) -> None:
    """Label maps have no room for names and colours: these are a names file and 3D Slicer's colour table."""
    write_json(folder / NAMES, {name: values[0] for name, values in names.structures.items()})
    lines = ["0 background 0 0 0 0"]
    for name, label in names.classes.items():
        lines.append(
            " ".join(map(str, (names.structures[name][0], "_".join(name.split()), *class_rgb(label), 255)))
        )
    with staged(folder / COLOUR_TABLE) as draft:
        draft.write_text("\n".join(lines) + "\n", encoding="utf-8")


def millilitres(classes: Volume, names: Names) -> dict[str, float]:
    counts = names.count(classes.voxels).sum(axis=0)
    return {name: float(counts[label] * classes.grid.voxel_ml) for name, label in names.classes.items()}


@contextmanager
def volume_table(folder: Path) -> Iterator[dict[str, dict[str, float]]]:
    """Millilitres by case and structure, for `volumes.csv`. Other cases' rows stay."""
    file, volumes = folder / VOLUMES, dict[str, dict[str, float]]()

    def earlier() -> list[dict[str, str]]:
        return read_table(file, dict.fromkeys(_VOLUME_COLUMNS, ())) if file.exists() else []

    earlier()  # Another table of this name is refused before any work.
    try:
        yield volumes
    finally:
        if volumes:
            # Jobs that each predict one scan may share the folder.
            with locked(folder, wait=True):
                rows: list[tuple[Any, ...]] = [
                    tuple(row.values()) for row in earlier() if row["case"] not in volumes
                ]
                rows += [
                    (case, name, round(ml, 3)) for case, own in volumes.items() for name, ml in own.items()
                ]
                write_table(file, _VOLUME_COLUMNS, sorted(rows, key=lambda row: row[0]))
