"""Which results of an output folder are finished."""

from dataclasses import dataclass
from pathlib import Path

from nnseg_ext.data.files import read_json, stamp, write_json


@dataclass(frozen=True)
class Receipt:
    result: Path
    request: str
    """A hash of the model, the scan and the options."""

    @property
    def _file(self) -> Path:
        return self.result.parent / ".receipts" / f"{self.result.name}.json"

    def sign(self, volumes: dict[str, float]) -> None:
        """Just before the result is written. It names the file to be replaced, in case that never happens."""
        replaced = stamp(self.result) if self.result.exists() else None
        write_json(self._file, {"request": self.request, "replaces": replaced, "volumes": volumes})

    def is_finished(self) -> bool:
        if not (self._file.exists() and self.result.exists()):
            return False
        signed = read_json(self._file)
        return signed["request"] == self.request and signed["replaces"] != stamp(self.result)

    def volumes(self) -> dict[str, float]:
        return read_json(self._file)["volumes"]
