"""What a study adds to the leaderboard's report: costs, and Dice against label count and swept settings."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from nnseg_ext.data.colours import colour
from nnseg_ext.data.outputs import Output
from nnseg_ext.data.tables import table_text
from nnseg_ext.evaluation.examples import Example
from nnseg_ext.evaluation.leaderboard import Leaderboard
from nnseg_ext.evaluation.report import write_report
from nnseg_ext.planning.settings import format_duration
from nnseg_ext.progress import print_table
from nnseg_ext.reports.figures import figure_source, panels, short
from nnseg_ext.reports.page import Table
from nnseg_ext.study.spec import Variant

Lines = dict[str, list[tuple[Any, str]]]
"""For each line of a chart, its points' places on the axis and their names on the leaderboard."""


@dataclass(frozen=True)
class Costs:
    labelled_patients: float
    parameters: float
    training_seconds: float
    prediction_seconds_per_scan: float


def write_study_report(
    runs: Sequence[tuple[Variant, Costs]],
    output: Output,
    file: Path,
    board: Leaderboard,
    tolerances: Mapping[str, float],
    examples: list[Example],
) -> None:
    """Also writes `costs.csv`."""
    variants = {variant.name: variant for variant, _ in runs}
    costs = {
        name: Costs(
            *np.mean([astuple(own) for variant, own in runs if variant.name == name], axis=0).tolist()
        )
        for name in board.methods
    }
    figures = ((name, *astuple(own)) for name, own in costs.items())
    output.write_text("costs.csv", table_text(["method", *Costs.__annotations__], figures))
    header = ["Method", "Labelled patients", "Parameters (M)", "Training", "Prediction (s a scan)"]
    rows = [
        [
            name,
            f"{own.labelled_patients:.3g}",
            f"{own.parameters / 1e6:.2f}",
            format_duration(own.training_seconds),
            f"{own.prediction_seconds_per_scan:.2f}",
        ]
        for name, own in costs.items()
    ]
    print_table("Costs, as means over seeds and folds.", header, rows)

    charts: dict[str, Lines] = defaultdict(lambda: defaultdict(list))
    for name, variant in variants.items():
        if len({each.labels for each in variants.values()}) > 1:
            line = name.replace(f", {variant.labels} labelled", "")
            charts["Labelled patients"][line].append((costs[name].labelled_patients, name))
        if sweep := variant.method.sweep:
            charts[sweep.name][name.replace(f", {sweep.name} {variant.swept}", "")].append(
                (variant.swept, name)
            )
    curves = {axis: figure_source(_dice_against, board, axis, lines) for axis, lines in charts.items()}
    write_report(file, board, tolerances, examples, "study.html", costs=Table.of(header, rows), curves=curves)


def _dice_against(board: Leaderboard, axis: str, lines: Lines) -> Figure:
    figure, (panel,) = panels(1, columns=1, height=3.8)
    numeric = not any(isinstance(place, str) for points in lines.values() for place, _ in points)
    drawn = []
    for index, points in enumerate(lines.values()):
        places, names = zip(
            *(sorted(points) if numeric else [(str(at), name) for at, name in points]), strict=True
        )
        mean, low, high = (
            100 * board.table.loc[list(names), f"dice_{each}"] for each in ("mean", "low", "high")
        )
        drawn += panel.plot(places, mean, "o-", color=colour(index))
        panel.fill_between(places, low, high, color=colour(index), alpha=0.12, linewidth=0)
    if numeric:
        panel.set_xticks(sorted({place for points in lines.values() for place, _ in points}))
    panel.set(xlabel=short(axis), ylabel="Dice (%)")
    figure.legend(drawn, [short(line) for line in lines], loc="outside right upper", frameon=False)
    return figure
