"""Train on one split with the `nnseg` command, and score the teacher, the student and the final model.

    python benchmarks/accuracy.py DATA abdomen-few OUT --budget 45m --test-set abdomen_fullres

DATA holds `splits.json`, as {SPLIT: {"data": SET, "labeled": [...], "unlabeled": [...], "test": [...]}}, and
for each SET the folders `images` and `labels` and a names file `labels.json`. The same command resumes.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import typer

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


def main(data: Path, split: str, out: Path, budget: str = "45m", test_set: str | None = None) -> None:
    cases = json.loads((data / "splits.json").read_text())[split]
    if "keep_every_nth_axial_slice" in cases:
        raise typer.BadParameter("this script takes splits of whole scans only.")
    training, testing = data / cases["data"], data / (test_set or cases["data"])
    names = ["--names", training / "labels.json"]
    images, labels = (link(training / kind, cases["labeled"], out / kind) for kind in ("images", "labels"))
    options = [*names, "--budget", budget, "--out", out / "model"]
    if cases.get("unlabeled"):
        options += ["--unlabeled", link(training / "images", cases["unlabeled"], out / "unlabeled")]
    nnseg("run", images, "--labels", labels, *options)

    scans, truth = (
        link(testing / kind, cases["test"], out / f"test_{kind}") for kind in ("images", "labels")
    )
    results = out / "model.work" / "nnUNet_results"
    models = {stage: folder for stage, pattern in STAGES.items() for folder in results.glob(f"*/{pattern}")}
    models["final"] = out / "model"
    for stage, model in models.items():
        nnseg("predict", model, scans, out / stage, "--overwrite")
    nnseg(
        "evaluate",
        truth,
        *(out / stage for stage in models),
        *names,
        "--images",
        scans,
        "--out",
        out / "scores",
    )


if __name__ == "__main__":
    typer.run(main)
