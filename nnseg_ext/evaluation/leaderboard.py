"""From per-case scores to summaries, tests and ranks."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from nnseg_ext.errors import InputError
from nnseg_ext.evaluation import statistics
from nnseg_ext.evaluation.ranking import Ranking, rank_methods
from nnseg_ext.evaluation.scores import METRICS, Metric
from nnseg_ext.evaluation.statistics import ALL

FAILURES = {
    "missed": "missed",
    "false positive": "false_positives",
    "no file": "no_file",
    "both empty": "both_empty",
}


@dataclass(frozen=True)
class Leaderboard:
    metric: Metric
    """The score that ranks the methods."""
    scores: pd.DataFrame
    """One row for each method, seed, case and structure."""
    cases: pd.DataFrame
    """Seeds and a patient's cases averaged, by structure, method and case."""
    structures: pd.DataFrame
    """Summaries by structure and method."""
    comparisons: pd.DataFrame
    rankings: dict[str, Ranking]
    """In the order of `methods`."""
    table: pd.DataFrame
    """One row for each method, best first."""

    @classmethod
    def of(
        cls, scores: pd.DataFrame, metric: Metric = "dice", patients: Mapping[str, str] | None = None
    ) -> "Leaderboard":
        cases = statistics.per_case(scores, patients)
        overall = statistics.case_table(cases, ALL, metric)
        if overall.empty:
            raise InputError(f"No case has a score for {METRICS[metric]}: its masks are empty or sparse.")
        rankings = rank_methods(overall, metric)
        order = rankings["mean_then_rank"].ranks.argsort(kind="stable")
        rankings = {
            name: Ranking(each.ranks[order], each.resampled[:, order]) for name, each in rankings.items()
        }
        methods = overall.columns[order]

        structures = statistics.summarise(cases)
        found = scores[scores["status"] == "found"]
        structures["volume_error_ml_median"] = found.groupby(["structure", "method"])[
            "volume_error_ml"
        ].median()
        table = pd.DataFrame(index=methods)
        for scheme, ranking in rankings.items():
            table[scheme], table[f"{scheme}_stability"] = ranking.ranks, ranking.stability
        table["seeds"] = scores.groupby("method")["seed"].nunique()
        for status, column in FAILURES.items():
            table[column] = (scores["status"] == status).groupby(scores["method"]).sum()
        table = table.join(structures.xs(ALL).drop(columns="volume_error_ml_median"))
        comparisons = pd.concat([statistics.compare(cases, each) for each in METRICS], ignore_index=True)
        return cls(metric, scores, cases, structures, comparisons, rankings, table)

    @property
    def methods(self) -> list[str]:
        return list(self.table.index)

    @property
    def metrics(self) -> list[Metric]:
        """Those that apply to any case."""
        return [metric for metric in METRICS if self.scores[metric].notna().any()]

    @property
    def structure_names(self) -> list[str]:
        return list(self.scores["structure"].unique())

    def tests(self, metric: Metric, structure: str = ALL) -> pd.DataFrame:
        return self.comparisons[
            (self.comparisons["metric"] == metric) & (self.comparisons["structure"] == structure)
        ]

    def beaten_by_leader(self, metric: Metric, structure: str = ALL) -> set[str]:
        tests, leader = self.tests(metric, structure), self.methods[0]
        return set(tests.loc[tests["winner"] == leader, ["method", "other"]].to_numpy().ravel()) - {leader}

    def cautions(self) -> list[str]:
        count, methods = len(statistics.case_table(self.cases, ALL, self.metric)), len(self.methods)
        cautions = []
        if count < (needed := statistics.cases_needed(methods)):
            tests = f" No Wilcoxon test among {methods} methods can be significant with fewer than {needed}."
            cautions.append(
                f"Too few cases ({count}) for tests, intervals or rank stability to mean much."
                + (tests if methods > 1 else "")
            )
        if (scans := self.scores["case"].nunique()) > (patients := len(self.cases.index.unique("case"))):
            cautions.append(
                f"The {scans} scans are from {patients} patients, by the table of cases or DICOM's patient "
                "id. Each patient's mean counts as one case."
            )
        if missing := self.table.index[self.table["no_file"] > 0].tolist():
            cautions.append(f"Missing prediction files got the worst scores: {', '.join(missing)}.")
        if self.scores["reference_ml"].isna().any():
            cautions.append(
                "Sparse references are scored on annotated voxels only, with no surface or volume scores."
            )
        return cautions
