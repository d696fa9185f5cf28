"""3D Slicer's `.seg.nrrd`: label maps in layers, with the segments described in the header."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from nnseg_ext.data.colours import class_rgb
from nnseg_ext.data.formats.segments import Segment, Spellings, Wanted
from nnseg_ext.data.names import Names
from nnseg_ext.data.volumes import Volume, read_fields, read_volume, write_volume
from nnseg_ext.errors import InputError
from nnseg_ext.geometry.grid import Grid


def has_segments(file: Path) -> bool:
    """Without them it is a plain label map, whatever its ending. An empty segmentation has none either."""
    fields = read_fields(file)
    return bool(_described(fields)) or (
        "Segmentation_ContainedRepresentationNames" in fields and not _is_drawn(file)
    )


def _is_drawn(file: Path) -> bool:
    return bool(read_volume(file).voxels.any())


def names(file: Path) -> list[Spellings]:
    return [(own["Name"],) for own in _described(read_fields(file)).values()]


def _described(fields: Mapping[str, str]) -> dict[int, dict[str, str]]:
    segments: dict[int, dict[str, str]] = {}
    for key, text in fields.items():
        if match := re.fullmatch(r"Segment(\d+)_(\w+)", key):
            segments.setdefault(int(match[1]), {})[match[2]] = text
    return {
        index: {"Name": own.get("ID", f"Segment_{index + 1}")} | own
        for index, own in sorted(segments.items())
    }


def read(file: Path, grid: Grid, wanted: Wanted, orientation: str | None) -> Iterator[Segment]:
    layers = read_volume(file, orientation)
    drawn, covered = layers.voxels[0].size > 1, set()
    for index, own in _described(read_fields(file)).items():
        # Before Slicer 4.11 each segment had a layer to itself.
        layer, value = (
            own.get("Layer", "0" if "LabelValue" in own else str(index)),
            own.get("LabelValue", "1"),
        )
        segment = Segment(own["Name"])
        if drawn:
            if not (layer.isdecimal() and value.isdecimal() and int(layer) < len(layers.voxels)):
                raise InputError(
                    f"{file}: the segment '{segment.name}' is in no layer of the file. Save it again."
                )
            covered.add((int(layer), int(value)))
            if wanted(segment.name):
                segment.place(layers.voxels[int(layer)] == int(value), layers.grid, grid, file)
        if wanted(segment.name):
            yield segment
    for number, voxels in enumerate(layers.voxels if drawn else ()):
        values = voxels[voxels != 0]
        if (unnamed := values[~np.isin(values, [value for layer, value in covered if layer == number])]).size:
            raise InputError(
                f"{file}: no segment has the value {unnamed[0]:g}, which it holds. Save it again from 3D "
                "Slicer."
            )


def write(file: Path, classes: Volume, names: Names, structures: list[str]) -> None:
    extent = " ".join(f"0 {length - 1}" for length in classes.grid.stored_shape[:3])
    fields = {
        "Segmentation_MasterRepresentation": "Binary labelmap",
        "Segmentation_ContainedRepresentationNames": "Binary labelmap|",
        "Segmentation_ReferenceImageExtentOffset": "0 0 0",
    }
    for index, name in enumerate(structures):
        described = {
            "ID": f"Segment_{index + 1}",
            "Name": re.sub(r"\s", " ", name),
            "Color": " ".join(f"{part:.6g}" for part in np.divide(class_rgb(names.classes[name]), 255)),
            "Layer": str(index if names.overlap else 0),
            "LabelValue": str(names.structures[name][0]),
            "Extent": extent,
        }
        fields |= {f"Segment{index}_{key}": text for key, text in described.items()}
    values = names.decode(classes.voxels)
    if names.overlap:
        values = np.stack(
            [
                names.mask(classes.voxels, name) * values.dtype.type(names.structures[name][0])
                for name in structures
            ]
        )
    write_volume(file, values, classes.grid, fields)
