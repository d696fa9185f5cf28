"""Summaries and paired tests. The unit is the case, and a patient's cases count as one."""

import warnings
from collections.abc import Mapping
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import stats

from nnseg_ext.evaluation.scores import DISTANCES, METRICS

ALL = "(all)"
"""In place of a structure: each case's mean over its structures."""
ALPHA = 0.05
RESAMPLES = 1000
EXACT_CASES = 50
COMPARISON_COLUMNS = [
    "metric",
    "structure",
    "method",
    "other",
    "cases",
    "difference",
    "wilcoxon_p",
    "wilcoxon_p_holm",
    "t_test_p",
    "t_test_p_holm",
    "winner",
    "too_few_cases",
]


def per_case(scores: pd.DataFrame, patients: Mapping[str, str] | None = None) -> pd.DataFrame:
    """Seeds averaged, indexed by structure, method and case, with the structure `ALL` first.

    `patients` leads from each case to its patient's first, which then stands for the mean of them all.
    """
    means = scores.groupby(["structure", "method", "case"], sort=False)[list(METRICS)].mean()
    overall = pd.concat({ALL: means.groupby(["method", "case"], sort=False).mean()}, names=["structure"])
    cases = pd.concat([overall, means])
    return (
        cases.rename(patients, level="case").groupby(cases.index.names, sort=False).mean()
        if patients
        else cases
    )


def case_table(cases: pd.DataFrame, structure: str, metric: str) -> pd.DataFrame:
    """Cases by methods, without the cases where the score applies to no method."""
    table = cases.xs(structure)[metric].unstack("method")
    return table[cases.index.unique("method")].dropna(how="all")


def goodness(table: pd.DataFrame, metric: str) -> np.ndarray:
    """Higher is better. A method that rightly left a case empty is perfect beside one that did not."""
    return -table.fillna(0).to_numpy() if metric in DISTANCES else table.fillna(1).to_numpy()


def resamples(cases: int) -> np.ndarray:
    """(resample, case) indices. Always the same, so a report can be reproduced."""
    return np.random.default_rng(0).integers(cases, size=(RESAMPLES, cases))


def summarise(cases: pd.DataFrame) -> pd.DataFrame:
    """By structure and method: mean, SD, median and the mean's 95% percentile bootstrap interval."""
    rows = {}
    for key, group in cases.groupby(["structure", "method"], sort=False):
        row = {"cases": group["dice"].count()}
        for metric in METRICS:
            values = group[metric].dropna()
            low = high = np.nan
            if len(values) > 1:
                low, high = np.percentile(values.to_numpy()[resamples(len(values))].mean(axis=1), (2.5, 97.5))
            figures = {
                "mean": values.mean(),
                "sd": values.std(),
                "median": values.median(),
                "low": low,
                "high": high,
            }
            row |= {f"{metric}_{name}": figure for name, figure in figures.items()}
        rows[key] = row
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["structure", "method"])


def cases_needed(methods: int) -> int:
    """With fewer, not even a win in every case passes a two-sided Wilcoxon test after Holm's correction."""
    pairs = max(methods * (methods - 1) // 2, 1)
    return int(np.log2(2 * pairs / ALPHA)) + 1


def holm(p_values: np.ndarray) -> np.ndarray:
    """Holm's step-down correction, along the last axis."""
    order = np.argsort(p_values, axis=-1)
    steps = np.take_along_axis(p_values, order, -1) * np.arange(p_values.shape[-1], 0, -1)
    return np.take_along_axis(
        np.maximum.accumulate(steps, axis=-1).clip(max=1), np.argsort(order, axis=-1), -1
    )


def wilcoxon(differences: np.ndarray, exact_below: float = 1) -> tuple[np.ndarray, np.ndarray]:
    """Two-sided p-values along the last axis, and the sign of the signed-rank sum. Zeros are dropped.

    They are exact up to `EXACT_CASES` cases, except where the approximation is above `exact_below`.
    """
    flat = np.round(differences.reshape(-1, differences.shape[-1]), 12)
    ranks = stats.rankdata(np.abs(flat), axis=1) - (flat == 0).sum(axis=1, keepdims=True)
    signed = np.sign(flat) * ranks
    deviation = np.sqrt((signed**2).sum(axis=1))
    p_values = 2 * stats.norm.sf(np.abs(signed.sum(axis=1)) / np.maximum(deviation, 1e-12))
    few = (np.count_nonzero(signed, axis=1) <= EXACT_CASES) & (p_values <= exact_below)
    p_values[few] = _exact(signed[few])
    return p_values.reshape(differences.shape[:-1]), np.sign(signed.sum(axis=1)).reshape(
        differences.shape[:-1]
    )


def _exact(signed: np.ndarray) -> np.ndarray:
    """The distribution of the positive ranks' sum over all choices of sign.

    SciPy's exact test assumes no ties, and every bootstrap resample has them. Its test for ties tries each
    choice, which takes seconds from 13 cases on.
    """
    doubled = np.rint(2 * signed).astype(int)
    p_values = np.empty(len(signed))
    for row, ranks in enumerate(doubled):
        sizes = np.abs(ranks[ranks != 0])
        # The distribution is symmetric, so the smaller tail is all that is needed.
        tail = np.zeros(min(ranks[ranks > 0].sum(), -ranks[ranks < 0].sum()) + 1)
        tail[0] = 1
        for size in sizes[sizes < len(tail)]:
            tail[size:] = tail[size:] + tail[:-size]
        p_values[row] = min(2 * tail.sum() / 2.0 ** len(sizes), 1)
    return p_values


def compare(cases: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Every pair of methods on every structure. Holm's correction runs over the pairs of one structure."""
    rows = []
    for structure in cases.index.unique("structure"):
        table = case_table(cases, structure, metric)
        pairs = list(combinations(range(table.shape[1]), 2))
        if table.empty or not pairs:
            continue
        values = goodness(table, metric)
        differences = np.array([values[:, a] - values[:, b] for a, b in pairs])
        rank_p, direction = wilcoxon(differences)
        with warnings.catch_warnings():
            # Equal methods and single cases have no variance; they get a p-value of 1.
            warnings.simplefilter("ignore")
            t_p = np.nan_to_num(stats.ttest_1samp(differences, 0, axis=1).pvalue, nan=1)
        for index, (a, b) in enumerate(pairs):
            adjusted = holm(rank_p)[index]
            first, second = table.columns[[a, b]]
            difference = differences[index].mean() * (-1 if metric in DISTANCES else 1)
            winner = (first if direction[index] > 0 else second) if adjusted < ALPHA else ""
            tests = rank_p[index], adjusted, t_p[index], holm(t_p)[index]
            too_few = len(table) < cases_needed(table.shape[1])
            rows.append((metric, structure, first, second, len(table), difference, *tests, winner, too_few))
    return pd.DataFrame(rows, columns=COMPARISON_COLUMNS)
