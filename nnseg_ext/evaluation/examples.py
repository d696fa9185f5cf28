"""Pictures of each method's worst and median case."""

from dataclasses import dataclass

import numpy as np

from nnseg_ext.data.volumes import read_scan
from nnseg_ext.errors import InputError
from nnseg_ext.evaluation.leaderboard import Leaderboard
from nnseg_ext.evaluation.references import References
from nnseg_ext.evaluation.runs import Run
from nnseg_ext.evaluation.scores import DISTANCES, METRICS
from nnseg_ext.evaluation.statistics import ALL, case_table, per_case
from nnseg_ext.evaluation.tables import number
from nnseg_ext.geometry.components import busiest_point
from nnseg_ext.progress import map_cases
from nnseg_ext.reports import planes, turntable
from nnseg_ext.reports.page import picture_source

# The palette of Okabe and Ito, which stays distinct with colour blindness.
OUTCOMES = {
    "True positive": "#009e73",
    "False positive": "#d55e00",
    "False negative": "#56b4e9",
    "Wrong structure": "#f0e442",
    "Not annotated": "#9b7fc4",
}
TRUE, FALSE_POSITIVE, FALSE_NEGATIVE, CONFUSED, UNANNOTATED = range(1, 6)


@dataclass(frozen=True)
class Example:
    title: str
    caption: str
    planes: list[str]
    turntable: list[str]


def outcomes(truth: np.ndarray, guess: np.ndarray, ignore: int, unscored: list[int]) -> np.ndarray:
    """Each voxel's entry in `OUTCOMES`, counted from 1, or 0 where both say background."""
    size = ignore + 1
    reference, prediction = np.indices((size, size))
    reference[np.isin(reference, unscored)] = 0
    table = np.select(
        [
            (reference == ignore) | np.isin(prediction, unscored) & (reference == 0),
            reference + prediction == 0,
            reference == prediction,
            reference == 0,
            prediction == 0,
        ],
        [UNANNOTATED, 0, TRUE, FALSE_POSITIVE, FALSE_NEGATIVE],
        CONFUSED,
    ).astype(np.uint8)
    return np.stack([table[planes] for planes in zip(truth, guess, strict=True)])


def make_examples(board: Leaderboard, references: References, runs: list[Run]) -> list[Example]:
    table, chosen = case_table(per_case(board.scores), ALL, board.metric), []
    for method in board.methods:
        ordered = table[method].dropna().sort_values(ascending=board.metric not in DISTANCES)
        run = next(run for run in runs if run.method == method)
        if len(ordered):
            picks = {ordered.index[len(ordered) // 2]: "median", ordered.index[0]: "worst"}
            chosen += [(run, case, kind) for case, kind in reversed(picks.items())]
    return map_cases(lambda pick: _draw(board, references, *pick), chosen, "Pictures")


def _draw(board: Leaderboard, references: References, run: Run, case: str, kind: str) -> Example:
    names, reference, image = references.names, references.read(case), references.cases[case].scan
    assert image is not None
    scan, truth, file = (
        read_scan([image], references.orientation),
        reference.volume.voxels,
        run.files.get(case),
    )
    if reason := reference.volume.grid.laid_on(scan.grid).mismatch(scan.grid):
        raise InputError(f"{image}: not on its reference's grid: {reason}.")
    guess = (
        references.read_prediction(file, case, reference.volume.grid).volume.voxels
        if file
        else np.zeros_like(truth)
    )
    unscored = [names.classes[name] for name in reference.not_annotated]
    shown = outcomes(truth, guess, names.ignore, unscored)

    scores = per_case(board.scores).xs((run.method, case), level=("method", "case"))
    worst = scores["dice"].drop(ALL).idxmin()
    label = names.classes[worst]
    errors = ((truth == label) != (guess == label)) & (truth != names.ignore)
    point = busiest_point(errors if errors.any() else truth == label)
    views = planes.three_planes(scan, shown, list(OUTCOMES.values()), point)
    # In 3D, only what was predicted there marks the unannotated part.
    solid = np.where((shown == UNANNOTATED) & (guess == 0), 0, shown)
    frames = turntable.render(solid, scan.grid.spacing, list(OUTCOMES.values()))
    mean = number(scores.loc[ALL, board.metric], board.metric)
    return Example(
        title=f"{run.method}: {kind} case, {case}" + (f" ({run.seed})" if run.seed else ""),
        caption=f"Mean {METRICS[board.metric]} {mean}. The planes cut the largest error of {worst}, "
        f"its weakest structure (Dice {number(scores.loc[worst, 'dice'], 'dice')}).",
        planes=[picture_source(view) for view in views],
        turntable=[picture_source(frame) for frame in frames],
    )
