"""Structures, and their values in the user's files.

Inside the package the structures are classes 1 to N in the order given here, and N + 1 marks voxels that
nobody annotated, as nnU-Net's `ignore` label does.
"""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from nnseg_ext.data.files import read_json
from nnseg_ext.data.grid import Grid
from nnseg_ext.data.tables import read_table, split_list
from nnseg_ext.data.volumes import Volume, read_label_values
from nnseg_ext.errors import InputError

MAX_STRUCTURES = 250
MAX_VALUE = 65535
_UNKNOWN = 255
SIDES = {"left", "right", "l", "r", "lt", "rt"}
# FLARE's short forms of the kidneys and adrenal glands.
SIDED_ABBREVIATIONS = {"lk", "rk", "lag", "rag"}
_SPECIAL = ("background", "ignore")
_COLUMNS = {"name": ("structure", "organ"), "value": ("values", "label"), "aliases": ("alias",)}


@dataclass(frozen=True)
class Names:
    structures: dict[str, tuple[int, ...]]
    """Each structure's values. Results carry the first."""
    background: tuple[int, ...] = (0,)
    unannotated: tuple[int, ...] = ()
    spellings: dict[str, str] = field(default_factory=dict, compare=False)
    """From the slug of each name and alias to its structure, `background` or `ignore`."""

    @classmethod
    def read(cls, file: Path) -> "Names":
        """Read `{"liver": 6, ...}`, the labels of an nnU-Net `dataset.json`, or a table."""
        if file.suffix.lower() in (".csv", ".tsv", ".txt"):
            return cls.parse(_from_table(file), file)
        content = read_json(file)
        if isinstance(content, dict) and isinstance(content.get("labels"), dict):
            content = content["labels"]
        return cls.parse(content, file)

    @classmethod
    def parse(cls, content: Any, source: Path | str = "names") -> "Names":
        """By name, its values and aliases. A structure without a value gets the first free one."""
        if isinstance(content, list) and all(isinstance(name, str) for name in content):
            content = {name: [] for name in content}
        if not isinstance(content, Mapping):
            raise InputError(f'{source}: expected names and values, such as {{"liver": 1, "spleen": 2}}.')
        entries: dict[str, tuple[int, ...]] = {}
        spellings: dict[str, str] = {}
        owners = {0: "background"}
        for given, value in content.items():
            name = slug(given) if slug(given) in _SPECIAL else given.strip()
            if any(unicodedata.category(character) == "Cc" for character in name):
                raise InputError(f"{source}: the name {given!r} holds a control character. Retype it.")
            if not slug(name) or name in entries or slug(name) in spellings:
                raise InputError(f"{source}: the name '{given}' is empty or too like another. Rename it.")
            entries[name], aliases = _values_and_aliases(name, value, source)
            for alias in (name, *aliases):
                if spellings.setdefault(slug(alias), name) != name:
                    raise InputError(
                        f"{source}: '{alias}' stands for both '{spellings[slug(alias)]}' and '{name}'."
                    )
            for number in entries[name]:
                if owners.setdefault(number, name) != name:
                    raise InputError(
                        f"{source}: '{owners[number]}' and '{name}' both have the value {number}. "
                        "Give each value to one name; overlapping regions are not supported."
                    )
        background = tuple(sorted({0, *entries.pop("background", ())}))
        unannotated = entries.pop("ignore", ())
        if not 1 <= len(entries) <= MAX_STRUCTURES:
            raise InputError(f"{source}: it names {len(entries)} structures; give 1 to {MAX_STRUCTURES}.")
        free = (number for number in count(1) if number not in owners)
        valued = [(name, values or (next(free),)) for name, values in entries.items()]
        return cls(dict(sorted(valued, key=lambda entry: entry[1][0])), background, unannotated, spellings)

    def knows(self, spelling: str) -> bool:
        return slug(spelling) in self.spellings

    def structure_for(self, spelling: str) -> str | None:
        """The structure, or `ignore`, that a file means by this name. None if it is to be left out."""
        name = self.spellings.get(slug(spelling))
        return None if name == "background" else name

    def count(self, classes: np.ndarray) -> np.ndarray:
        """(slice, class) voxels, the ignored ones last."""
        counts = np.zeros((len(classes), self.ignore + 1), np.int64)
        for plane, row in zip(classes, counts, strict=True):
            row[:] = np.bincount(plane[plane > 0], minlength=len(row))
            row[0] = plane.size - row.sum()
        return counts

    def to_json(self) -> dict[str, list[int]]:
        entries = {"background": self.background, **self.structures, "ignore": self.unannotated}
        return {name: list(values) for name, values in entries.items() if values}

    @property
    def classes(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.structures, start=1)}

    @property
    def ignore(self) -> int:
        return len(self.structures) + 1

    def sided(self) -> list[str]:
        """The structures whose name says left or right."""
        return [
            name
            for name in self.structures
            if SIDES.intersection(words(name)) or slug(name) in SIDED_ABBREVIATIONS
        ]

    def select(self, wanted: Sequence[str]) -> list[str]:
        """The structures that the user typed, whatever their letter case."""
        known = {slug(name): name for name in self.structures}
        if unknown := [name for name in wanted if slug(name) not in known]:
            raise InputError(
                f"Unknown structure {', '.join(unknown)}. Choose from {', '.join(self.structures)}."
            )
        return [known[slug(name)] for name in wanted]

    def read_labels(self, file: Path, on: Grid | None = None) -> Volume:
        """Read a label file as classes. With `on`, it must lie on that grid, in any stored order."""
        volume = read_label_values(file)
        if on is not None and (reason := volume.grid.mismatch(on)):
            raise InputError(f"{file}: on another grid: {reason}. Export it with its scan's geometry.")
        return Volume(self.encode(volume.voxels, file), volume.grid)

    def encode(self, values: np.ndarray, source: Path | str) -> np.ndarray:
        """The user's values as classes."""
        table = np.full(MAX_VALUE + 1, _UNKNOWN, np.uint8)
        for index, group in enumerate((self.background, *self.structures.values(), self.unannotated)):
            table[list(group)] = index
        whole_numbers = as_whole_numbers(values, source)
        classes = _look_up(table, whole_numbers)
        if classes.max() == _UNKNOWN:
            unnamed = whole_numbers[classes == _UNKNOWN]
            raise InputError(
                f"{source}: it holds {_census(unnamed)}, which the names file lacks. Name each value there, "
                f'or drop it on purpose with "background": {np.unique(unnamed)[:20].tolist()}.'
            )
        return classes

    def decode(self, classes: np.ndarray) -> np.ndarray:
        """Classes as the user's values."""
        values = [0, *(group[0] for group in self.structures.values())]
        return _look_up(np.array(values, np.min_scalar_type(max(values))), classes)


def _look_up(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """0 stays 0. Slice by slice and without the background, as NumPy widens every index to eight bytes."""
    result = np.zeros(indices.shape, table.dtype)
    for plane, target in zip(indices, result, strict=True):
        if plane.any():
            flat = plane.ravel()
            drawn = np.flatnonzero(flat != 0)
            target.put(drawn, table.take(flat.take(drawn)))
    return result


def as_whole_numbers(values: np.ndarray, source: Path | str) -> np.ndarray:
    if values.dtype in (np.uint8, np.uint16):
        return values
    with np.errstate(invalid="ignore"):
        whole_numbers = values.astype(np.uint16)
    if (invalid := whole_numbers != values).any():
        raise InputError(
            f"{source}: labels must be whole numbers from 0 to {MAX_VALUE}, but it holds "
            f"{_census(values[invalid])}. If it was resampled, do that again with nearest neighbour."
        )
    return whole_numbers


def slug(name: str) -> str:
    """A structure's name as it appears in configuration and file names."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFC", name)).strip("_").lower()


def words(name: str) -> list[str]:
    """`LeftKidney`, `left_kidney` and `Left kidney` all give the same."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _from_table(file: Path) -> dict[str, list[str]]:
    """Rows with one name are one structure."""
    content: dict[str, list[str]] = {}
    spelt: dict[str, str] = {}
    rows = read_table(file, _COLUMNS)
    for row in rows:
        name, values = spelt.setdefault(slug(row["name"]), row["name"]), split_list(row["value"])
        forgotten = not values and not row["aliases"] and any(other["value"] for other in rows)
        if forgotten or not all(re.fullmatch(r"\d+(\.0+)?", value) for value in values):
            raise InputError(f"{file}: the value of '{name}' is '{row['value']}'. Give whole numbers.")
        content.setdefault(name, []).extend(values + split_list(row["aliases"]))
    return content


def _values_and_aliases(name: str, given: Any, source: Path | str) -> tuple[tuple[int, ...], list[str]]:
    values, aliases = [], []
    for item in given if isinstance(given, list) else [] if given is None else [given]:
        text = re.sub(r"\.0+$", "", str(item).strip())
        if text.isdecimal() and int(text) <= MAX_VALUE:
            values.append(int(text))
        elif isinstance(item, str) and re.search(r"[^\W\deE]", text) and not name.isdecimal():
            aliases.append(text)
        else:
            raise InputError(
                f"{source}: '{name}' has the value {item!r}. Write \"name\": value, with a whole number "
                f"up to {MAX_VALUE}, another name, or a list of those."
            )
    return tuple(values), aliases


def _census(values: np.ndarray, most: int = 5) -> str:
    found, counts = np.unique(values, return_counts=True)
    listed = [f"{value:g} ({count} voxels)" for value, count in zip(found[:most], counts, strict=False)]
    return ", ".join(listed) + (f" and {len(found) - most} more values" if len(found) > most else "")
