"""CSV files, as spreadsheets save them and safe for spreadsheets to open."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from nnseg_ext.data.files import staged
from nnseg_ext.errors import InputError

_FORMULA = re.compile(r"[=+\-@\t\r]")


def read_table(file: Path, columns: Mapping[str, Sequence[str]]) -> list[dict[str, str]]:
    """The rows, with a value for each key of `columns`, which lists the other headings that it may have.

    The header is the first row that has the first of these columns and another. Rows above it are titles.
    """
    try:
        text = unicodedata.normalize("NFC", file.read_text(encoding="utf-8-sig"))
        splits = [list(csv.reader(io.StringIO(text), delimiter=d, skipinitialspace=True)) for d in ",;\t"]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{file}: not CSV in UTF-8 ({error}). Save it as CSV UTF-8.") from error
    keys = {_plain(heading): key for key, others in columns.items() for heading in (key, *others)}
    first, *rest = columns
    for rows in splits:
        for line, row in enumerate(rows):
            header = [keys.get(_plain(cell)) for cell in row]
            named = [key for key in header if key]
            if first in named and len(named) > 1:
                if len(set(named)) < len(named):
                    raise InputError(f"{file}: two columns of its header mean the same. Remove one.")
                return [
                    _record(file, header, cells, columns)
                    for cells in rows[line + 1 :]
                    if "".join(cells).strip()
                ]
    raise InputError(f"{file}: found no header with the columns {first} and {' or '.join(rest)}.")


def write_table(file: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe. NaN is left empty."""
    with staged(file) as draft, draft.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream, lineterminator="\n").writerows(map(_cell, row) for row in (header, *rows))


def split_list(cell: str) -> list[str]:
    return [item for part in re.split("[;,|]", cell) if (item := part.strip())]


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).lower()


def _record(file: Path, header: list[str | None], cells: list[str], keys: Iterable[str]) -> dict[str, str]:
    if "".join(cells[len(header) :]).strip():
        raise InputError(f"{file}: the row {cells} is longer than the header. Put lists in quotes.")
    given = {key: cell.strip() for key, cell in zip(header, cells, strict=False) if key}
    return {key: re.sub(f"^'(?={_FORMULA.pattern})", "", given.get(key, "")) for key in keys}


def _cell(value: object) -> object:
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    return value if value == value else ""
