"""One mask file for each structure."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nnseg_ext.data.formats.segments import Segment, Spellings, Wanted
from nnseg_ext.data.names import as_whole_numbers
from nnseg_ext.data.volumes import laid_on, read_label_values, stem
from nnseg_ext.errors import InputError
from nnseg_ext.geometry.grid import Grid


@dataclass(frozen=True)
class Masks:
    """Files of one folder, which may hold their scan too."""

    files: tuple[Path, ...]

    def __str__(self) -> str:
        return str(self.files[0].parent)


def names(masks: Masks) -> list[Spellings]:
    return [(stem(file),) for file in masks.files]


def read(masks: Masks, grid: Grid, wanted: Wanted, orientation: str | None) -> Iterator[Segment]:
    for file in masks.files:
        if not wanted(stem(file)):
            continue
        volume = laid_on(read_label_values(file, orientation), grid)
        values = as_whole_numbers(volume.voxels, file)
        mask = values > 0
        if (values[mask] != values.max()).any():
            raise InputError(f"{file}: a mask of one structure must hold 0 and one other value.")
        # Somebody wrote this file, so an empty one says that the structure is not there.
        segment = Segment(stem(file), annotated=mask.size > 1)
        segment.place(mask, volume.grid, grid, file)
        yield segment
