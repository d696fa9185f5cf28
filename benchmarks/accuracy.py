"""Train the default pipeline and its baselines on each split at equal time, and print one table.

    python benchmarks/accuracy.py DATA OUT --budget 10m

DATA holds `splits.json`, which `splits.py` describes. Each run gets the same `--budget`. The table has each
baseline's paired difference from the default, with its 95% interval over patients. The same command resumes.
"""

import json
from pathlib import Path
from typing import Annotated

import pandas as pd
import typer
from commands import PLAIN, nnseg, train
from scipy import stats
from splits import Split

from nnseg_ext.planning.settings import parse_budget

METHODS = {"default": (), "plain": PLAIN, "nnunet": ("--set=method=nnunet", "--set=atlas=false")}


def row(name: str, scores: pd.DataFrame, seconds: dict[str, float]) -> list[str]:
    """`scores` is the `cases.csv` of `nnseg evaluate`."""
    by_case, by_structure = (
        100 * scores.pivot_table("dice", each, "method") for each in ("case", "structure")
    )
    cells = [name]
    for method, taken in seconds.items():
        cells.append(f"{by_case[method].mean():.1f} in {taken:.0f} s")
        if method != "default" and "default" in seconds:
            gains, worst = (
                by_case["default"] - by_case[method],
                by_structure["default"] - by_structure[method],
            )
            low, high = stats.ttest_1samp(gains, 0).confidence_interval()
            cells += [
                f"{gains.mean():+.1f} ({low:+.1f} to {high:+.1f})",
                f"{worst.idxmin()} {worst.min():+.1f}",
            ]
    return cells


def main(
    data: Path,
    out: Path,
    budget: str = "10m",
    splits: str | None = typer.Option(None, help="Such as neck-few,mr-few. By default all."),
    methods: str = ",".join(METHODS),
    trial: bool = typer.Option(False, help="Score held-out training patients, to choose settings on."),
    settings: Annotated[list[str] | None, typer.Option("--set", help="As for `nnseg run`.")] = None,
) -> None:
    known = [name for name, own in json.loads((data / "splits.json").read_text()).items() if "labeled" in own]
    rows = []
    for name in splits.split(",") if splits else known:
        split, seconds = Split.laid_out(data, name, folder := out / name, trial), {}
        for method in methods.split(","):
            model, own = folder / "models" / method, (f"--set={each}" for each in settings or ())
            seconds[method] = train(split.sources, model, parse_budget(budget), *METHODS[method], *own)
            nnseg("predict", model, split.scans, folder / method)
        results = (folder / method for method in seconds)
        nnseg(
            "evaluate", split.truth, *results, "--names", split.names, "--dense", "--out", folder / "scores"
        )
        rows.append(row(name, pd.read_csv(folder / "scores/cases.csv"), seconds))
    print("\n".join(f"| {' | '.join(cells)} |" for cells in rows))


if __name__ == "__main__":
    typer.run(main)
