"""`cases.csv`: each case's patient, source file and structures that were not annotated."""

import csv
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from nnseg_ext.data.files import write_table
from nnseg_ext.data.names import slug
from nnseg_ext.errors import InputError

CASES_TABLE = "cases.csv"


@dataclass(frozen=True)
class CaseNote:
    patient: str
    not_annotated: list[str]


def write_case_table(file: Path, sources: Mapping[str, Path]) -> None:
    rows = [(case, case, str(source.resolve()), "") for case, source in sources.items()]
    write_table(file, pd.DataFrame(rows, columns=["case", "patient", "source", "not_annotated"]))


def read_case_table(file: Path) -> dict[str, CaseNote]:
    try:
        table = pd.read_csv(
            file,
            sep=None,
            engine="python",
            dtype=str,
            keep_default_na=False,
            encoding="utf-8-sig",
            index_col=False,
        )
    except (ValueError, csv.Error) as error:
        raise InputError(f"{file}: cannot be read ({error}). Save it as CSV UTF-8.") from error
    table = table.rename(columns=slug).fillna("")
    if "case" not in table or not {"patient", "not_annotated"} & set(table):
        raise InputError(f"{file}: its first line must name the columns case, and patient or not_annotated.")
    notes: dict[str, CaseNote] = {}
    for row in table.to_dict("records"):
        if case := row["case"].strip():
            missing = [
                name for part in re.split("[;,|]", row.get("not_annotated", "")) if (name := part.strip())
            ]
            note = CaseNote(row.get("patient", "").strip() or case, missing)
            if notes.setdefault(case, note) != note:
                raise InputError(f"{file}: the case {case} has two rows that differ. Keep one.")
    return notes
