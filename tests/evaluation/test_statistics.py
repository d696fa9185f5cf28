import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from nnseg_ext.evaluation.ranking import rank_methods
from nnseg_ext.evaluation.scores import METRICS
from nnseg_ext.evaluation.statistics import ALL, cases_needed, compare, holm, per_case, summarise, wilcoxon


def scores(**methods):
    rows = [
        {"method": method, "case": f"c{case}", "structure": "liver", **dict.fromkeys(METRICS, value)}
        for method, values in methods.items()
        for case, value in enumerate(values)
    ]
    return pd.DataFrame(rows)


@pytest.mark.parametrize("cases", [4, 9, 30, 50, 51, 200])
def test_wilcoxon_is_scipys(cases):
    differences = np.random.default_rng(cases).normal(0.3, 1, cases)
    assert wilcoxon(differences)[0] == pytest.approx(stats.wilcoxon(differences).pvalue)


@given(st.lists(st.integers(-3, 3), min_size=2, max_size=8).filter(any))
def test_wilcoxon_with_ties_and_zeros_is_scipys_permutation_test(differences):
    expected = stats.wilcoxon(differences, method=stats.PermutationMethod(n_resamples=np.inf)).pvalue
    assert wilcoxon(np.array(differences, float))[0] == pytest.approx(expected)


def test_wilcoxon_with_many_ties_is_scipys_approximation():
    differences = np.random.default_rng(0).integers(-3, 5, 120).astype(float)
    assert wilcoxon(differences)[0] == pytest.approx(stats.wilcoxon(differences).pvalue)


def test_holm():
    assert holm(np.array([0.01, 0.04, 0.03, 0.005, 0.9])) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.9])


@pytest.mark.parametrize("methods", [2, 3, 8])
def test_the_stated_number_of_cases_is_the_least_that_can_be_significant(methods):
    for cases in (cases_needed(methods) - 1, cases_needed(methods)):
        table = scores(
            **{f"m{index}": np.linspace(0.01, 0.1, cases) * (index + 1) for index in range(methods)}
        )
        tests = compare(per_case(table), "dice")
        assert (tests["too_few_cases"] == (tests["winner"] == "")).all()
        assert tests["too_few_cases"].all() == (cases < cases_needed(methods))


def test_summaries_and_tests_are_scipys_and_a_lower_distance_wins():
    low, high = np.random.default_rng(0).normal([[0.5], [0.6]], 0.05, (2, 40))
    cases = per_case(scores(low=low, high=high))
    summary = summarise(cases).loc[ALL, "low"]
    assert list(summary[["dice_mean", "dice_sd", "dice_median"]]) == pytest.approx(
        [low.mean(), low.std(ddof=1), np.median(low)]
    )
    interval = stats.bootstrap([low], np.mean, method="percentile", random_state=1).confidence_interval
    assert (summary["dice_low"], summary["dice_high"]) == pytest.approx(interval, abs=0.003)
    dice, distance = (compare(cases, metric).iloc[0] for metric in ("dice", "hd95"))
    assert dice.t_test_p == pytest.approx(stats.ttest_rel(low, high).pvalue, rel=1e-6, abs=0)
    assert (dice.winner, distance.winner) == ("high", "low")
    assert dice.difference == distance.difference == pytest.approx(np.mean(low - high))


def test_the_three_rankings_can_disagree():
    steady = np.linspace(0.7, 0.8, 20)
    table = pd.DataFrame(
        {"steady": steady, "usually better": np.r_[0, steady[1:] + 0.01], "poor": steady - 0.3}
    )
    rankings = rank_methods(table, "dice")
    assert [ranking.ranks.tolist() for ranking in rankings.values()] == [[1, 2, 3], [2, 1, 3], [2, 1, 3]]
    # The mean puts `steady` first whenever a resample draws the one failure.
    assert rankings["mean_then_rank"].stability == pytest.approx([1 - 0.95**20] * 2 + [1], abs=0.04)
    assert rank_methods(table, "hd95")["mean_then_rank"].ranks.tolist() == [3, 2, 1]


def test_equal_methods_share_a_rank_and_a_rightly_empty_case_beats_a_false_positive():
    table = pd.DataFrame({"a": [0.8, np.nan], "b": [0.8, np.nan], "invents": [0.8, 0]})
    ranks = [ranking.ranks.tolist() for ranking in rank_methods(table, "dice").values()]
    assert ranks == [[1, 1, 3], [1, 1, 3], [1, 1, 1]]
