"""3D Slicer's `.seg.nrrd`: label maps in layers, with the segments described in the header."""

import re
from collections.abc import Iterator, Mapping
from itertools import count, takewhile
from pathlib import Path

import numpy as np

from nnseg_ext.data.colours import class_rgb
from nnseg_ext.data.formats.segments import Segment, Wanted
from nnseg_ext.data.grid import Grid
from nnseg_ext.data.names import Names
from nnseg_ext.data.volumes import Volume, read_fields, read_volume, write_volume
from nnseg_ext.errors import InputError


def names(file: Path) -> list[str]:
    return _names(read_fields(file))


def _names(fields: Mapping[str, str]) -> list[str]:
    keys = takewhile(fields.__contains__, (f"Segment{index}_Name" for index in count()))
    return [fields[key] for key in keys]


def read(file: Path, grid: Grid, wanted: Wanted) -> Iterator[Segment]:
    fields, layers = read_fields(file), read_volume(file)
    for index, name in enumerate(_names(fields)):
        if not wanted(name):
            continue
        # Before Slicer 4.11 each segment had a layer to itself.
        layer, value = (
            fields.get(f"Segment{index}_Layer", str(index)),
            fields.get(f"Segment{index}_LabelValue", "1"),
        )
        segment = Segment(name)
        if layers.voxels[0].size > 1:
            if not (layer.isdecimal() and value.isdecimal() and int(layer) < len(layers.voxels)):
                raise InputError(f"{file}: the segment '{name}' is in no layer of the file. Save it again.")
            segment.place(layers.voxels[int(layer)] == int(value), layers.grid, grid, file)
        yield segment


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
            "Layer": "0",
            "LabelValue": str(names.structures[name][0]),
            "Extent": extent,
        }
        fields |= {f"Segment{index}_{key}": text for key, text in described.items()}
    write_volume(file, names.decode(classes.voxels), classes.grid, fields)
