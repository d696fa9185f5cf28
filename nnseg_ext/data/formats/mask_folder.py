"""A folder with one mask file for each structure."""

from collections.abc import Iterator
from pathlib import Path

from nnseg_ext.data.formats.segments import Segment, Wanted
from nnseg_ext.data.grid import Grid
from nnseg_ext.data.names import as_whole_numbers
from nnseg_ext.data.volumes import image_files, read_label_values
from nnseg_ext.errors import InputError


def names(folder: Path) -> list[str]:
    return list(image_files(folder))


def read(folder: Path, grid: Grid, wanted: Wanted) -> Iterator[Segment]:
    for name, file in image_files(folder).items():
        if not wanted(name):
            continue
        volume = read_label_values(file)
        values = as_whole_numbers(volume.voxels, file)
        mask = values > 0
        if (values[mask] != values.max()).any():
            raise InputError(f"{file}: a mask of one structure must hold 0 and one other value.")
        # Somebody wrote this file, so an empty one says that the structure is not there.
        segment = Segment(name, annotated=mask.size > 1)
        segment.place(mask, volume.grid, grid, file)
        yield segment
