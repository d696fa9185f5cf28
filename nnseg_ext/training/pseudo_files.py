"""The folder of pseudo-labels, and which of its files a person has edited."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nnseg_ext.data.files import digest, read_json, staged, stamp, write_json
from nnseg_ext.data.grid import Grid
from nnseg_ext.data.volumes import write_volume


@dataclass(frozen=True)
class PseudoFiles:
    folder: Path
    ending: str

    @property
    def private(self) -> Path:
        return self.folder / ".cache"

    def file(self, case: str) -> Path:
        return self.folder / f"{case}{self.ending}"

    def record(self, case: str) -> dict[str, Any]:
        file = self.private / f"{case}.json"
        return read_json(file) if file.exists() else {}

    def edit(self, case: str) -> str | None:
        """A hash of the file, if it is there and not as it was written."""
        file, record = self.file(case), self.record(case)
        if not file.exists() or stamp(file) == record.get("stamp"):
            return None
        content = digest(file.read_bytes())
        return None if content in record.get("written", ()) else content

    def edits(self, cases: Iterable[str]) -> dict[str, str]:
        return {case: content for case in cases if (content := self.edit(case))}

    def write(self, case: str, values: np.ndarray, grid: Grid, facts: dict[str, Any]) -> None:
        file, record = self.file(case), self.private / f"{case}.json"
        with staged(file) as draft:
            write_volume(draft, values, grid)
            written = digest(draft.read_bytes())
            # A kill at any point must leave neither the old file nor the new one looking edited.
            write_json(record, {"written": [*self.record(case).get("written", ()), written]})
        write_json(record, {"written": [written], "stamp": stamp(file), **facts})
