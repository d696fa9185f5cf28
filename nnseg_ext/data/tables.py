"""CSV files, as spreadsheets save them and safe for spreadsheets to open."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from nnseg_ext.data.files import staged
from nnseg_ext.data.spelling import typed
from nnseg_ext.errors import InputError

_FORMULA = re.compile(r"[=+\-@\t\r]")
_REMARKS = r"(comment|note|remark|description)s?\d*|comment.+"


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{file}: not text in UTF-8 ({error}). Save it as CSV UTF-8, or as UTF-8 text."
        ) from error


def read_table(
    file: Path, columns: Mapping[str, Sequence[str]], unused: str = _REMARKS
) -> list[dict[str, str]]:
    """The rows, with a value for each key of `columns`, which lists the other headings that it may have.

    The header is the first row that has the first of these columns and another. Rows above it are titles.
    Any other column is refused, unless it is empty, holds remarks, or its heading matches `unused`.
    """
    text = read_text(file)
    try:
        splits = [
            [
                list(map(typed, row))
                for row in csv.reader(io.StringIO(text), delimiter=each, skipinitialspace=True)
            ]
            for each in ",;\t"
        ]
    except csv.Error as error:
        raise InputError(f"{file}: not CSV ({error}). Save it as CSV UTF-8.") from error
    keys = {_plain(heading): key for key, others in columns.items() for heading in (key, *others)}
    first, *rest = columns
    headers = [
        (rows[line:], header)
        for rows in splits
        for line, row in enumerate(rows)
        if first in (header := [keys.get(_plain(cell)) for cell in row])
    ]
    if not headers:
        raise InputError(f"{file}: found no header with the columns {first} and {' or '.join(rest)}.")
    (headings, *rows), header = max(headers, key=lambda each: len(set(each[1]) - {None}) > 1)
    rows, named = [cells for cells in rows if any(cells)], [key for key in header if key]
    if len(set(named)) < len(named):
        raise InputError(f"{file}: two columns of its header mean the same. Remove one.")
    records = [_record(file, header, cells, columns) for cells in rows]
    for index, (heading, key) in enumerate(zip(headings, header, strict=True)):
        cells = [cells[index] for cells in rows if index < len(cells) and cells[index]]
        # pandas and R number the rows in a first column without a heading.
        row_numbers = not index and not heading and all(map(str.isdecimal, cells))
        if cells and not (key or row_numbers or re.fullmatch(f"{_REMARKS}|{unused}", _plain(heading))):
            raise InputError(
                f"{file}: the column '{heading or index + 1}' is not understood. Call it {', '.join(rest)} "
                "or, if it is to have no effect, start its heading with 'comment'."
            )
    if len(named) < 2:
        raise InputError(f"{file}: found no header with the columns {first} and {' or '.join(rest)}.")
    return records


def write_table(file: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    with staged(file) as draft:
        draft.write_bytes(table_text(header, rows).encode())


def table_text(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe. NaN is left empty."""
    stream = io.StringIO()
    csv.writer(stream, lineterminator="\n").writerows(map(_cell, row) for row in (header, *rows))
    return stream.getvalue()


def split_list(cell: str) -> list[str]:
    return [item for part in re.split("[;,|]", cell) if (item := part.strip())]


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).lower()


def _record(file: Path, header: list[str | None], cells: list[str], keys: Iterable[str]) -> dict[str, str]:
    if any(cells[len(header) :]):
        raise InputError(f"{file}: the row {cells} is longer than the header. Put lists in quotes.")
    given = {key: cell for key, cell in zip(header, cells, strict=False) if key}
    return {key: re.sub(f"^'(?={_FORMULA.pattern})", "", given.get(key, "")) for key in keys}


def _cell(value: object) -> object:
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    return value if value == value else ""
