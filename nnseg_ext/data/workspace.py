"""nnU-Net's three folders, and the folders that travel with this package."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from nnseg_ext.errors import InputError

REQUEST_FILE = "request.json"
_VARIABLES = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")


def work_folder(model: Path) -> Path:
    """Of `nnseg run`. Beside the model and not in it, as it holds copies of the scans."""
    return Path(f"{model.resolve()}.work")


def is_work_folder(folder: Path) -> bool:
    return folder.suffix == ".work" and (folder / REQUEST_FILE).is_file()


def bundled(name: str) -> Path:
    """`trainers`, `plans` or `preprocessing`: inside an installed package, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


@dataclass(frozen=True)
class Workspace:
    raw: Path
    preprocessed: Path
    results: Path

    @classmethod
    def under(cls, root: Path) -> "Workspace":
        return cls(*(root.resolve() / name for name in _VARIABLES))

    @classmethod
    def from_environment(cls) -> "Workspace":
        """The folders that the nnUNet_* variables name; for one that is unset, a folder in ~/nnseg."""
        return cls(
            *(Path(os.environ.get(name) or Path.home() / "nnseg" / name).resolve() for name in _VARIABLES)
        )

    def variables(self) -> dict[str, str]:
        trainers = [str(bundled("trainers")), *os.environ.get("nnUNet_extTrainer", "").split(os.pathsep)]  # noqa: SIM112
        folders = (str(self.raw), str(self.preprocessed), str(self.results))
        return {
            **dict(zip(_VARIABLES, folders, strict=True)),
            "nnUNet_extTrainer": os.pathsep.join(dict.fromkeys(filter(None, trainers))),
        }

    @contextmanager
    def activated(self) -> Iterator[None]:
        """Point nnU-Net at these folders for a while. It reads the variables at each use."""
        variables = self.variables()
        before = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        try:
            yield
        finally:
            for name in variables:
                del os.environ[name]
            os.environ.update(before)

    def datasets_with_id(self, number: int) -> list[str]:
        roots = (self.raw, self.preprocessed, self.results)
        return sorted({folder.name for root in roots for folder in root.glob(f"Dataset{number:03d}_*")})

    def dataset_name(self, dataset: int | str) -> str:
        """The folder name of a data set that is given by id or by name."""
        found = self.datasets_with_id(int(dataset)) if str(dataset).isdecimal() else [str(dataset)]
        if len(found) > 1:
            raise InputError(f"Several data sets have the id {dataset}: {', '.join(found)}. Renumber one.")
        if not found or not (self.raw / found[0]).is_dir():
            raise InputError(f"{self.raw} has no data set {dataset}. Run `nnseg convert`, or set nnUNet_raw.")
        return found[0]
