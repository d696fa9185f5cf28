"""The work folder of `nnseg run`, and what it remembers from one round to the next."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnseg_ext.data.artifacts import Key, remembered
from nnseg_ext.data.case_table import CASES_TABLE
from nnseg_ext.data.convert import convert
from nnseg_ext.data.dataset import user_names
from nnseg_ext.data.files import digest, read_json, require_version, write_json
from nnseg_ext.data.outputs import free_name
from nnseg_ext.data.sources import SourceCase, Sources
from nnseg_ext.data.tables import read_table
from nnseg_ext.data.workspace import REQUEST_FILE, Workspace
from nnseg_ext.pipeline.starts import from_fold
from nnseg_ext.pipeline.train import origin_of
from nnseg_ext.planning.plan import withdraw_plans
from nnseg_ext.planning.plans import PLANS_NAME, Plans
from nnseg_ext.planning.splits import SPLITS_FILE, read_split
from nnseg_ext.planning.start import Start
from nnseg_ext.training.fold import Fold
from nnseg_ext.training.pseudo_files import FOLDER

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
DATASET_ID, DATASET_NAME = 1, "Run"
DATASET = f"Dataset{DATASET_ID:03d}_{DATASET_NAME}"
MEMORY, CONVERTED = "rounds.json", ".converted"


@dataclass(frozen=True)
class Work:
    folder: Path

    @property
    def workspace(self) -> Workspace:
        return Workspace.under(self.folder)

    @property
    def preprocessed(self) -> Path:
        return self.workspace.preprocessed / DATASET

    def recall(self, key: str, default: Any = None) -> Any:
        return self._memory().get(key, default)

    def remember(self, **entries: Any) -> None:
        write_json(self.folder / MEMORY, self._memory() | entries)

    def _memory(self) -> dict[str, Any]:
        file = self.folder / MEMORY
        content = read_json(file) if file.exists() else {"format_version": FORMAT_VERSION}
        require_version(content.get("format_version"), FORMAT_VERSION, file)
        return content

    def request(self) -> dict[str, str] | None:
        """Hashes of what the present plans were asked for."""
        return read_json(file) if (file := self.folder / REQUEST_FILE).is_file() else None

    def fold(self) -> Fold | None:
        planned = (self.preprocessed / f"{PLANS_NAME}.json").is_file()
        return Fold(self.workspace, Plans.read(self.preprocessed), 0) if planned else None

    def origin(self) -> str | None:
        """Marks the models of all rounds as this run's."""
        fold = self.fold()
        return self.recall("origin") or (origin_of([fold]) if fold else None)

    def pseudo_label_folders(self) -> list[Path]:
        return list(self.workspace.results.glob(f"*/*/*/{FOLDER}"))

    def holds_results(self) -> bool:
        trained = any(self.workspace.results.rglob("checkpoint_*.pth"))
        return trained or bool(self.pseudo_label_folders()) or any(self.folder.glob("*.outdated*"))

    def case_names(self) -> dict[str, str]:
        """By a hash of each scan's path, as paths can hold patients' names."""
        table = self.workspace.raw / DATASET / CASES_TABLE
        rows = read_table(table, {"case": (), "source": ()}, unused=".*") if table.exists() else []
        return {digest(row["source"]): row["case"] for row in rows} | self.recall("case_names", {})

    def convert(self, sources: Sources, cases: Sequence[SourceCase], files: Key) -> None:
        """Again only if the user's `files` have changed."""

        def anew() -> str:
            self.remember(
                case_names=self.case_names() | {key: case.name for case in cases for key in case.keys}
            )
            # A person may have corrected the converted copy, and not their own file.
            if (own := self.converted_files()) and Key({}, own, None).digest != self.recall("as_converted"):
                kept = shutil.copytree(self.workspace.raw, free_name(Path(f"{self.workspace.raw}.outdated")))
                log.warning(f"{self.workspace.raw} may have been changed by hand, and is kept as {kept}")
            folder = convert(sources, DATASET_ID, DATASET_NAME, self.workspace, update=True)
            self.remember(as_converted=Key({}, self.converted_files(), None).digest)
            return folder.name

        if not (self.workspace.raw / DATASET).is_dir():
            (self.folder / CONVERTED).unlink(missing_ok=True)
        remembered(self.folder / CONVERTED, files, anew)

    def converted_files(self) -> list[Path]:
        return sorted(file for file in self.workspace.raw.glob("[!.]*/**/*") if file.is_file())

    def close_round(self, fresh: bool) -> None:
        """Make way for new plans. Unless they are to be `fresh`, the next round can go on from these."""
        fold, earlier = self.fold(), self.recall("earlier")
        if fold and not fresh:
            names = read_json(self.preprocessed / "dataset.json")
            trained = {
                *read_split(self.preprocessed, fold.plans.pipeline, 0).train,
                *(earlier or {}).get("trained", ()),
            }
            if from_fold("", fold, user_names(names)):
                earlier = {"plans": fold.plans.to_json(), "description": names, "trained": sorted(trained)}
        self.remember(origin=self.origin(), earlier=None if fresh else earlier)
        withdraw_plans(self.preprocessed / f"{PLANS_NAME}.json")
        if fresh or not earlier:
            (self.preprocessed / SPLITS_FILE).unlink(missing_ok=True)

    def last_round(self) -> Start | None:
        if not (earlier := self.recall("earlier")):
            return None
        fold = Fold(self.workspace, Plans.parse(earlier["plans"], self.folder / MEMORY), 0)
        return from_fold("the last round", fold, user_names(earlier["description"]))
