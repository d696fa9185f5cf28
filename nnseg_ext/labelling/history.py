"""What earlier rounds and labels say of each scan."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from nnseg_ext.data.annotation import Annotation
from nnseg_ext.data.case_labels import read_annotation
from nnseg_ext.data.discovery import Scan
from nnseg_ext.data.files import visible_entries
from nnseg_ext.data.names import Names
from nnseg_ext.data.round_labels import proposed_classes, read_round_labels
from nnseg_ext.data.rounds import SKIP, Round
from nnseg_ext.data.slice_lists import Slice, upright_slice
from nnseg_ext.data.sources import SourceCase, Sources, gather
from nnseg_ext.data.volumes import read_grid
from nnseg_ext.errors import Problems
from nnseg_ext.evaluation.overlap import count_overlaps, mean_of_defined
from nnseg_ext.geometry.grid import Grid, plane_box
from nnseg_ext.progress import map_cases

# Proposals that match this well leave little to correct, and a round that gains less was not worth it.
GOOD_DICE, WORTHWHILE_GAIN = 0.9, 0.01


@dataclass
class ScanHistory:
    grid: Grid
    asked: set[Slice] = field(default_factory=set)
    """The slices that a round has listed, or that are annotated for every structure."""
    is_complete: bool = False
    outlines: Counter[int] = field(default_factory=Counter)
    """By class, the annotated slices that show it."""
    matches: dict[Round, np.ndarray] = field(default_factory=dict)
    """(class, 2): twice the voxels that a proposal and its correction share, and the voxels of both."""


@dataclass(frozen=True)
class History:
    sources: Sources
    names: Names
    scans: dict[str, ScanHistory]
    labelled: dict[str, SourceCase]

    @classmethod
    def read(cls, sources: Sources, names: Names, scans: Mapping[str, Scan], problems: Problems) -> "History":
        """A scan that cannot be read goes into `problems`."""
        rounds = {folder: own for folder in sources.label_folders if (own := Round.at(folder))}
        # A round that is still being drawn has no labels yet, but its slices are taken.
        drawn = [f for f in sources.label_folders if f not in rounds or visible_entries(rounds[f].done)]
        cases = gather(replace(sources, labels=drawn, names=names), problems)[1] if drawn else []
        by_file = {case.images[0]: case for case in cases if case.labels}
        labelled = {
            name: by_file[scan.channels[0]] for name, scan in scans.items() if scan.channels[0] in by_file
        }
        history, tasks = cls(sources, names, {}, labelled), {own: own.tasks(scans) for own in rounds.values()}

        def of(name: str) -> ScanHistory | None:
            with problems.caught():
                own = ScanHistory(read_grid(scans[name].channels[0], sources.orientation))
                for earlier, listed in tasks.items():
                    own.asked |= {
                        upright_slice(t.axis, t.index, own.grid, earlier.folder) for t in listed.get(name, ())
                    }
                if annotation := history.annotation(name, own.grid):
                    _add_labels(own, annotation)
                    history._add_matches(own, labelled[name])
                return own
            return None

        found = zip(scans, map_cases(of, list(scans), "Reading labels"), strict=True)
        history.scans.update({name: own for name, own in found if own})
        return history

    def annotation(self, case: str, grid: Grid) -> Annotation | None:
        own = self.labelled.get(case)
        return read_annotation(own, grid, self.names, self.sources)[0] if own else None

    def scores(self) -> dict[Path, dict[str, float]]:
        """By round and structure, the Dice of a model's proposals and their corrections."""
        totals: dict[Round | None, np.ndarray] = defaultdict(lambda: np.zeros((self.names.ignore - 1, 2)))
        for scan in self.scans.values():
            for own, counts in scan.matches.items():
                totals[own] += counts
        return {
            folder: {
                name: both / size if size else np.nan
                for name, (both, size) in zip(
                    self.names.structures, totals[Round.at(folder)].tolist(), strict=True
                )
            }
            for folder in self.sources.label_folders
            if totals[Round.at(folder)].any()
        }

    def _add_matches(self, scan: ScanHistory, case: SourceCase) -> None:
        for source, asked in case.rounds.items():
            if not asked.round.from_model:
                continue
            labels = read_round_labels(source, asked, self.names, scan.grid, self.sources.orientation)
            done = {
                upright_slice(t.axis, t.index, scan.grid, source) for t in asked.tasks if t.status != SKIP
            }
            counts = scan.matches[asked.round] = np.zeros((self.names.ignore - 1, 2))
            unknown = [self.names.classes[name] for name in labels.not_annotated]
            for each, proposal in proposed_classes(asked, self.names, scan.grid).items():
                if each in done:
                    overlaps = count_overlaps(
                        labels.volume.voxels[plane_box(*each)], proposal, self.names.ignore, unknown
                    )
                    counts += [(2 * own.both, own.reference + own.predicted) for own in overlaps.values()]


def _add_labels(scan: ScanHistory, annotation: Annotation) -> None:
    seen = annotation.whole_slices()
    scan.is_complete = bool(seen[0][:, 1:].all())
    for axis, own in enumerate(seen):
        scan.asked |= {(axis, index) for index in np.flatnonzero(own[:, 1:].all(axis=1)).tolist()}
        for index in np.flatnonzero(own[:, 1:].any(axis=1)).tolist():
            shown = np.flatnonzero(np.bincount(annotation.codes[plane_box(axis, index)].ravel())).tolist()
            scan.outlines.update(
                label for label in shown if 0 < label < annotation.ignore and own[index, label]
            )


def advice(scores: Sequence[Mapping[str, float]]) -> str:
    """Whether another round is worth it, from each round's scores."""
    if not scores:
        return "Once these proposals are corrected, the next round says how good they were."
    *before, last = (mean_of_defined(list(own.values())) for own in scores)
    weak = ", ".join(
        sorted((n for n, dice in scores[-1].items() if dice < GOOD_DICE), key=scores[-1].__getitem__)[:3]
    )
    said = f"The last proposals matched their corrections at Dice {100 * last:.0f}"
    said += f", after {100 * before[-1]:.0f} in the round before" if before else ""
    if not weak:
        return f"{said}. Little is left to correct, so another round is hardly worth it."
    if before and last - before[-1] < WORTHWHILE_GAIN:
        return f"{said}. That is no gain, so try a longer --budget before another round. Weakest: {weak}."
    return f"{said}. Another round is worth it, above all for: {weak}."
