"""`nnseg evaluate`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from nnseg_ext.data.files import staged, write_table
from nnseg_ext.errors import InputError, Problems
from nnseg_ext.evaluation import tables
from nnseg_ext.evaluation.examples import find_images, make_examples
from nnseg_ext.evaluation.inputs import References, Run, find_runs
from nnseg_ext.evaluation.leaderboard import Leaderboard
from nnseg_ext.evaluation.report import write_report
from nnseg_ext.evaluation.scores import Metric, score_case
from nnseg_ext.evaluation.tolerances import tolerances
from nnseg_ext.progress import map_cases, print_table

log = logging.getLogger(__name__)

CASES, LEADERBOARD, REPORT = "cases.csv", "leaderboard.csv", "report.html"


def evaluate(
    reference: Path,
    predictions: Sequence[Path],
    out: Path,
    names: Path | None = None,
    *,
    sparse: bool | None = None,
    slices: Path | None = None,
    cases: Path | None = None,
    images: Path | None = None,
    rank_by: Metric = "dice",
    tolerance_mm: Mapping[str, float] | None = None,
) -> Leaderboard:
    """Score each folder of predictions against the references, and write tables and a report to `out`."""
    if not (out / LEADERBOARD).exists() and (
        taken := [name for name in (CASES, REPORT) if (out / name).exists()]
    ):
        raise InputError(f"{out / taken[0]} is not from an earlier evaluation. Choose another --out.")
    references = References.find(reference, names, sparse, slices, cases)
    runs = find_runs(predictions, references)
    scans = find_images(images, references) if images else None
    allowed = tolerances(references.names, tolerance_mm or {})

    board = Leaderboard.of(score_runs(references, runs, allowed), rank_by)
    examples = make_examples(board, references, runs, scans) if scans else []
    write_table(out / LEADERBOARD, board.table.reset_index())
    write_table(out / CASES, board.scores)
    write_table(out / "structures.csv", board.structures.reset_index())
    write_table(out / "comparisons.csv", board.comparisons)
    shown = {
        tables.caption(board): tables.overview(board),
        "By structure.": tables.by_structure(board, rank_by),
    }
    for ending, convert in ((".md", tables.to_markdown), (".tex", tables.to_latex)):
        with staged(out / f"leaderboard{ending}") as draft:
            draft.write_text("\n".join(convert(table, caption) for caption, table in shown.items()), "utf-8")
    write_report(out / REPORT, board, allowed, examples)

    for title, table in shown.items():
        print_table(title, table.header, ([cell.text for cell in row] for row in table.rows))
    for caution in board.cautions():
        log.warning(caution)
    log.info(f"The report is {out / REPORT}")
    return board


def score_runs(references: References, runs: Sequence[Run], allowed: Mapping[str, float]) -> pd.DataFrame:
    """One row for each run, case and structure. A worker holds one reference and one prediction."""
    problems = Problems()

    def score(case: str) -> list[dict[str, Any]]:
        rows = []
        wanted = {
            name: mm for name, mm in allowed.items() if name not in references.not_annotated.get(case, ())
        }
        with problems.caught():
            truth = references.read(case)
            for run in runs:
                with problems.caught():
                    guess = (
                        references.read_prediction(run.files[case], truth.grid) if case in run.files else None
                    )
                    rows += [
                        {"method": run.method, "case": case, **asdict(each), "seed": run.seed}
                        for each in score_case(truth, guess, references.names, wanted)
                    ]
        return rows

    rows = [row for case in map_cases(score, list(references.files), "Scoring") for row in case]
    problems.raise_any()
    if not rows:
        raise InputError("Every structure is marked as not annotated in every case.")
    return pd.DataFrame(rows)
