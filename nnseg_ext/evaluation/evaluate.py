"""`nnseg evaluate`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd

from nnseg_ext.data.labels import label_files
from nnseg_ext.data.outputs import Output, output_folder
from nnseg_ext.data.tables import table_text
from nnseg_ext.errors import InputError, Problems
from nnseg_ext.evaluation import tables
from nnseg_ext.evaluation.examples import Example, make_examples
from nnseg_ext.evaluation.leaderboard import Leaderboard
from nnseg_ext.evaluation.references import References
from nnseg_ext.evaluation.report import write_report
from nnseg_ext.evaluation.runs import Run, find_runs
from nnseg_ext.evaluation.scores import Metric, score_case
from nnseg_ext.evaluation.tolerances import tolerances
from nnseg_ext.geometry.grid import axis_directions
from nnseg_ext.progress import map_cases, print_table

log = logging.getLogger(__name__)

CASES, LEADERBOARD, REPORT = "cases.csv", "leaderboard.csv", "report.html"
COMPARISONS, STRUCTURES = "comparisons.csv", "structures.csv"
PAPER_TABLES = {"leaderboard.md": tables.to_markdown, "leaderboard.tex": tables.to_latex}
FILES = (CASES, LEADERBOARD, REPORT, COMPARISONS, STRUCTURES, *PAPER_TABLES)


def evaluate(
    reference: str | Path,
    predictions: Sequence[str | Path] | str | Path,
    out: str | Path,
    names: str | Path | None = None,
    *,
    sparse: bool | None = None,
    slices: str | Path | None = None,
    cases: str | Path | None = None,
    images: str | Path | None = None,
    rank_by: Metric = "dice",
    tolerance_mm: Mapping[str, float] | None = None,
    orientation: str | None = None,
    report: Callable[[Path, Leaderboard, Mapping[str, float], list[Example]], None] = write_report,
    command: str = "evaluate",
) -> Leaderboard:
    """Score each folder of predictions against the references, and write tables and a report to `out`.

    Args:
        reference: The reference labels, in any label format.
        predictions: One folder for each method.
        out: The folder for the tables and the report.
        names: A names file. By default the references' own names or values.
        sparse: Whether a reference's axial slice with nothing drawn was not annotated. None: ask if in doubt.
        slices: A JSON file with the annotated slices of some cases.
        cases: A table of patients, and of structures that a case did not annotate or does not have.
        images: The scans, for pictures and for DICOM labels.
        rank_by: The score that orders the methods.
        tolerance_mm: NSD's tolerance for some structures.
        orientation: Where the stored axes point, such as `LPS`, in files whose header does not say.
        report: Writes the report, in place of the usual one.
        command: Only files that the same one left in `out` are replaced.

    Returns:
        Every score, summary, test and rank.

    Raises:
        InputError: Files cannot be used, or something is in the way in `out`. The message names each one.
    """
    reference, out = Path(reference), Path(out)
    methods = list(map(Path, [predictions] if isinstance(predictions, str | Path) else predictions))
    names, slices, cases, images = (Path(each) if each else None for each in (names, slices, cases, images))
    if orientation:
        axis_directions(orientation)
    # An evaluation that has no receipts, such as one copied without them, is set aside.
    receipt = Output(out, command, receipts=out).receipt(LEADERBOARD)
    unsigned = receipt.file.exists() and not receipt.signed()
    # The receipts lie beside the tables, so that a script can read each entry of the folder as a file.
    with output_folder(out, command, keeps_others=unsigned, receipts=out) as output:
        problems, earlier = Problems(), output.receipt(CASES).facts().get("numbers", {})
        references = References.find(
            reference, problems, names, sparse, slices, cases, images, orientation, earlier
        )
        runs = find_runs(methods, references, problems)
        problems.report_skipped()
        read = [
            *references.files,
            *(file for run in runs for each in run.files.values() for file in label_files(each)),
        ]
        replace(output, inputs=frozenset(file.resolve() for file in read)).check(
            FILES, "Choose another --out."
        )
        allowed = tolerances(references.names, tolerance_mm or {})

        board = Leaderboard.of(score_runs(references, runs, allowed), rank_by, references.patients())
        examples = make_examples(board, references, runs) if images else []
        numbers = {
            references.partners[own.name].key: case
            for case, own in references.cases.items()
            if case != own.name
        }
        _write_tables(output, board, earlier | numbers)
        with output.writing(REPORT) as draft:
            report(draft, board, allowed, examples)
    for caution in board.cautions():
        log.warning(caution)
    log.info(f"The report is {out / REPORT}")
    return board


def _write_tables(output: Output, board: Leaderboard, numbers: Mapping[str, str]) -> None:
    """The receipts keep the cases' `numbers` for the next evaluation."""
    frames = {
        LEADERBOARD: board.table.reset_index(),
        CASES: board.scores,
        COMPARISONS: board.comparisons,
        STRUCTURES: board.structures.reset_index(),
    }
    shown = {
        tables.caption(board): tables.overview(board),
        "By structure.": tables.by_structure(board, board.metric),
    }
    texts = {
        name: table_text(list(frame.columns), frame.itertuples(index=False)) for name, frame in frames.items()
    }
    for name, convert in PAPER_TABLES.items():
        texts[name] = "\n".join(convert(table, caption) for caption, table in shown.items())
    for name, text in texts.items():
        with output.writing(name, numbers=numbers) as draft:
            draft.write_bytes(text.encode())
    for title, table in shown.items():
        print_table(title, table.header, ([cell.text for cell in row] for row in table.rows))


def score_runs(references: References, runs: Sequence[Run], allowed: Mapping[str, float]) -> pd.DataFrame:
    """One row for each run, case and structure. A worker holds one reference and one prediction."""
    problems = Problems()
    notices: set[str] = set()

    def score(case: str) -> list[dict[str, Any]]:
        rows = []
        with problems.caught():
            reference = references.read(case)
            notices.update(f"References: {notice}." for notice in reference.notices)
            wanted = {name: mm for name, mm in allowed.items() if name not in reference.not_annotated}
            for run in runs:
                with problems.caught():
                    prediction = None
                    if case in run.files:
                        prediction = references.read_prediction(run.files[case], case, reference.volume.grid)
                        notices.update(f"{run.method}: {notice}." for notice in prediction.notices)
                    rows += [
                        {"method": run.method, "case": case, **asdict(each), "seed": run.seed}
                        for each in score_case(reference, prediction, references.names, wanted)
                    ]
        return rows

    rows = [row for case in map_cases(score, list(references.cases), "Scoring") for row in case]
    for notice in sorted(notices):
        log.warning(notice)
    problems.raise_any()
    if not rows:
        raise InputError("Every structure is marked as not annotated in every case.")
    return pd.DataFrame(rows)
