"""Which stages and rules make the model: those that win on the validation patients."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from nnseg_ext.atlas.atlas import Atlas
from nnseg_ext.data.components import keep_largest_pieces
from nnseg_ext.data.volumes import Volume
from nnseg_ext.evaluation.overlap import count_overlaps, mean_of_defined
from nnseg_ext.inference.folder import assemble
from nnseg_ext.inference.labelling import Labelling, fuse
from nnseg_ext.inference.model import Composition, Experts
from nnseg_ext.inference.segmenter import Options
from nnseg_ext.planning.frame import Frame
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
    composition, reasons = choose(scores, planned)
    table = {
        source: {
            name: scores[source, name in composition.largest_component][name]
            for name in scores[source, False]
        }
        for source, cleaned in scores
        if not cleaned
    }
    table[MODEL] = trial.score_model(composition)
    return Selection(composition, notes + reasons, table | ({COVERAGE: coverage} if coverage else {}))


def choose(scores: Scores, planned: Composition) -> tuple[Composition, list[str]]:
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
        f"{source} stays out: mean Dice {100 * means[source]:.1f} against {100 * means[base]:.1f} for {base}."
        for source in bases
        if source != base
    ]
    experts = [organ for organ in planned.experts if dice(EXPERT, organ) > dice(base, organ)]
    if losers := [organ for organ in planned.experts if organ not in experts]:
        notes.append(f"Experts that stay out, being no better than {base}: {', '.join(losers)}.")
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

        def record(source: str, classes: np.ndarray, truth: np.ndarray, structures: list[str]) -> None:
            for cleaned in (False, True):
                if cleaned:
                    keep_largest_pieces(classes, [names.classes[name] for name in structures])
                overlaps = count_overlaps(truth, classes, names.ignore)
                for name in structures:
                    dice[source, cleaned][name].append(overlaps[names.classes[name]].dice)

        for case in track(fold.split.validation, "Choosing stages"):
            scan, truth = self._read(case)
            for source, base in bases.items():
                record(source, base.label(base.prepare(scan)).classes, truth, list(names.structures))
            if model.experts and planned.experts:
                prepared = model.base.prepare(scan)
                labels = [names.classes[organ] for organ in planned.experts]
                claims = list(model.experts.claims(scan, prepared, labels))
                for organ, label in zip(planned.experts, labels, strict=True):
                    own = [claim for claim in claims if claim.label == label]
                    record(EXPERT, fuse(Labelling.empty(truth.shape), (), own), truth, [organ])
                for label, share in _coverage(
                    model.experts, scan, truth, prepared.frame, names.ignore
                ).items():
                    coverage[planned.experts[labels.index(label)]].append(share)
        return {candidate: _means(values) for candidate, values in dice.items()}, _means(coverage)

    def score_model(self, composition: Composition) -> dict[str, float]:
        fold, names = self.fold, self.fold.dataset.names
        model = assemble(fold.plans, names, composition, fold.weights, self.atlas, self.options)
        overlaps = []
        for case in track(fold.split.validation, "Scoring the model"):
            scan, truth = self._read(case)
            overlaps.append(count_overlaps(truth, model.segment(scan), names.ignore))
        return _means(
            {name: [case[label].dice for case in overlaps] for name, label in names.classes.items()}
        )

    def _read(self, case: str) -> tuple[Volume, np.ndarray]:
        scan, labels = self.fold.dataset.read(self.fold.dataset.cases[case])
        assert labels is not None
        return scan, labels.voxels


def _means(scores: Mapping[str, list[float]]) -> dict[str, float]:
    return {name: mean_of_defined(values) for name, values in scores.items()}


def _coverage(
    experts: Experts, scan: Volume, truth: np.ndarray, frame: Frame, ignore: int
) -> dict[int, float]:
    """The share of each organ that lies in its atlas region, before any growth."""
    placements, classes = experts.locator.place(experts.atlas, scan), frame.labels_from_scan(truth, ignore)
    shares = {}
    for label in experts.networks:
        if voxels := np.count_nonzero(classes == label):
            region = (
                experts.atlas.maps[label].region(frame, placements[label]) if label in placements else None
            )
            shares[label] = (
                np.count_nonzero(region.mask & (classes[region.box] == label)) / voxels if region else 0
            )
    return shares
