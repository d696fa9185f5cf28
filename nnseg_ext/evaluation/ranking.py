"""Three ways to rank methods, as in challengeR (Wiesenfarth et al., 2021), and how stable each rank is."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import stats

from nnseg_ext.evaluation.scores import DISTANCES
from nnseg_ext.evaluation.statistics import ALPHA, goodness, holm, resamples, wilcoxon

SCHEMES = {
    "mean_then_rank": "Mean, then rank",
    "rank_then_mean": "Rank, then mean",
    "significant_wins": "Significant wins",
}


@dataclass(frozen=True)
class Ranking:
    """Methods that tie share the better rank."""

    ranks: np.ndarray
    """(method,)"""
    resampled: np.ndarray
    """(resample, method): the ranks when the cases are drawn again, with replacement."""

    @property
    def stability(self) -> np.ndarray:
        """The share of resamples in which each method keeps its rank."""
        return (self.resampled == self.ranks).mean(axis=0)


def rank_methods(table: pd.DataFrame, metric: str) -> dict[str, Ranking]:
    """`table` holds cases by methods."""
    draws = np.vstack([np.arange(len(table)), resamples(len(table))])
    values = goodness(table, metric)
    # As in the leaderboard, a mean leaves out the cases where a score does not apply.
    scored = table.notna().to_numpy()[draws]
    perfect = 0 if metric in DISTANCES else 1
    counts = scored.sum(axis=1)
    merits = {
        "mean_then_rank": np.where(
            counts > 0, (values[draws] * scored).sum(axis=1) / counts.clip(min=1), perfect
        ),
        "rank_then_mean": -_ranks(values)[draws].mean(axis=1),
        "significant_wins": _wins(values, draws),
    }
    ranks = {scheme: _ranks(merit) for scheme, merit in merits.items()}
    return {scheme: Ranking(each[0], each[1:]) for scheme, each in ranks.items()}


def _ranks(merit: np.ndarray) -> np.ndarray:
    return stats.rankdata(-np.round(merit, 12), method="min", axis=-1).astype(int)


def _wins(values: np.ndarray, draws: np.ndarray) -> np.ndarray:
    wins = np.zeros((len(draws), values.shape[1]))
    pairs = list(combinations(range(values.shape[1]), 2))
    if pairs:
        # Only the verdicts count here, so p-values far from significance need not be exact.
        tests = [wilcoxon((values[:, a] - values[:, b])[draws], exact_below=2 * ALPHA) for a, b in pairs]
        significant = holm(np.stack([p_values for p_values, _ in tests], axis=1)) < ALPHA
        for (a, b), (_, direction), counted in zip(pairs, tests, significant.T, strict=True):
            wins[:, a] += counted & (direction > 0)
            wins[:, b] += counted & (direction < 0)
    return wins
