"""The folder of one round of labelling: what was asked, what was proposed and what a person did."""

import json
import re
import zipfile
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nnseg_ext.data.files import content_hash, require_version
from nnseg_ext.data.slice_lists import Slice, is_whole_number
from nnseg_ext.data.spelling import typed
from nnseg_ext.data.tables import read_table
from nnseg_ext.errors import InputError, Problems, unreadable
from nnseg_ext.geometry.grid import PLANES

FORMAT_VERSION = 1
TASKS, PAGE, PROPOSALS, DONE, RECORD = "tasks.csv", "index.html", "proposals", "done", "proposed.npz"
COLUMNS = ("case", "plane", "index", "why", "status", "position")
SKIP, CHECKED = "skip", "checked"
_STATUSES = {"": "", "skipped": SKIP, SKIP: SKIP, CHECKED: CHECKED, "done": CHECKED, "ok": CHECKED}
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")


@dataclass(frozen=True)
class Task:
    axis: int
    index: int
    """As the scan's file stores it."""
    status: str = ""


@dataclass(frozen=True)
class Proposal:
    file: Path
    planes: Mapping[Slice, np.ndarray]
    """The classes on each slice that was asked for."""


@dataclass(frozen=True)
class Round:
    folder: Path

    @classmethod
    def at(cls, folder: Path) -> "Round | None":
        """The round that this folder is, or whose saved files it holds."""
        for each in (folder, *[folder.absolute().parent] * (folder.absolute().name == DONE)):
            if (each / RECORD).is_file() or ((each / TASKS).is_file() and (each / DONE).is_dir()):
                return cls(each)
        return None

    @property
    def done(self) -> Path:
        return self.folder / DONE

    @property
    def files(self) -> list[Path]:
        """Those that decide what its labels mean."""
        return [file for name in (TASKS, RECORD) if (file := self.folder / name).is_file()]

    def tasks(self, cases: Collection[str]) -> dict[str, list[Task]]:
        """By case."""
        file, problems = self.folder / TASKS, Problems()
        if not file.is_file():
            raise InputError(f"{file} is missing, and says which slices count. Put it back.")
        for other in map(file.with_suffix, _SPREADSHEETS):
            if other.exists() and other.stat().st_mtime > file.stat().st_mtime:
                raise InputError(f"{other} is newer than {TASKS}, and is not read. Save it as {TASKS}.")
        # A spreadsheet takes the zeros off a name such as 0012.
        stripped = defaultdict(list)
        for case in cases:
            stripped[_without_zeros(typed(case))].append(case)
        found: dict[str, dict[tuple[int, int], Task]] = defaultdict(dict)
        for row in read_table(
            file, dict.fromkeys(("case", "plane", "index", "status"), ()), "(?!skip|done).*"
        ):
            with problems.caught():
                task = _task(row, file)
                alike = [row["case"]] if row["case"] in cases else stripped[_without_zeros(row["case"])]
                if len(alike) != 1:
                    if row["case"] in self._record["cases"]:
                        continue
                    raise InputError(f"{file}: no single scan is called '{row['case']}'. Mend that row.")
                if found[alike[0]].setdefault((task.axis, task.index), task) != task:
                    raise InputError(f"{file}: two rows say different things of one slice of {row['case']}.")
        problems.raise_any()
        return {case: list(own.values()) for case, own in found.items()}

    @property
    def structures(self) -> list[str] | None:
        """Those that it asked for, in the order of the proposals' classes. None if a person made it."""
        return self._record["structures"]

    @property
    def cases(self) -> set[str]:
        """Those that got a proposal."""
        return set(self._record["cases"])

    @property
    def from_model(self) -> bool:
        return self._record["from_model"]

    def proposed(self, case: str) -> dict[Slice, np.ndarray]:
        """As it was written, whatever has become of the file in `proposals`."""
        if (own := self._record["cases"].get(case)) is None:
            return {}
        with self._reading(), np.load(self.folder / RECORD) as stored:
            return {(axis, index): stored[key] for axis, index, key in own["slices"]}

    def is_untouched(self, case: str, file: Path) -> bool:
        """Whether the file is a mere copy of the proposal."""
        return content_hash(file) == self._record["cases"].get(case, {}).get("hash")

    def edited_proposals(self) -> dict[str, Path]:
        files = {case: self.folder / PROPOSALS / own["file"] for case, own in self._record["cases"].items()}
        return {
            case: file for case, file in files.items() if file.is_file() and not self.is_untouched(case, file)
        }

    def write_record(
        self, structures: Sequence[str], from_model: bool, proposals: Mapping[str, Proposal]
    ) -> None:
        planes: dict[str, Any] = {}
        cases = {}
        for number, (case, own) in enumerate(proposals.items()):
            slices = [(axis, index, f"{number}_{axis}_{index}") for axis, index in own.planes]
            planes |= {key: own.planes[axis, index] for axis, index, key in slices}
            cases[case] = {"file": own.file.name, "hash": content_hash(own.file), "slices": slices}
        record = {"structures": list(structures), "from_model": from_model, "cases": cases}
        np.savez_compressed(
            self.folder / RECORD, record=json.dumps({"format_version": FORMAT_VERSION, **record}), **planes
        )

    @cached_property
    def _record(self) -> dict[str, Any]:
        if not (file := self.folder / RECORD).is_file():
            return {"structures": None, "from_model": False, "cases": {}}
        with self._reading(), np.load(file) as stored:
            content = json.loads(stored["record"].item())
        require_version(content.get("format_version"), FORMAT_VERSION, file)
        return content

    def _reading(self) -> Any:
        errors = (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile)
        return unreadable(self.folder / RECORD, errors, "damaged", "Copy it again.")


@dataclass(frozen=True)
class Assignment:
    """What a round asked of one case."""

    round: Round
    case: str
    """As the round calls it."""
    tasks: Sequence[Task]


def _task(row: Mapping[str, str], file: Path) -> Task:
    plane, status = row["plane"].lower(), row["status"].lower()
    if plane not in PLANES:
        raise InputError(f"{file}: {row['case']} has the plane '{row['plane']}'. Use {', '.join(PLANES)}.")
    if not is_whole_number(row["index"]):
        raise InputError(f"{file}: {row['case']} has the index '{row['index']}'. Give a whole number.")
    if status not in _STATUSES:
        raise InputError(
            f"{file}: {row['case']} has the status '{row['status']}'. Write {SKIP}, {CHECKED} or nothing."
        )
    return Task(PLANES.index(plane), int(float(row["index"])), _STATUSES[status])


def _without_zeros(name: str) -> str:
    return re.sub(r"^0+(?=\d+$)", "", re.sub(r"\.0+$", "", name))
