"""Dice against a simulated annotator's effort, for several ways to choose what to draw.

    python benchmarks/labelling.py DATA neck-all OUT --budget 10m --shares 0.05,0.1,0.2

DATA is as for `accuracy.py`, and the split's labels are hidden from all but the annotator. Each way asks for
the same share of all slices, and trains for the same time in all. The loop spends both in two rounds. The
last row is a plain U-Net on all labels. It writes `effort.csv` and `effort.png`. The same command resumes.
"""

import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import typer
from commands import PLAIN, Jobs, Settings, Timings, nnseg, train
from matplotlib.figure import Figure
from splits import Split, link

from nnseg_ext.data.files import staged
from nnseg_ext.data.locks import locked
from nnseg_ext.data.names import Names
from nnseg_ext.data.rounds import COLUMNS, DONE, TASKS
from nnseg_ext.data.sources import Sources
from nnseg_ext.data.tables import write_table
from nnseg_ext.data.volumes import Volume, image_files
from nnseg_ext.labelling.simulation import Effort, annotate, correct
from nnseg_ext.planning.settings import parse_budget

COSTS = {
    "slices": "Slices with a structure",
    "outline": "Outline drawn (m)",
    "corrected": "Outline drawn or corrected (m)",
}
ALL = "all labels, plain U-Net"


@dataclass
class Bench:
    split: Split
    seconds: float
    timings: Path | None
    settings: list[str]

    def train(self, sources: Sources, model: Path, seconds: float, *settings: str) -> None:
        train(sources, model, seconds, *settings, *self.settings, timings=self.timings)

    @cached_property
    def files(self) -> dict[str, Path]:
        return image_files(self.split.sources.label_folders[0])

    @cached_property
    def truth(self) -> dict[str, Volume]:
        return {case: Names.read(self.split.names).read_labels(file) for case, file in self.files.items()}

    def everything(self, count: int, out: Path) -> Effort:
        self.train(self.split.sources, out / "model", self.seconds, *PLAIN)
        return self._whole(list(self.files))

    def whole_scans(self, count: int, out: Path) -> Effort:
        cases = list(self.files)[: max(round(count / self.slices * len(self.files)), 1)]
        labels = link(self.split.sources.label_folders[0], cases, out / "labels")
        self.train(replace(self.split.sources, labels=labels), out / "model", self.seconds)
        return self._whole(cases)

    def even(self, count: int, out: Path) -> Effort:
        return self._round([out / "round1"], count, self.seconds)

    def random(self, count: int, out: Path) -> Effort:
        """Each slice goes through a random structure of a random scan, which a real choice could not know."""
        random, chosen = np.random.default_rng(0), set[tuple[str, int]]()
        for _ in range(100 * count):
            labels = self.truth[case := list(self.files)[random.integers(len(self.files))]]
            shown = (labels.voxels == random.integers(1, labels.voxels.max() + 1)).any(axis=(1, 2))
            if shown.any():
                chosen.add((case, labels.grid.slice_index(int(random.choice(np.flatnonzero(shown))))))
            if len(chosen) == count:
                break
        (out / "round1" / DONE).mkdir(parents=True, exist_ok=True)
        write_table(out / "round1" / TASKS, COLUMNS, ((case, "axial", at) for case, at in sorted(chosen)))
        return self._round([out / "round1"], count, self.seconds)

    def spread(self, count: int, out: Path) -> Effort:
        return self._two_rounds(count, out, "spread")

    def doubt(self, count: int, out: Path) -> Effort:
        return self._two_rounds(count, out, "doubt")

    @property
    def slices(self) -> int:
        return sum(len(labels.voxels) for labels in self.truth.values())

    def dice(self, out: Path) -> float:
        split = self.split
        nnseg("predict", out / "model", split.scans, out / "results")
        nnseg(
            "evaluate",
            split.truth,
            out / "results",
            "--names",
            split.names,
            "--dense",
            "--out",
            out / "scores",
        )
        return 100 * float(pd.read_csv(out / "scores/leaderboard.csv")["dice_mean"][0])

    def _two_rounds(self, count: int, out: Path, by: str) -> Effort:
        """Both choices go on from the same first round and model."""
        first = out.with_name(f"first-{count}")
        with locked(first, wait=True):
            effort = self._round([first / "round1"], count // 2, self.seconds / 2)
            if not out.exists():
                with staged(out) as draft:
                    for name in ("model", "model.work"):
                        shutil.copytree(first / name, draft / name, symlinks=True)
        rounds = [first / "round1", out / "round2"]
        return effort + self._round(rounds, count - count // 2, self.seconds / 2, by)

    def _round(self, rounds: list[Path], count: int, seconds: float, by: str | None = None) -> Effort:
        images, names, model = self.split.sources.images, self.split.names, rounds[-1].with_name("model")
        if not rounds[-1].exists():
            earlier = ["--model", model, "--labels", rounds[0], "--by", by] if by else []
            nnseg("suggest", images, "--names", names, "--count", count, *earlier, "--out", rounds[-1])
        effort = annotate(rounds[-1], self.files, Names.read(names))
        self.train(Sources(images, rounds, names), model, seconds)
        return effort

    def _whole(self, cases: list[str]) -> Effort:
        planes = (
            (plane, self.truth[case].grid.spacing[1:]) for case in cases for plane in self.truth[case].voxels
        )
        return sum((correct(0 * plane, plane, np.array(spacing))[1] for plane, spacing in planes), Effort())


WAYS = {
    "whole scans": Bench.whole_scans,
    "even spreading": Bench.even,
    "random through structures": Bench.random,
    "two rounds, spread": Bench.spread,
    "two rounds, by doubt": Bench.doubt,
}


def plot(table: pd.DataFrame, file: Path) -> None:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    for panel, (cost, title) in zip(figure.subplots(1, 3, sharey=True), COSTS.items(), strict=True):
        for way, own in table.groupby("way", sort=False):
            panel.plot(own[cost], own["dice"], "k*" if way == ALL else "o-", label=way, markersize=7)
        panel.set(xlabel=title, xlim=(0, None))
        panel.grid(alpha=0.3)
    figure.axes[0].set_ylabel("Dice (%)")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    figure.savefig(file, dpi=110)


def main(
    data: Path,
    split: str,
    out: Path,
    budget: str = "10m",
    shares: str = "0.05,0.1,0.2",
    trial: bool = typer.Option(False, help="Score held-out training patients, to choose settings on."),
    settings: Settings = None,
    timings: Timings = None,
    jobs: Jobs = 1,
) -> None:
    bench, rows = (
        Bench(Split.laid_out(data, split, out, trial), parse_budget(budget), timings, settings or []),
        [],
    )
    runs = [(way, WAYS[way], float(share)) for share in shares.split(",") for way in WAYS]

    def run(way: str, label: Callable[[Bench, int, Path], Effort], share: float) -> dict[str, object]:
        folder = out / f"{label.__name__}-{share:g}"
        effort = label(bench, round(share * bench.slices), folder)
        return {"way": way, "share": share, **vars(effort), "dice": bench.dice(folder)}

    with ThreadPoolExecutor(jobs) as pool:
        for row in pool.map(lambda own: run(*own), [*runs, (ALL, Bench.everything, 1)]):
            rows.append(row)
            pd.DataFrame(rows).round(2).to_csv(out / "effort.csv", index=False)
    plot(table := pd.DataFrame(rows), out / "effort.png")
    print(table.round(2).to_string(index=False))


if __name__ == "__main__":
    typer.run(main)
