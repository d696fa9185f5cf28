"""The charts of the evaluation report."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nnseg_ext.data.colours import colour
from nnseg_ext.evaluation.leaderboard import Leaderboard
from nnseg_ext.evaluation.ranking import SCHEMES
from nnseg_ext.evaluation.scores import DISTANCES, Metric
from nnseg_ext.evaluation.statistics import ALL, case_table
from nnseg_ext.evaluation.tables import heading, scale
from nnseg_ext.reports.figures import panels, short

# Below this a density is a shape that the data do not support, so only the cases are drawn.
MIN_VIOLIN_CASES = 4
MAX_STRUCTURE_PANELS = 16


def overall_violins(board: Leaderboard) -> Figure:
    metrics = [metric for metric in board.metrics if metric in ("dice", "nsd", "hd95", board.metric)]
    figure, axes = panels(len(metrics), _columns(board), height=3.6)
    for panel, metric in zip(axes, metrics, strict=True):
        _violins(panel, board, ALL, metric)
        panel.set_title(heading(metric))
    return figure


def structure_violins(board: Leaderboard) -> Figure:
    """With very many structures, those on which the first method does worst."""
    means = board.structures.xs(board.methods[0], level="method")[f"{board.metric}_mean"].drop(ALL)
    hardest = means.sort_values(ascending=board.metric not in DISTANCES).index[:MAX_STRUCTURE_PANELS]
    names = [name for name in board.structure_names if name in hardest]
    figure, axes = panels(len(names), _columns(board), height=2.9)
    for panel, name in zip(axes, names, strict=True):
        _violins(panel, board, name, board.metric)
        panel.set_title(short(name))
    figure.supylabel(heading(board.metric), size="medium")
    return figure


def rank_stability(board: Leaderboard) -> Figure:
    figure, axes = panels(len(SCHEMES), _columns(board), height=3.2)
    count = len(board.methods)
    for panel, (scheme, ranking) in zip(axes, board.rankings.items(), strict=True):
        for index in range(count):
            ranks, times = np.unique(ranking.resampled[:, index], return_counts=True)
            areas = min(700, 12_000 / count**2) * times / times.sum()
            panel.scatter([index] * len(ranks), ranks, areas, color=colour(index), alpha=0.75, linewidths=0)
        panel.scatter(range(count), ranking.ranks, marker="x", color="black", s=22)
        panel.set(title=SCHEMES[scheme], ylim=(count + 0.6, 0.4), yticks=range(1, count + 1), ylabel="Rank")
        _name_methods(panel, board)
    return figure


def _columns(board: Leaderboard) -> int:
    return max(1, min(3, math.floor(16 / len(board.methods))))


def _name_methods(panel: Axes, board: Leaderboard) -> None:
    labels = [short(method) for method in board.methods]
    crowded = len(labels) * max(map(len, labels)) > 110 / _columns(board)
    panel.set_xticks(range(len(labels)), labels, rotation=30 * crowded, ha="right" if crowded else "center")
    panel.set_xlim(-0.6, len(labels) - 0.4)


def _violins(panel: Axes, board: Leaderboard, structure: str, metric: Metric) -> None:
    table = case_table(board.cases, structure, metric) * scale(metric)
    beaten = board.beaten_by_leader(metric, structure)
    for index, method in enumerate(board.methods):
        values = table[method].dropna().to_numpy()
        if len(values) >= MIN_VIOLIN_CASES and np.ptp(values) > 1e-6:
            panel.violinplot(values, [index], widths=0.8, showextrema=False)
            panel.collections[-1].set(facecolor=colour(index), alpha=0.3)
        jitter = np.random.default_rng(0).uniform(-0.15, 0.15, len(values))
        panel.plot(index + jitter, values, ".", color=colour(index), markersize=5 if len(values) < 50 else 2)
        if len(values):
            panel.plot([index - 0.25, index + 0.25], [np.median(values)] * 2, color="black", linewidth=1.2)
        if method in beaten:
            panel.text(
                index, 0.99, "*", transform=panel.get_xaxis_transform(), ha="center", va="top", size=15
            )
    panel.margins(y=0.12)
    if metric not in DISTANCES:
        panel.set_yticks(
            [
                tick
                for tick in panel.get_yticks()
                if max(0, panel.get_ylim()[0]) <= tick <= min(100, panel.get_ylim()[1])
            ]
        )
    _name_methods(panel, board)
