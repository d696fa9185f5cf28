"""The evaluation's `report.html`."""

import math
from collections.abc import Mapping
from pathlib import Path

from nnseg_ext.evaluation import charts, tables
from nnseg_ext.evaluation.examples import OUTCOMES, Example
from nnseg_ext.evaluation.leaderboard import FAILURES, Leaderboard
from nnseg_ext.evaluation.ranking import SCHEMES
from nnseg_ext.evaluation.scores import METRICS
from nnseg_ext.evaluation.statistics import RESAMPLES
from nnseg_ext.reports.figures import figure_source
from nnseg_ext.reports.page import Table, write_page

MAX_LISTED_FAILURES = 200


def write_report(
    file: Path,
    board: Leaderboard,
    tolerances: Mapping[str, float],
    examples: list[Example],
    template: str = "evaluation.html",
    **more: object,
) -> None:
    """`template` may extend the usual one, and show `more`."""
    compared = len(board.methods) > 1
    failures = board.scores[board.scores["status"].isin(["missed", "false positive"])]
    write_page(
        file,
        template,
        board=board,
        metric=METRICS[board.metric],
        caption=tables.caption(board),
        overview=tables.overview(board),
        intervals=_intervals(board),
        by_structure={METRICS[metric]: tables.by_structure(board, metric) for metric in board.metrics},
        volumes=_volumes(board) if board.scores["reference_ml"].notna().any() else None,
        violins=figure_source(charts.overall_violins, board),
        structure_violins=figure_source(charts.structure_violins, board),
        all_structures_drawn=len(board.structure_names) <= charts.MAX_STRUCTURE_PANELS,
        ranks=_ranks(board) if compared else None,
        stability=figure_source(charts.rank_stability, board) if compared else None,
        tests=_tests(board),
        failure_counts=Table.of(
            ["Method", "Missed", "False positives", "No file", "Both empty (left out)"],
            board.table[list(FAILURES.values())].itertuples(),
        ),
        failures=Table.of(
            ["Method", "Seed", "Case", "Structure", "What"],
            failures[["method", "seed", "case", "structure", "status"]].head(MAX_LISTED_FAILURES).to_numpy(),
            text_columns=5,
        ),
        failure_total=len(failures),
        examples=examples,
        legend=OUTCOMES,
        tolerances=tolerances,
        resamples=RESAMPLES,
        **more,
    )


def _intervals(board: Leaderboard) -> Table:
    def cell(method: str, metric: tables.Metric) -> str:
        median, low, high = (
            board.table.loc[method, f"{metric}_{name}"] for name in ("median", "low", "high")
        )
        return (
            f"{tables.number(median, metric)} [{tables.number(low, metric)}, {tables.number(high, metric)}]"
        )

    rows = [[method, *(cell(method, metric) for metric in board.metrics)] for method in board.methods]
    return Table.of(["Method", *map(tables.heading, board.metrics)], rows)


def _volumes(board: Leaderboard) -> Table:
    medians = board.structures["volume_error_ml_median"]
    rows = [
        [
            name,
            *("-" if math.isnan(ml := medians[name, method]) else f"{ml:+.1f}" for method in board.methods),
        ]
        for name in board.structure_names
    ]
    return Table.of(["Median volume error (ml)", *board.methods], rows)


def _ranks(board: Leaderboard) -> Table:
    rows = [
        [method, *(f"{each.ranks[index]} ({each.stability[index]:.0%})" for each in board.rankings.values())]
        for index, method in enumerate(board.methods)
    ]
    return Table.of(["Method", *SCHEMES.values()], rows)


def _tests(board: Leaderboard) -> Table:
    rows = [
        [
            *(test.method, test.other, test.cases, f"{test.difference * tables.scale(board.metric):+.1f}"),
            *("< 0.001" if p < 0.001 else f"{p:.3f}" for p in (test.wilcoxon_p_holm, test.t_test_p_holm)),
            "too few cases"
            if test.too_few_cases
            else f"{test.winner} wins"
            if test.winner
            else "not significant",
        ]
        for test in board.tests(board.metric).itertuples()
    ]
    return Table.of(
        ["Method", "Against", "Cases", "Mean difference", "Wilcoxon p", "t-test p", "Verdict"], rows, 2
    )
