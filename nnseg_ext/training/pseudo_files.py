"""The folder of pseudo-labels, and which of its files a person has edited."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nnseg_ext.data.files import staged
from nnseg_ext.data.outputs import Receipt
from nnseg_ext.data.volumes import write_volume
from nnseg_ext.geometry.grid import Grid

FOLDER = "pseudo_labels"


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
        return self._receipt(case).facts()

    def edit(self, case: str) -> str | None:
        """A hash of the file, if it is there and not as it was written."""
        return self._receipt(case).edit()

    def edits(self, cases: Iterable[str]) -> dict[str, str]:
        return {case: content for case in cases if (content := self.edit(case))}

    def write(self, case: str, values: np.ndarray, grid: Grid, facts: dict[str, Any]) -> None:
        with staged(self.file(case)) as draft:
            write_volume(draft, values, grid)
            self._receipt(case).sign(draft, facts)

    def _receipt(self, case: str) -> Receipt:
        return Receipt(self.file(case), self.private / f"{case}.json")
