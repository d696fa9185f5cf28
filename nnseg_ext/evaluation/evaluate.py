"""`nnseg evaluate`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from nnseg_ext.data.files import staged
from nnseg_ext.data.tables import write_table
from nnseg_ext.errors import InputError, Problems
from nnseg_ext.evaluation import tables
from nnseg_ext.evaluation.examples import Example, make_examples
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
    report: Callable[[Path, Leaderboard, Mapping[str, float], list[Example]], None] = write_report,
) -> Leaderboard:
    """Score each folder of predictions against the references, and write tables and a report to `out`."""
    if not (out / LEADERBOARD).exists() and (
        taken := [name for name in (CASES, REPORT) if (out / name).exists()]
    ):
        raise InputError(f"{out / taken[0]} is not from an earlier evaluation. Choose another --out.")
    references = References.find(reference, names, sparse, slices, cases, images)
    runs = find_runs(predictions, references)
    allowed = tolerances(references.names, tolerance_mm or {})

    board = Leaderboard.of(score_runs(references, runs, allowed), rank_by)
    examples = make_examples(board, references, runs) if images else []
    files = {
        LEADERBOARD: board.table.reset_index(),
        CASES: board.scores,
        "comparisons.csv": board.comparisons,
    }
    for name, frame in (files | {"structures.csv": board.structures.reset_index()}).items():
        write_table(out / name, list(frame.columns), frame.itertuples(index=False))
    shown = {
        tables.caption(board): tables.overview(board),
        "By structure.": tables.by_structure(board, rank_by),
    }
    for ending, convert in ((".md", tables.to_markdown), (".tex", tables.to_latex)):
        with staged(out / f"leaderboard{ending}") as draft:
            draft.write_text("\n".join(convert(table, caption) for caption, table in shown.items()), "utf-8")

    for title, table in shown.items():
        print_table(title, table.header, ([cell.text for cell in row] for row in table.rows))
    report(out / REPORT, board, allowed, examples)
    for caution in board.cautions():
        log.warning(caution)
    log.info(f"The report is {out / REPORT}")
    return board


def score_runs(references: References, runs: Sequence[Run], allowed: Mapping[str, float]) -> pd.DataFrame:
    """One row for each run, case and structure. A worker holds one reference and one prediction."""
    problems = Problems()
    notices: set[str] = set()

    def score(case: str) -> list[dict[str, Any]]:
        rows = []
        with problems.caught():
            reference = references.read(case)
            truth = reference.volume
            notices.update(f"References: {notice}." for notice in reference.notices)
            wanted = {name: mm for name, mm in allowed.items() if name not in reference.not_annotated}
            for run in runs:
                with problems.caught():
                    guess = None
                    if case in run.files:
                        prediction = references.read_prediction(run.files[case], case, truth.grid)
                        notices.update(f"{run.method}: {notice}." for notice in prediction.notices)
                        guess = prediction.volume.voxels
                    rows += [
                        {"method": run.method, "case": case, **asdict(each), "seed": run.seed}
                        for each in score_case(truth, guess, references.names, wanted)
                    ]
        return rows

    rows = [row for case in map_cases(score, list(references.cases), "Scoring") for row in case]
    for notice in sorted(notices):
        log.warning(notice)
    problems.raise_any()
    if not rows:
        raise InputError("Every structure is marked as not annotated in every case.")
    return pd.DataFrame(rows)
