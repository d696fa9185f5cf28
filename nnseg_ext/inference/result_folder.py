"""A folder of predictions: which are finished, and the files that explain them."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nnseg_ext.data import results
from nnseg_ext.data.artifacts import Key
from nnseg_ext.data.discovery import Scan
from nnseg_ext.data.files import digest
from nnseg_ext.data.legend import legend_texts
from nnseg_ext.data.names import Names
from nnseg_ext.data.outputs import Output
from nnseg_ext.data.tables import table_text
from nnseg_ext.data.volumes import Volume, ending, files_of, image_files, write_volume
from nnseg_ext.errors import InputError
from nnseg_ext.geometry.grid import Grid
from nnseg_ext.inference.model import Evidence
from nnseg_ext.inference.review import REVIEW, review
from nnseg_ext.inference.typical import Typical

log = logging.getLogger(__name__)

_CURE = "Choose another folder, or --overwrite."


@dataclass
class ResultFolder:
    output: Output
    names: Names
    structures: list[str]
    file_format: results.Format
    probabilities: bool
    recipe: list[object]
    """The model, and then the options that decide a scan's labels."""
    scans: Mapping[str, Scan]

    def file(self, case: str) -> Path:
        return self.output.folder / f"{case}{results.ENDINGS[self.file_format]}"

    def finished(self) -> set[str]:
        """The cases that the same request has written before. A person may have edited them since."""
        written = self.output.written()
        return {
            case
            for case in self.scans
            if self.file(case).is_file()
            and written.get(self.file(case).name, {}).get("request") == self._request(case)
        }

    def make_room(self, cases: Collection[str], overwrite: bool) -> None:
        """Before any work: refuse these cases unless every earlier result stays whole and explained."""
        output, targets = self.output, {self.file(case).name for case in cases}
        # A case has one set of volumes and probabilities, so its results in other formats must agree.
        superseded = [
            name
            for name, facts in output.written().items()
            if facts.get("case") in cases
            and name not in targets
            and facts["labels"] != self._labels[facts["case"]]
        ]
        taken = sorted(name for name in (*targets, *superseded) if (output.folder / name).exists())
        if taken and not overwrite:
            raise InputError(
                f"{output.folder} already has {', '.join(taken[:5])}, from {self._other_origin(taken[0])}. "
                f"{_CURE}"
            )

        legend = {name: text for name, text in self._legend.items() if not output.has_written(name, text)}
        relabelled = any((output.folder / name).exists() for name in legend)
        maps = {file.name for file in image_files(output.folder).values() if ending(file) != ".seg.nrrd"}
        if relabelled and (others := sorted(maps - targets - set(superseded))):
            raise InputError(
                f"{output.folder}: its legend explains {', '.join(others[:5])}, and this model has another. "
                "Choose another folder."
            )
        soft = [
            self._probability_file(case, name)
            for case in cases
            for name in self.structures
            if self.probabilities
        ]
        output.check([*targets, *superseded, *soft, *legend, *[results.VOLUMES] * bool(cases)], _CURE)

        # No result is ever left under a legend, or beside volumes, that are not its own.
        for name in superseded:
            output.withdraw(name, keep=True)
        for name in maps if relabelled else ():
            output.withdraw(name)

    def _other_origin(self, name: str) -> str:
        then = self.output.receipt(name).facts().get("made_with")
        if then is None:
            return "another model, scan or options"
        return next((what for what, own in self._made_with.items() if then[what] != own), "another scan")

    @cached_property
    def _made_with(self) -> dict[str, str]:
        options = [self.recipe[1:], self.structures, self.probabilities]
        return {"another model": digest(self.recipe[0]), "other options": digest(options)}

    def write_probability(self, case: str, structure: str, values: np.ndarray, grid: Grid) -> None:
        with self.output.writing(self._probability_file(case, structure), labels=self._labels[case]) as draft:
            write_volume(draft, values, grid)

    def write(
        self, case: str, classes: Volume, evidence: Evidence, typical: Mapping[str, Typical]
    ) -> dict[str, float]:
        """Gives each structure's millilitres."""
        found, scan = results.millilitres(classes, self.names), self.scans[case]
        volumes = {name: found[name] for name in self.structures}
        for name, text in self._legend.items():
            self.output.write_text(name, text)
        for file in image_files(self.output.folder / results.PROBABILITIES / case).values():
            name = str(file.relative_to(self.output.folder))
            if self.output.receipt(name).facts().get("labels") != self._labels[case]:
                self.output.withdraw(name)
        facts: dict[str, Any] = {
            "case": case,
            "scan": scan.key,
            "labels": self._labels[case],
            "made_with": self._made_with,
            "volumes": volumes,
            "review": review(classes, evidence, self.names, volumes, typical),
        }
        with self.output.writing(self.file(case).name, request=self._request(case), **facts) as draft:
            results.write_result(
                draft, self.file_format, classes, self.names, self.structures, scan.channels[0]
            )
        return volumes

    def write_volumes(self) -> None:
        """Of every case that was ever predicted into this folder."""
        volumes = {
            facts["case"]: facts["volumes"] for facts in self.output.written().values() if "case" in facts
        }
        rows = [(case, name, round(ml, 3)) for case in sorted(volumes) for name, ml in volumes[case].items()]
        if rows:
            self.output.write_text(results.VOLUMES, table_text(("case", "structure", "volume_ml"), rows))

    def doubts(self, case: str) -> dict[str, float]:
        """Empty if its result is from a release that gave none."""
        facts = self.output.receipt(self.file(case).name).facts()
        return {name: doubt for name, (doubt, _) in facts.get("review", {}).items()}

    def write_review(self) -> list[tuple[str, str, float, str]]:
        """Likewise, with the worst first. Gives the rows."""
        reviews = {
            facts["case"]: facts["review"] for facts in self.output.written().values() if "review" in facts
        }
        rows = [
            (case, name, doubt, "; ".join(flags))
            for case, own in reviews.items()
            for name, (doubt, flags) in own.items()
        ]
        if rows := sorted(rows, key=lambda row: -row[2]):
            self.output.write_text(REVIEW, table_text(("case", "structure", "doubt", "flags"), rows))
        return rows

    @cached_property
    def _legend(self) -> dict[str, str]:
        return legend_texts(self.names) if self.file_format in results.LABEL_MAPS else {}

    @cached_property
    def _labels(self) -> dict[str, str]:
        """By case, a hash of all that decides its labels."""
        return {
            case: Key(
                {"its request": [self.recipe, self.structures]}, files_of(scan.channels), code=None
            ).digest
            for case, scan in self.scans.items()
        }

    def _request(self, case: str) -> str:
        return digest([self._labels[case], self.file_format, self.probabilities])

    def _probability_file(self, case: str, structure: str) -> str:
        return f"{results.PROBABILITIES}/{case}/{self.names.slugs[structure]}.nii.gz"
