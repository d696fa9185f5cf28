"""Structures, and their values in the user's files.

Inside the package the structures are classes 1 to N in the order given here, and N + 1 marks voxels that
nobody annotated, as nnU-Net's `ignore` label does.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from nnseg_ext.data.names_files import read_entries
from nnseg_ext.data.spelling import SIDES, loose, plain, slug, typed, words
from nnseg_ext.data.volumes import Volume, read_label_values
from nnseg_ext.errors import InputError
from nnseg_ext.geometry.grid import Grid

MAX_STRUCTURES = 250
MAX_VALUE = 65535
# Labels that went through floating point come back this far from whole numbers.
MAX_ROUNDING = 0.01
_UNKNOWN = 255
# FLARE's short forms of the kidneys and adrenal glands.
SIDED_ABBREVIATIONS = {"lk", "rk", "lag", "rag"}
_SPECIAL = ("background", "ignore")


@dataclass(frozen=True)
class Names:
    structures: dict[str, tuple[int, ...]]
    """Each structure's values. Results carry the first."""
    background: tuple[int, ...] = (0,)
    unannotated: tuple[int, ...] = ()
    spellings: dict[str, str] = field(default_factory=dict, compare=False)
    """From each name and alias, without case and spacing, to its structure, `background` or `ignore`."""

    @classmethod
    def read(cls, file: Path, overlap: bool = False) -> "Names":
        """Read `{"liver": 6, ...}`, the labels of a `dataset.json`, a table or a colour table."""
        return cls.parse(read_entries(file), file, overlap)

    @classmethod
    def parse(cls, content: Any, source: Path | str = "names", overlap: bool = False) -> "Names":
        """By name, its values and aliases. A structure without a value gets the first free one.

        With `overlap`, structures may share values, as nnU-Net's regions do.
        """
        if isinstance(content, list) and all(isinstance(name, str) for name in content):
            content = {name: [] for name in content}
        if not isinstance(content, Mapping):
            raise InputError(f'{source}: expected names and values, such as {{"liver": 1, "spleen": 2}}.')
        entries: dict[str, tuple[int, ...]] = {}
        spellings: dict[str, str] = {}
        owners: dict[int, str] = {}
        for given, value in content.items():
            name = slug(given) if slug(given) in _SPECIAL else given.strip()
            if any(unicodedata.category(character) == "Cc" for character in name):
                raise InputError(f"{source}: the name {given!r} holds a control character. Retype it.")
            if not slug(name) or name in entries or plain(name) in spellings:
                raise InputError(f"{source}: the name '{given}' is empty or too like another. Rename it.")
            entries[name], aliases = _values_and_aliases(name, value, source)
            for alias in (name, *aliases):
                if spellings.setdefault(plain(alias), name) != name:
                    raise InputError(
                        f"{source}: '{alias}' stands for both '{spellings[plain(alias)]}' and '{name}'."
                    )
            for number in entries[name]:
                owner = owners.setdefault(number, name if number or name == "ignore" else "background")
                if owner != name and (not overlap or {owner, name} & set(_SPECIAL)):
                    raise InputError(
                        f"{source}: '{owners[number]}' and '{name}' both have the value {number}. "
                        "Give each value to one name; overlapping regions cannot be trained."
                    )
        unannotated, strokes = entries.pop("ignore", ()), entries.pop("background", None)
        if 0 in unannotated and strokes is None:
            raise InputError(
                f'{source}: 0 means "not drawn", so the background needs strokes of its own. Name their '
                'value, as in "background": 4.'
            )
        background = tuple(sorted({0, *(strokes or ())} - set(unannotated)))
        if not 1 <= len(entries) <= MAX_STRUCTURES:
            raise InputError(f"{source}: it names {len(entries)} structures; give 1 to {MAX_STRUCTURES}.")
        free = (number for number in count(1) if number not in owners)
        valued = [(name, values or (next(free),)) for name, values in entries.items()]
        return cls(dict(sorted(valued, key=lambda entry: entry[1][0])), background, unannotated, spellings)

    def match(self, held: Iterable[Sequence[str]], source: object) -> dict[str, str]:
        """What the names in one file mean: a structure, `background` or `ignore`. Unknown ones are left out.

        Each of `held` lists the ways to spell one name, its own first. Punctuation counts only where it
        tells two names apart, here or in that file.
        """
        held, alike = list(held), defaultdict(set)
        for spelling, meaning in self.spellings.items():
            alike[loose(spelling)].add(meaning)
        meanings = {}
        for name, *others in held:
            similar = {plain(other) for other, *_ in held if loose(other) == loose(name)} - {plain(name)}
            if plain(name) in self.spellings:
                meanings[name] = self.spellings[plain(name)]
            elif similar & self.spellings.keys():
                continue
            elif (found := alike.get(loose(name))) and (similar or len(found) > 1):
                raise InputError(
                    f"{source}: '{name}' differs in punctuation alone from "
                    f"{', '.join(sorted(similar | found))}. Spell each structure the same here and in the "
                    "names file."
                )
            elif found := found or next(
                (alike[loose(other)] for other in others if loose(other) in alike), None
            ):
                meanings[name] = min(found)
        return meanings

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

    @property
    def scribbled(self) -> bool:
        """Whether 0 means "not drawn", so that only strokes say what is background."""
        return 0 in self.unannotated

    @property
    def as_in_results(self) -> "Names":
        """For label maps that a model has filled in, where 0 is always background."""
        return replace(
            self,
            background=tuple(sorted({0, *self.background})),
            unannotated=tuple(filter(None, self.unannotated)),
        )

    @property
    def slugs(self) -> dict[str, str]:
        """For file and configuration names. Structures that would share one add their class."""
        shared = Counter(map(slug, self.structures))
        return {
            name: slug(name) + (f"-{label}" if shared[slug(name)] > 1 else "")
            for name, label in self.classes.items()
        }

    @property
    def overlap(self) -> bool:
        values = [value for group in self.structures.values() for value in set(group)]
        return len(values) > len(set(values))

    def members(self, structure: str) -> list[int]:
        """The classes of a result that make up a structure: its own, and those of the regions inside it."""
        return [
            label
            for name, label in self.classes.items()
            if self.structures[name][0] in self.structures[structure]
        ]

    def mask(self, classes: np.ndarray, structure: str) -> np.ndarray:
        """A structure's voxels in a result."""
        return reduce(np.logical_or, (classes == label for label in self.members(structure)))

    def sided(self) -> list[str]:
        """The structures whose name says left or right."""
        return [
            name
            for name in self.structures
            if SIDES.intersection(words(name)) or slug(name) in SIDED_ABBREVIATIONS
        ]

    def select(self, wanted: Sequence[str]) -> list[str]:
        """The structures that the user typed, whatever their letter case."""
        short = {own: name for name, own in self.slugs.items()}
        meanings = {
            name: self.match([(name,)], "Among the structures").get(name) or short.get(plain(name))
            for name in wanted
        }
        if unknown := [name for name in wanted if meanings[name] not in self.structures]:
            raise InputError(
                f"Unknown structure {', '.join(unknown)}. Choose from {', '.join(self.structures)}."
            )
        return [meanings[name] or name for name in wanted]

    def read_labels(self, file: Path, on: Grid | None = None, orientation: str | None = None) -> Volume:
        """Read a label file as classes. With `on`, it must lie on that grid, in any stored order."""
        volume = read_label_values(file, orientation)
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
    """Slice by slice and without the zeros, as NumPy widens every index to eight bytes."""
    result = np.zeros(indices.shape, table.dtype)
    if table[0]:
        result.fill(table[0])
    for plane, target in zip(indices, result, strict=True):
        if (rows := np.flatnonzero(plane.max(axis=1))).size:
            flat = plane[rows[0] : rows[-1] + 1].ravel()
            drawn = np.flatnonzero(flat != 0)
            target[rows[0] :].put(drawn, table.take(flat.take(drawn)))
    return result


def as_whole_numbers(values: np.ndarray, source: Path | str) -> np.ndarray:
    if values.dtype in (np.uint8, np.uint16):
        return values
    with np.errstate(invalid="ignore"):
        whole_numbers = values.astype(np.uint16)
    if (invalid := whole_numbers != values).any() and values.dtype.kind == "f":
        nearest = np.rint(values[invalid].clip(0, MAX_VALUE))
        whole_numbers[invalid] = np.nan_to_num(nearest)
        invalid[invalid.copy()] = ~(np.abs(values[invalid] - nearest) <= MAX_ROUNDING)
    if invalid.any():
        raise InputError(
            f"{source}: labels must be whole numbers from 0 to {MAX_VALUE}, but it holds "
            f"{_census(values[invalid])}. If it was resampled, do that again with nearest neighbour."
        )
    return whole_numbers


def _values_and_aliases(name: str, given: Any, source: Path | str) -> tuple[tuple[int, ...], list[str]]:
    values, aliases = [], []
    for item in given if isinstance(given, list) else [] if given is None else [given]:
        text = re.sub(r"\.0+$", "", typed(str(item)))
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
