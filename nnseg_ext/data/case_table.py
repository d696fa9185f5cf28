"""A table of cases: each one's patient, and the structures that it lacks."""

from dataclasses import dataclass, field
from pathlib import Path

from nnseg_ext.data.names import Names
from nnseg_ext.data.tables import read_table, split_list
from nnseg_ext.errors import InputError

CASES_TABLE = "cases.csv"
_COLUMNS = {"case": ("case id",), "patient": ("patient id",), "not_annotated": (), "absent": ()}


@dataclass(frozen=True)
class CaseNote:
    patient: str = ""
    not_annotated: list[str] = field(default_factory=list)
    """Structures that may be there, but that nobody drew."""
    absent: list[str] = field(default_factory=list)
    """Structures that the patient does not have."""


def read_case_table(file: Path, names: Names, unused: str = "source") -> dict[str, CaseNote]:
    """`unused` matches the headings of columns that have no effect."""
    notes: dict[str, CaseNote] = {}
    for row in read_table(file, _COLUMNS, unused):
        if not row["case"]:
            raise InputError(f"{file}: the row {list(row.values())} names no case.")
        try:
            unknown, absent = (
                names.select(split_list(row[column])) for column in ("not_annotated", "absent")
            )
        except InputError as error:
            raise InputError(f"{file}: case {row['case']}: {error}") from error
        note = CaseNote(row["patient"], unknown, absent)
        if notes.setdefault(row["case"], note) != note or set(unknown) & set(absent):
            raise InputError(f"{file}: it says two things about the case {row['case']}. Keep one.")
    return notes
