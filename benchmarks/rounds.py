"""Compare going on from trained weights, with a third of the budget, with training anew.

    python benchmarks/rounds.py DATA neck-all OUT --labelled 10 --budget 6m
    python benchmarks/rounds.py DATA neck-all OUT --labelled 20 --budget 6m --without parotid --then 3

DATA is as for `accuracy.py`. A first model learns from `--labelled` scans. By default their number is then
doubled, and the split's other scans stay unlabelled. With `--without`, the first model lacks the structures
whose names hold that word, and `--then` other scans with all structures start from it. The same command
resumes.
"""

import json
import shutil
from pathlib import Path

import typer
from commands import nnseg
from splits import link

from nnseg_ext.planning.settings import parse_budget


def main(
    data: Path,
    split: str,
    out: Path,
    labelled: int = 10,
    budget: str = "6m",
    without: str | None = None,
    then: int = 3,
    only: str = typer.Option(
        "further,anew,brief", help="Which to train; brief is anew with a third of the budget."
    ),
) -> None:
    cases = json.loads((data / "splits.json").read_text())[split]
    source, scans, third = data / cases["data"], cases["labeled"], f"{parse_budget(budget) / 3:.0f}s"
    names = first_names = source / "labels.json"
    first, second, start = (scans, scans[:labelled]), (scans, scans[: 2 * labelled]), []
    if without:
        others = scans[labelled : labelled + then]
        first, second, start = (scans[:labelled],) * 2, (others,) * 2, ["--start-from", out / "first"]
        values = json.loads(names.read_text())
        dropped = [values.pop(name) for name in list(values) if without in name]
        out.mkdir(parents=True, exist_ok=True)
        (first_names := out / "first.json").write_text(json.dumps(values | {"background": dropped}))

    def run(model: str, own: tuple[list[str], ...], *options: object) -> None:
        images, labels = (
            link(source / kind, each, out / f"{model}_{kind}")
            for kind, each in zip(("images", "labels"), own, strict=True)
        )
        nnseg("run", images, "--labels", labels, "--dense", *options, "--out", out / model)

    if "further" in only:
        run("first", first, "--names", first_names, "--budget", budget)
        for ending in ("", ".work") if not without and not (out / "further").exists() else ():
            shutil.copytree(out / f"first{ending}", out / f"further{ending}", dirs_exist_ok=True)
        run("further", second, "--names", names, "--budget", third, *start)
    if "anew" in only:
        run("anew", second, "--names", names, "--budget", budget)
    if "brief" in only:
        run("brief", second, "--names", names, "--budget", third)

    if (out / "further").exists() and (out / "anew").exists():
        images, truth = (
            link(source / kind, cases["test"], out / f"test_{kind}") for kind in ("images", "labels")
        )
        models = [model for model in ("first", "further", "anew", "brief") if (out / model).exists()]
        results = [out / "predictions" / model for model in models]
        for folder in results:
            nnseg("predict", out / folder.name, images, folder)
        nnseg("evaluate", truth, *results, "--names", names, "--dense", "--out", out / "scores")


if __name__ == "__main__":
    typer.run(main)
