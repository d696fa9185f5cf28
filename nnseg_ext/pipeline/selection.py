"""Which stages and rules make the model: those that win on the validation patients."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from nnseg_ext.atlas.atlas import Atlas
from nnseg_ext.data.components import keep_largest_pieces
from nnseg_ext.data.volumes import Volume
from nnseg_ext.evaluation.overlap import count_overlaps, mean_of_defined
from nnseg_ext.inference.folder import assemble
from nnseg_ext.inference.labelling import Labelling, fuse
from nnseg_ext.inference.model import Composition
from nnseg_ext.inference.segmenter import Options
from nnseg_ext.planning.plans import ISOTROPIC, TEACHER
from nnseg_ext.progress import track
from nnseg_ext.training.fold import Fold

EXPERT, MODEL, COVERAGE = "expert", "model", "atlas coverage"

Candidate = tuple[str, bool]
"""A configuration or EXPERT, and whether only its largest piece is kept."""
Scores = Mapping[Candidate, Mapping[str, float]]
"""Mean validation Dice by structure."""


@dataclass(frozen=True)
class Selection:
    composition: Composition
    notes: list[str]
    table: dict[str, dict[str, float]] = field(default_factory=dict)
    """By column and structure: validation Dice of each stage and of the model, and the atlas's coverage."""

    def rows(self) -> list[list[str]]:
        """The table by structure, in percent."""
        cells = {
            name: [column.get(name, math.nan) for column in self.table.values()]
            for name in self.table.get(MODEL, ())
        }
        return [
            [name, *("-" if math.isnan(share) else f"{100 * share:.1f}" for share in row)]
            for name, row in cells.items()
        ]


def select(fold: Fold, atlas: Atlas | None, options: Options) -> Selection:
    pipeline = fold.plans.pipeline
    mapped = [
        organ for organ in pipeline.experts if atlas and fold.dataset.names.classes[organ] in atlas.maps
    ]
    planned = Composition(base=ISOTROPIC, experts=mapped, largest_component=pipeline.largest_component)
    notes = [
        f"No expert for {organ}: no training case shows it whole."
        for organ in pipeline.experts
        if organ not in mapped
    ]
    if not fold.split.validation:
        return Selection(
            planned, ["No patient was held out, so every planned stage is kept untested.", *notes]
        )

    trial = _Trial(fold, atlas, options)
    scores, coverage = trial.score_stages(planned)
    composition, reasons = choose(scores, planned, fold.role)
    table = {
        EXPERT if source == EXPERT else fold.role(source): {
            name: scores[source, name in composition.largest_component][name]
            for name in scores[source, False]
        }
        for source, cleaned in scores
        if not cleaned
    }
    table[MODEL] = trial.score_model(composition)
    return Selection(composition, notes + reasons, table | ({COVERAGE: coverage} if coverage else {}))


def choose(
    scores: Scores, planned: Composition, role: Callable[[str], str] = str
) -> tuple[Composition, list[str]]:
    """An expert must beat the base network. The generalist and the largest-piece rule stay on a tie."""

    def cleans(source: str, name: str) -> bool:
        return (
            name in planned.largest_component and not scores[source, True][name] < scores[source, False][name]
        )

    def dice(source: str, name: str) -> float:
        return scores[source, cleans(source, name)][name]

    structures = list(scores[ISOTROPIC, False])
    bases = [source for source in (ISOTROPIC, TEACHER) if (source, False) in scores]
    means = {source: mean_of_defined([dice(source, name) for name in structures]) for source in bases}
    base = max(bases, key=means.__getitem__)
    notes = [
        f"The {role(source)} stays out: its mean Dice is {100 * means[source]:.1f}, "
        f"against {100 * means[base]:.1f} for the {role(base)}."
        for source in bases
        if source != base
    ]
    experts = [organ for organ in planned.experts if dice(EXPERT, organ) > dice(base, organ)]
    if losers := [organ for organ in planned.experts if organ not in experts]:
        notes.append(f"Experts that stay out, being no better than the {role(base)}: {', '.join(losers)}.")
    cleaned = [name for name in structures if cleans(EXPERT if name in experts else base, name)]
    if harmed := [name for name in planned.largest_component if name not in cleaned]:
        notes.append(f"All pieces are kept, which scores higher, for: {', '.join(harmed)}.")
    return Composition(base=base, experts=experts, largest_component=cleaned), notes


@dataclass(frozen=True)
class _Trial:
    fold: Fold
    atlas: Atlas | None
    options: Options

    def score_stages(self, planned: Composition) -> tuple[Scores, dict[str, float]]:
        fold, names = self.fold, self.fold.dataset.names
        model = assemble(fold.plans, names, planned, fold.weights, self.atlas, self.options)
        bases = {TEACHER: fold.segmenter(TEACHER, self.options)} if TEACHER in fold.stages else {}
        bases[ISOTROPIC] = model.base
        dice: dict[Candidate, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        coverage: dict[str, list[float]] = defaultdict(list)

        def record(
            source: str, classes: np.ndarray, truth: np.ndarray, case: str, structures: list[str]
        ) -> None:
            for cleaned in (False, True):
                if cleaned:
                    keep_largest_pieces(classes, [names.classes[name] for name in structures])
                overlaps = count_overlaps(truth, classes, names.ignore, fold.dataset.not_annotated(case))
                for name in structures:
                    dice[source, cleaned][name].append(overlaps[names.classes[name]].dice)

        for case in track(fold.split.validation, "Choosing stages"):
            scan, truth = self._read(case)
            for source, base in bases.items():
                record(source, base.label(base.prepare(scan)).classes, truth, case, list(names.structures))
            if model.experts and planned.experts:
                prepared = model.base.prepare(scan)
                labels = [names.classes[organ] for organ in planned.experts]
                placements = model.experts.place(scan)
                claims = list(model.experts.claims(prepared, placements, labels))
                for organ, label in zip(planned.experts, labels, strict=True):
                    own = [claim for claim in claims if claim.label == label]
                    record(EXPERT, fuse(Labelling.empty(truth.shape), (), own), truth, case, [organ])
                on_frame = prepared.frame.labels_from_scan(truth, names.ignore)
                shares = model.experts.atlas.coverage(placements, prepared.frame, on_frame)
                for organ, label in zip(planned.experts, labels, strict=True):
                    coverage[organ].append(shares.get(label, math.nan))
        return {candidate: _means(values) for candidate, values in dice.items()}, _means(coverage)

    def score_model(self, composition: Composition) -> dict[str, float]:
        fold, names = self.fold, self.fold.dataset.names
        model = assemble(fold.plans, names, composition, fold.weights, self.atlas, self.options)
        overlaps = []
        for case in track(fold.split.validation, "Scoring the model"):
            scan, truth = self._read(case)
            overlaps.append(
                count_overlaps(truth, model.segment(scan), names.ignore, fold.dataset.not_annotated(case))
            )
        return _means(
            {name: [case[label].dice for case in overlaps] for name, label in names.classes.items()}
        )

    def _read(self, case: str) -> tuple[Volume, np.ndarray]:
        scan, labels = self.fold.dataset.read(self.fold.dataset.cases[case])
        assert labels is not None
        return scan, labels.voxels


def _means(scores: Mapping[str, list[float]]) -> dict[str, float]:
    return {name: mean_of_defined(values) for name, values in scores.items()}
