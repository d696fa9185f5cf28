"""Files that name label values: ours, and those of ITK-SNAP, 3D Slicer, BIDS, nnU-Net and the Decathlon."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nnseg_ext.data.files import read_json
from nnseg_ext.data.spelling import plain, typed
from nnseg_ext.data.tables import read_table, read_text, split_list
from nnseg_ext.errors import InputError

_COLUMNS = {
    "name": ("structure", "organ"),
    "value": ("values", "label", "label value", "index"),
    "aliases": ("alias",),
    "side": ("TypeModifier_CodeMeaning",),
}
# Colours, and how 3D Slicer and BIDS describe a structure further.
_DESCRIPTIVE = r"colou?r[rgba]?|[rgba]|abbreviation|mapping|(category|type|region)(modifier)?cod\w+"
_NO_STRUCTURE = {"background", "bg", "clear_label", "unknown", "unlabeled", "unlabelled", "none"}
_COLOUR_TABLE_ROWS = (
    # ITK-SNAP: value, colour, opacity, two switches and the name in quotes.
    re.compile(r'(\d+)(?:\s+[\d.]+){6}\s+"(.*)"'),
    # 3D Slicer and FreeSurfer: value, name, colour and opacity.
    re.compile(r"(\d+)\s+(\S.*?)(?:\s+[\d.]+){4}"),
)


def read_entries(file: Path) -> Any:
    """The file's content, in the form that `Names.parse` takes."""
    if file.suffix.lower() not in (".csv", ".tsv", ".txt", ".ctbl", ".label"):
        content = read_json(file)
        labels = content.get("labels") if isinstance(content, dict) else None
        if not isinstance(labels, dict):
            return content
        by_value = all(key.isdecimal() and isinstance(name, str) for key, name in labels.items())
        return _by_name(labels.items()) if by_value else labels
    lines = [text for line in read_text(file).splitlines() if (text := typed(line)) and text[0] != "#"]
    for row in _COLOUR_TABLE_ROWS:
        if lines and row.fullmatch(lines[0]):
            if odd := [line for line in lines if not row.fullmatch(line)]:
                raise InputError(f"{file}: the line '{odd[0]}' is unlike the others. Mend or remove it.")
            return _by_name(row.findall(line)[0] for line in lines)
    return _from_table(file)


def _by_name(rows: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """From (value, name). These formats keep 0 for the background, whatever they call it."""
    content: dict[str, list[str]] = {}
    for value, name in rows:
        content.setdefault(name if int(value) else "background", []).append(value)
    return content


def _from_table(file: Path) -> dict[str, list[str]]:
    """Rows with one name are one structure, unless their sides differ."""
    content: dict[str, list[str]] = {}
    spelt: dict[str, str] = {}
    rows = read_table(file, _COLUMNS, _DESCRIPTIVE)
    for row in rows:
        name, values = row["name"], split_list(row["value"])
        if any(plain(other["name"]) == plain(name) and other["side"] != row["side"] for other in rows):
            name = f"{name} {row['side']}"
        name = "background" if values == ["0"] and plain(name) in _NO_STRUCTURE else name
        forgotten = not values and not row["aliases"] and any(other["value"] for other in rows)
        if forgotten or not all(re.fullmatch(r"\d+(\.0+)?", value) for value in values):
            raise InputError(f"{file}: the value of '{name}' is '{row['value']}'. Give whole numbers.")
        content.setdefault(spelt.setdefault(plain(name), name), []).extend(
            values + split_list(row["aliases"])
        )
    return content
