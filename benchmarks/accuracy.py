"""Train on one split with the `nnseg` command, and score the teacher, the student and the final model.

    python benchmarks/accuracy.py DATA abdomen-few OUT --budget 45m --test-set abdomen_fullres

DATA holds `splits.json`, as {SPLIT: {"data": SET, "labeled": [...], "unlabeled": [...], "test": [...]}}, and
for each SET the folders `images` and `labels` and a names file `labels.json`. A sparse split also has
"keep_every_nth_axial_slice" and "first_kept_slice". The same command resumes.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from nnseg_ext.data.volumes import read_label_values, write_volume

BASELINE = ("method=supervised", "atlas=false")
STAGES = {"teacher": "*SwinTeacher*", "student": "*Student*", "generalist": "*Generalist*"}


def nnseg(*arguments: object) -> None:
    started = time.monotonic()
    subprocess.run([Path(sys.executable).with_name("nnseg"), *map(str, arguments)], check=True)
    print(f"nnseg {arguments[0]} took {time.monotonic() - started:.0f} s", flush=True)


def link(source: Path, cases: list[str], target: Path) -> Path:
    if not target.exists():
        target.mkdir(parents=True)
        for case in cases:
            (target / f"{case}.nii.gz").symlink_to(source.resolve() / f"{case}.nii.gz")
    return target


def thin(source: Path, first: int, every: int, target: Path) -> Path:
    """Zeros on all other slices, as an annotator would leave them."""
    for file in source.iterdir():
        if not (target / file.name).exists():
            labels = read_label_values(file)
            kept = [labels.grid.slice_index(index) for index in range(first, len(labels.voxels), every)]
            values = np.zeros_like(labels.voxels)
            values[kept] = labels.voxels[kept]
            write_volume(target / file.name, values, labels.grid)
    return target


def stage_folders(model: Path) -> dict[str, Path]:
    results = Path(f"{model}.work") / "nnUNet_results"
    stages = {stage: folder for stage, pattern in STAGES.items() for folder in results.glob(f"*/{pattern}")}
    return stages | {"final": model}


def main(
    data: Path,
    split: str,
    out: Path,
    budget: str = "60m",
    test_set: str | None = None,
    baseline: bool = typer.Option(False, help="Give the whole budget to one U-Net on the labels alone."),
    settings: Annotated[list[str] | None, typer.Option("--set", help="As for `nnseg run`.")] = None,
    seeds: Annotated[list[int] | None, typer.Option("--seed", help="Repeat it to average runs.")] = None,
) -> None:
    cases = json.loads((data / "splits.json").read_text())[split]
    training, testing = data / cases["data"], data / (test_set or cases["data"])
    names = ["--names", training / "labels.json"]
    images, labels = (link(training / kind, cases["labeled"], out / kind) for kind in ("images", "labels"))
    options = [*names, "--budget", budget]
    options += [f"--set={each}" for each in (*(BASELINE if baseline else ()), *(settings or ()))]
    if every := cases.get("keep_every_nth_axial_slice"):
        labels = thin(labels, cases["first_kept_slice"], every, out / "sparse")
        options.append("--sparse")
    if cases.get("unlabeled") and not baseline:
        options += ["--unlabeled", link(training / "images", cases["unlabeled"], out / "unlabeled")]
    scans, truth = (
        link(testing / kind, cases["test"], out / f"test_{kind}") for kind in ("images", "labels")
    )

    predictions = []
    runs = {f"_seed{seed}": [f"--set=seed={seed}"] for seed in seeds or ()} or {"": []}
    for ending, seeded in runs.items():
        model = out / f"model{ending}"
        nnseg("run", images, "--labels", labels, *options, *seeded, "--out", model)
        for stage, folder in stage_folders(model).items():
            predictions.append(out / f"{stage}{ending}")
            nnseg("predict", folder, scans, predictions[-1], "--overwrite")
    nnseg("evaluate", truth, *predictions, *names, "--images", scans, "--out", out / "scores")


if __name__ == "__main__":
    typer.run(main)
