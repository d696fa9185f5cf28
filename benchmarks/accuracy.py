"""Train the default pipeline and its baselines on each split at equal time, and print one table.

    python benchmarks/accuracy.py DATA OUT --budget 10m

DATA holds `splits.json`, which `splits.py` describes. Each run gets the same `--budget`. The table has each
baseline's paired difference from the default, with its 95% bootstrap interval over patients, and the
structure on which the default does worst. The same command resumes.
"""

import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from commands import PLAIN, Jobs, Settings, Timings, nnseg, train
from splits import Split

from nnseg_ext.evaluation.statistics import ALPHA, resamples
from nnseg_ext.planning.settings import parse_budget

METHODS = {"default": (), "plain": PLAIN, "nnunet": ("method=nnunet", "atlas=false")}


def row(name: str, scores: pd.DataFrame, seconds: Mapping[str, float]) -> list[str]:
    """`scores` is the `cases.csv` of `nnseg evaluate`. `seconds` is empty where the times say nothing."""
    by_case, by_structure = (
        100 * scores.pivot_table("dice", each, "method", sort=False) for each in ("case", "structure")
    )
    cells = [name]
    for method in (each for each in METHODS if each in by_case):
        cells.append(f"{by_case[method].mean():.1f}" + (f" in {seconds[method]:.0f} s" if seconds else ""))
        if method != "default" and "default" in by_case:
            gains, worst = (own["default"] - own[method] for own in (by_case, by_structure))
            means = gains.to_numpy()[resamples(len(gains))].mean(axis=1)
            low, high = np.quantile(means, [ALPHA / 2, 1 - ALPHA / 2])
            cells += [
                f"{gains.mean():+.1f} ({low:+.1f} to {high:+.1f})",
                f"{worst.idxmin()} {worst.min():+.1f}",
            ]
    return cells


def main(
    data: Path,
    out: Path,
    budget: Annotated[
        list[str] | None, typer.Option(help="By default 10m. One such as abdomen=20m is for those splits.")
    ] = None,
    splits: str | None = typer.Option(None, help="Such as neck-few,mr-few. By default all."),
    methods: str = ",".join(METHODS),
    trial: bool = typer.Option(False, help="Score held-out training patients, to choose settings on."),
    settings: Settings = None,
    timings: Timings = None,
    jobs: Jobs = 1,
) -> None:
    known = [name for name, own in json.loads((data / "splits.json").read_text()).items() if "labeled" in own]
    laid_out = {
        name: Split.laid_out(data, name, out / name, trial)
        for name in (splits.split(",") if splits else known)
    }
    budgets = {"": "10m"} | dict(each.rpartition("=")[::2] for each in budget or ())

    def run(name: str, method: str) -> float:
        split, model = laid_out[name], out / name / "models" / method
        seconds = parse_budget(budgets[max(filter(name.startswith, budgets), key=len)])
        taken = train(split.sources, model, seconds, *METHODS[method], *settings or (), timings=timings)
        nnseg("predict", model, split.scans, out / name / method)
        return taken

    rows = []
    with ThreadPoolExecutor(jobs) as pool:
        runs = {name: {own: pool.submit(run, name, own) for own in methods.split(",")} for name in laid_out}
        for name, split in laid_out.items():
            seconds, scores = (
                {method: own.result() for method, own in runs[name].items()},
                out / name / "scores",
            )
            results = (out / name / method for method in seconds)
            nnseg("evaluate", split.truth, *results, "--names", split.names, "--dense", "--out", scores)
            rows.append(row(name, pd.read_csv(scores / "cases.csv"), {} if timings else seconds))
            (out / "table.md").write_text("".join(f"| {' | '.join(cells)} |\n" for cells in rows))
    print((out / "table.md").read_text())


if __name__ == "__main__":
    typer.run(main)
