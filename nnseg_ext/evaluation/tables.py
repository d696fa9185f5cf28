"""The leaderboard as text: for the terminal, the report, Markdown and LaTeX."""

import math
import re

import pandas as pd

from nnseg_ext.evaluation.leaderboard import Leaderboard
from nnseg_ext.evaluation.scores import DISTANCES, METRICS, Metric
from nnseg_ext.reports.page import Cell, Table

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}
_LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}


def heading(metric: Metric) -> str:
    return f"{METRICS[metric]} ({'mm' if metric in DISTANCES else '%'})"


def scale(metric: Metric) -> int:
    return 1 if metric in DISTANCES else 100


def number(value: float, metric: Metric) -> str:
    return "-" if math.isnan(value) else f"{value * scale(metric):.1f}"


def caption(board: Leaderboard) -> str:
    return (
        f"Mean ± SD over {int(board.table['cases'].max())} cases, ranked by {METRICS[board.metric]}. "
        "* Worse than the first method (Wilcoxon, Holm's correction, p < 0.05)."
    )


def overview(board: Leaderboard) -> Table:
    columns = [
        _column(board, board.table, metric, board.beaten_by_leader(metric)) for metric in board.metrics
    ]
    rows = [
        [Cell(str(rank)), Cell(method), *cells]
        for (method, rank), *cells in zip(board.table["mean_then_rank"].items(), *columns, strict=True)
    ]
    return Table(["Rank", "Method", *map(heading, board.metrics)], rows, text_columns=2)


def by_structure(board: Leaderboard, metric: Metric) -> Table:
    rows = [
        [Cell(name), *_column(board, board.structures.xs(name), metric, board.beaten_by_leader(metric, name))]
        for name in board.structure_names
    ]
    return Table([heading(metric), *board.methods], rows)


def _column(board: Leaderboard, summary: pd.DataFrame, metric: Metric, beaten: set[str]) -> list[Cell]:
    means, deviations = (summary.loc[board.methods, f"{metric}_{figure}"] for figure in ("mean", "sd"))
    best = means.min() if metric in DISTANCES else means.max()
    return [
        Cell(
            number(mean, metric)
            + ("" if math.isnan(deviation) else f" ± {number(deviation, metric)}")
            + ("*" if method in beaten else ""),
            best=len(means) > 1 and mean == best,
        )
        for method, mean, deviation in zip(board.methods, means, deviations, strict=True)
    ]


def to_markdown(table: Table, caption: str) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(text.split()))

    rows = [
        [f"**{escaped(cell.text)}**" if cell.best else escaped(cell.text) for cell in row]
        for row in table.rows
    ]
    rule = [":--" if index < table.text_columns else "--:" for index in range(len(table.header))]
    lines = [f"| {' | '.join(row)} |" for row in (list(map(escaped, table.header)), rule, *rows)]
    return "\n".join([*lines, "", escaped(caption), ""])


def to_latex(table: Table, caption: str) -> str:
    """Needs the booktabs package."""

    def escaped(text: str) -> str:
        return "".join(_LATEX.get(character, character) for character in " ".join(text.split()))

    rows = [
        [rf"\textbf{{{escaped(c.text)}}}" if c.best else escaped(c.text) for c in row] for row in table.rows
    ]
    header, *body = (" & ".join(row) + r" \\" for row in (list(map(escaped, table.header)), *rows))
    alignment = "l" * table.text_columns + "r" * (len(table.header) - table.text_columns)
    start = [
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{escaped(caption)}}}",
        rf"\begin{{tabular}}{{{alignment}}}",
    ]
    return "\n".join(
        [
            *start,
            r"\toprule",
            header,
            r"\midrule",
            *body,
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
            "",
        ]
    )
