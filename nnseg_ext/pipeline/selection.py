"""Which stages and rules make the model: those that win on the validation patients."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from nnseg_ext.evaluation.overlap import mean_of_defined
from nnseg_ext.inference.model import Composition
from nnseg_ext.pipeline.trial import EXPERT, Candidate, Trial
from nnseg_ext.planning.plans import ISOTROPIC
from nnseg_ext.planning.splits import read_cohort

MODEL, COVERAGE = "model", "atlas coverage"
# Skipping moves the tiles, which moves a score by about this much either way.
SKIP_TOLERANCE = 0.002
# False pieces cost nothing where nobody drew, so with partial labels the clean-up stays unless it loses this.
PARTIAL_TOLERANCE = 0.025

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


def select(trials: Sequence[Trial]) -> Selection:
    """One choice for all folds, from all their validation cases."""
    fold, planned = trials[0].fold, trials[0].planned
    mapped = [organ for organ in planned.experts if all(organ in each.planned.experts for each in trials)]
    planned = planned.model_copy(update={"experts": mapped})
    notes = [
        f"No expert for {organ}: no training case shows it whole."
        for organ in fold.plans.pipeline.experts
        if organ not in mapped
    ]
    if (maybe := fold.plans.pipeline.maybe_whole) and fold.plans.pipeline.taught:
        verdicts = (f"{name} {'is' if name in planned.largest_component else 'is not'}" for name in maybe)
        notes.append(f"One piece in the completed labels: {', '.join(verdicts)}.")
    if not fold.split.validation:
        return Selection(
            planned, ["No patient was held out, so every planned stage is kept untested.", *notes]
        )

    cases = [case for trial in trials for case in trial.score_stages()]
    candidates = dict.fromkeys(candidate for dice, _ in cases for candidate in dice)
    scores = {candidate: _means([dice.get(candidate, {}) for dice, _ in cases]) for candidate in candidates}
    coverage = _means([shares for _, shares in cases])
    sparse = set(read_cohort(fold.preprocessed).sparse)
    is_partial = any(sparse.intersection(each.fold.split.validation) for each in trials)
    composition, reasons = choose(
        scores, planned, lambda name: fold.stages[name].role, PARTIAL_TOLERANCE * is_partial
    )
    table = {
        EXPERT if source == EXPERT else fold.stages[source].role: {
            name: scores[source, name in composition.largest_component][name]
            for name in scores[source, False]
        }
        for source, cleaned in scores
        if not cleaned
    }

    def score(parts: Composition) -> dict[str, float]:
        return _means([case for trial in trials for case in trial.score_model(parts)])

    table[MODEL] = score(composition)
    if fold.plans.pipeline.experts and len(composition.experts) < len(table[MODEL]):
        skipping = composition.model_copy(update={"skips": True})
        faster = score(skipping)
        if losses := [name for name, dice in table[MODEL].items() if faster[name] < dice - SKIP_TOLERANCE]:
            reasons.append(f"No tiles are skipped, as that lowers the Dice of: {', '.join(losses)}.")
        else:
            composition, table[MODEL] = skipping, faster
            reasons.append(
                "Tiles far from what the locator sees are skipped, which lowers no structure's Dice."
            )
    return Selection(composition, notes + reasons, table | ({COVERAGE: coverage} if coverage else {}))


def choose(
    scores: Scores, planned: Composition, role: Callable[[str], str] = str, tolerance: float = 0
) -> tuple[Composition, list[str]]:
    """An expert must beat the base network. The generalist and the largest-piece rule stay on a tie."""

    def cleans(source: str, name: str) -> bool:
        if name not in planned.largest_component:
            return False
        return not scores[source, True][name] < scores[source, False][name] - tolerance

    def dice(source: str, name: str) -> float:
        return scores[source, cleans(source, name)][name]

    structures = list(scores[ISOTROPIC, False])
    bases = list(
        dict.fromkeys([ISOTROPIC, *(source for source, _ in reversed(list(scores)) if source != EXPERT)])
    )
    means = {source: mean_of_defined([dice(source, name) for name in structures]) for source in bases}

    def leads(source: str) -> bool:
        """On a few patients, one small structure that was missed would else decide for all."""
        gains = [dice(source, name) - dice(ISOTROPIC, name) for name in structures]
        return sum(gain > 0 for gain in gains) >= sum(gain < 0 for gain in gains)

    base = max(filter(leads, bases), key=means.__getitem__)
    notes = [
        f"The {role(source)} stays out: its mean Dice is {100 * means[source]:.1f}, "
        f"against {100 * means[base]:.1f} for the {role(base)}"
        + ("." if means[source] <= means[base] else ", but it loses on most structures.")
        for source in bases
        if source != base
    ]
    experts = [organ for organ in planned.experts if dice(EXPERT, organ) > dice(base, organ)]
    if losers := [organ for organ in planned.experts if organ not in experts]:
        notes.append(f"Experts that stay out, being no better than the {role(base)}: {', '.join(losers)}.")
    cleaned = [name for name in structures if cleans(EXPERT if name in experts else base, name)]
    if harmed := [name for name in planned.largest_component if name not in cleaned]:
        notes.append(f"All pieces are kept, which scores higher, for: {', '.join(harmed)}.")
    return planned.model_copy(update={"base": base, "experts": experts, "largest_component": cleaned}), notes


def _means(cases: Sequence[Mapping[str, float]]) -> dict[str, float]:
    scores = defaultdict(list)
    for case in cases:
        for name, score in case.items():
            scores[name].append(score)
    return {name: mean_of_defined(values) for name, values in scores.items()}
