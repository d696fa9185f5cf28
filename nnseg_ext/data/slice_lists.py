"""The file that lists each case's annotated slices."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np

from nnseg_ext.data.files import read_json
from nnseg_ext.data.names import Names
from nnseg_ext.data.spelling import typed
from nnseg_ext.errors import InputError
from nnseg_ext.geometry.grid import PLANES, Grid, plane_box

SliceList = list[int] | Literal["all"] | dict[str, Any]
"""Axial slices, or further such lists by plane and by structure."""
Slice = tuple[int, int]
"""An axis among z, y and x, and an index along it."""


def read_slice_lists(file: Path) -> dict[str, SliceList]:
    content = read_json(file)
    if not isinstance(content, dict):
        raise InputError(f'{file}: expected slices by case, such as {{"case1": [10, 30], "case2": "all"}}.')

    def by_key(given: dict[str, Any], owner: str, depth: int) -> dict[str, SliceList]:
        lists: dict[str, SliceList] = {}
        for key, own in given.items():
            is_plane = bool(depth) and typed(key).lower() in PLANES
            if (key := typed(key).lower() if is_plane else typed(key)) in lists:
                raise InputError(f"{file}: '{key}' is given twice.")
            if depth > 1 and not is_plane:
                raise InputError(f"{file}: {owner} has the plane '{key}'. Choose from {', '.join(PLANES)}.")
            nested = isinstance(own, dict) and not is_plane
            lists[key] = by_key(own, owner or key, depth + 1) if nested else _numbers(own, owner or key, file)
        return lists

    return by_key(content, "", 0)


def _numbers(given: Any, case: str, file: Path) -> SliceList:
    texts = [typed(str(each)).lower() for each in (given if isinstance(given, list) else [given])]
    if texts == ["all"]:
        return "all"
    if odd := [text for text in texts if not is_whole_number(text)]:
        raise InputError(f'{file}: {case} has the slice {odd[0]!r}. Give a list of whole numbers, or "all".')
    return [int(float(text)) for text in texts]


def is_whole_number(text: str) -> bool:
    return bool(re.fullmatch(r"-?\d+(\.0+)?", text))


def slices_by_class(listed: SliceList, names: Names, grid: Grid, file: object) -> dict[int, set[Slice]]:
    """The slices that were annotated for each class. The list counts them as the file of `grid` does."""
    entries = listed if isinstance(listed, dict) else {PLANES[0]: listed}
    common = {key: own for key, own in entries.items() if key in PLANES}
    slices = {label: _slices(common, grid, file) for label in names.classes.values()}
    for key in entries.keys() - common.keys():
        try:
            label = names.classes[names.select([key])[0]]
        except InputError as error:
            raise InputError(f"{file}: in its list of slices, '{key}' is no plane. {error}") from error
        own = entries[key]
        slices[label] |= _slices(own if isinstance(own, dict) else {PLANES[0]: own}, grid, file)
    return slices


def _slices(by_plane: dict[str, Any], grid: Grid, file: object) -> set[Slice]:
    return {
        upright_slice(axis, index, grid, file)
        for axis, plane in enumerate(PLANES)
        for index in (range(grid.shape[axis]) if by_plane.get(plane) == "all" else by_plane.get(plane, ()))
    }


def upright_slice(axis: int, stored_index: int, grid: Grid, file: object) -> Slice:
    if not 0 <= stored_index < grid.shape[axis]:
        raise InputError(
            f"{file}: the slice {stored_index} is listed, but its {PLANES[axis]} slices are 0 to "
            f"{grid.shape[axis] - 1}."
        )
    return axis, grid.slice_index(stored_index, axis)


def slice_mask(slices: Iterable[Slice], shape: tuple[int, ...]) -> np.ndarray:
    mask = np.zeros(shape, bool)
    for axis, index in slices:
        mask[plane_box(axis, index)] = True
    return mask
