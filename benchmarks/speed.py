"""Time nnseg beside nnU-Net, as whole processes on the same input, and print the ratios.

    python benchmarks/speed.py OUT --scans DATA --names NAMES --model MODEL

DATA has `images` and `labels` at 512 x 512, and MODEL is from `nnseg run` on other such scans. Without them
it makes phantoms and trains on those. The same command resumes.
"""

import json
import re
import shutil
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import speed_inputs as inputs
import typer
from processes import Measured, measure

from nnseg_ext.data.artifacts import remembered
from nnseg_ext.data.names import Names
from nnseg_ext.data.volumes import read_label_values
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.evaluation.overlap import count_overlaps, mean_of_defined
from nnseg_ext.inference.folder import Trained, open_model
from nnseg_ext.networks.devices import choose_device
from nnseg_ext.planning.plans import ISOTROPIC, Plans
from nnseg_ext.training.timing import LocalHardware

DATASET = "Dataset001_Speed"
SIZES = {
    "full": ("spacing=1.5", "student.width=32", "student.patch=96,96,96"),
    "small": ("spacing=3", "student.width=16", "student.patch=48,64,64"),
}
# One layer of full-size tiles. With mirroring, a whole scan takes nnU-Net half an hour on two cores.
SLAB_MM = 144
Row = tuple[str, Measured, Measured | None, str]
"""The job, our run, nnU-Net's, and a remark."""


@dataclass
class Bench:
    out: Path
    data: Path
    names: Path
    model: Path
    device: str
    copies: int

    def once(self, key: str, run: Callable[[], Measured]) -> Measured:
        return remembered(self.out / "times" / key, None, run)

    def workspace(self, name: str) -> Workspace:
        """With nothing preprocessed yet, and the scans converted once for all."""
        workspace = Workspace(self.out / "raw", self.out / name / "preprocessed", self.out / name / "results")
        shutil.rmtree(self.out / name, ignore_errors=True)
        if not (workspace.raw / DATASET).exists():
            for kind in ("images", "labels"):
                for copy in range(self.copies):
                    self._link(self.out / kind, {f"{copy}{f.name}": f for f in (self.data / kind).iterdir()})
            files = (self.out / "images", "--labels", self.out / "labels", "--names", self.names, "--dense")
            measure("nnseg", "convert", *files, "--id", 1, "--name", "Speed", workspace=workspace)
        return workspace

    def planned(self, size: str) -> tuple[Measured, Workspace]:
        settings = [f"--set={each}" for each in (*SIZES[size], "student.batch=2", "student.mirror=true")]
        timed = self.once(
            f"plan {size}",
            lambda: measure(
                "nnseg", "plan", 1, *settings, "--device", self.device, workspace=self.workspace(size)
            ),
        )
        return timed, Workspace(
            self.out / "raw", self.out / size / "preprocessed", self.out / size / "results"
        )

    def plan(self) -> Iterator[Row]:
        ours, scans = self.planned("full")[0], len(list((self.out / "images").iterdir()))
        for title, planner in {"default": "ExperimentPlanner", "torch": "nnUNetPlanner_torchres"}.items():

            def run(planner: str = planner) -> Measured:
                options = ("-c", "3d_fullres", "-overwrite_target_spacing", 1.5, 1.5, 1.5, "-pl", planner)
                workspace = self.workspace(planner)
                return measure("nnUNetv2_plan_and_preprocess", "-d", 1, *options, workspace=workspace)

            yield f"plan, {scans} scans, {title} resampling", ours, self.once(planner, run), ""

    def train(self) -> Iterator[Row]:
        for size in SIZES:
            runs, workspace = [], self.planned(size)[1]
            for trainer in ("nnUNetTrainerGeneralist", "nnUNetTrainer"):
                command = (Path(__file__).with_name("training_steps.py"), DATASET, trainer, self.device)
                run = self.once(
                    f"{trainer} {size}", partial(measure, "python", *command, workspace=workspace)
                )
                runs.append((run.gigabytes, json.loads(re.findall(r"seconds: (.*)", run.output)[-1])))
            ours, theirs = (Measured(seconds[0], gigabytes, "") for gigabytes, seconds in runs)
            yield f"training step, {size}", ours, theirs, f"{1 - runs[0][1][1] / ours.seconds:.0%} on data"

    def cubic(self) -> Iterator[Row]:
        return self._stock_rows(cubic=True)

    def _stock_rows(self, cubic: bool) -> Iterator[Row]:
        stock = self.stock(self.trained.plans, self.classes, cubic, trained=True)
        for scans in ("scan", "folder"):
            ours, theirs = (self.predict(tool, stock, scans, cubic) for tool in ("nnseg", "nnU-Net"))
            pairs = self._results("nnU-Net", stock, scans), self._results("nnseg", stock, scans)
            agreement = f"agreement from {min(self._dice(*pairs)):.4f}"
            yield f"predict, small, {scans}, {_mode(cubic)}", ours, theirs, agreement

    def small(self) -> Iterator[Row]:
        yield from self._stock_rows(cubic=False)
        stock = self.stock(self.trained.plans, self.classes, False, trained=True)
        theirs, bare = (
            self.predict("nnU-Net", stock, "folder", False),
            self._results("nnU-Net", stock, "folder"),
        )
        ours, names = self.predict("nnseg", self.model, "folder", False), self.trained.names
        truth = [names.read_labels(file).voxels for file in sorted((self.data / "labels").iterdir())]
        own = [names.encode(each, "result") for each in self._results("nnseg", self.model, "folder")]
        dice = (100 * mean_of_defined(self._dice(truth, each)) for each in (own, bare))
        yield "whole model, small, folder", ours, theirs, "Dice {:.1f} against {:.1f}".format(*dice)

    @cached_property
    def full_plans(self) -> Plans:
        return Plans.read(self.planned("full")[1].preprocessed / DATASET)

    def _full_row(self, classes: int, scans: str, cubic: bool) -> Row:
        stock = self.stock(self.full_plans, classes, cubic)
        ours, theirs = (self.predict(tool, stock, scans, cubic) for tool in ("nnseg", "nnU-Net"))
        return f"predict, full, {classes} classes, {scans}, {_mode(cubic)}", ours, theirs, ""

    def slab(self) -> Iterator[Row]:
        yield self._full_row(self.classes, "slab", False)

    def full(self) -> Iterator[Row]:
        for job in ((2, "slab", False), (100, "slab", False), (self.classes, "slab", True)):
            yield self._full_row(*job)
        yield (row := self._full_row(self.classes, "scan", False))
        inputs.write_enlarged_model(self.model, enlarged := self.out / "enlarged", self.full_plans)
        yield "whole model, full, scan", self.predict("nnseg", enlarged, "scan", False), row[2], ""

    def memory(self) -> Iterator[Row]:
        for classes in (2, 100):
            ours = self.predict("nnseg", self.stock(self.trained.plans, classes, False), "long", False)
            yield f"predict, small, {classes} classes, 2000 slices", ours, None, ""

    def start(self) -> Iterator[Row]:
        for arguments, status in ((["--help"], 0), (["plan", "1", "--budget", "soon"], 1)):
            runs = [measure("nnseg", *arguments, status=status) for _ in range(5)]
            median = statistics.median(run.seconds for run in runs)
            yield f"nnseg {' '.join(arguments)}", Measured(median, runs[0].gigabytes, ""), None, ""

    @cached_property
    def trained(self) -> Trained:
        with open_model(self.model) as stored:
            return stored.trained

    @property
    def classes(self) -> int:
        return Names.read(self.names).ignore

    def stock(self, plans: Plans, classes: int, cubic: bool, trained: bool = False) -> Path:
        configuration = plans.configurations[ISOTROPIC]
        folder = self.out / "models" / f"{configuration.spacing[0]}mm-{classes}-{cubic}-{trained}"
        weights = (
            self.trained.weights(ISOTROPIC)[0] if trained else inputs.random_weights(configuration, classes)
        )
        inputs.write_stock_model(folder, plans, classes, weights, cubic)
        return folder

    def scans(self, kind: str) -> Path:
        folder, files = self.out / kind, sorted((self.data / "images").iterdir())
        cuts = {
            "slab": lambda count, mm: (np.arange(count)[-int(SLAB_MM / mm) :], mm),
            "long": lambda count, _: (np.arange(2000) // 5 % count, 0.5),
        }
        if kind not in cuts:
            chosen = files if kind == "folder" else files[:1]
            self._link(folder, {file.name.replace(".nii", "_0000.nii"): file for file in chosen})
        elif not (file := folder / "case_0000.nii.gz").exists():
            inputs.write_slices(files[0], file, cuts[kind])
        return folder

    def predict(self, tool: str, model: Path, kind: str, mirror: bool) -> Measured:
        scans, results = self.scans(kind), self._folder(tool, model, kind)
        command: list[object] = [
            "nnseg",
            "predict",
            model,
            scans,
            results,
            "--overwrite",
            "--device",
            self.device,
        ]
        command += [] if mirror else ["--no-tta"]
        if tool != "nnseg":
            # Its workers pay only where there is a next scan to prepare.
            workers = 1 if kind == "folder" else 0
            command = ["nnUNetv2_predict", "-i", scans, "-o", results, "-d", 1, "-c", ISOTROPIC, "-f", 0]
            command += ["-device", self.device, "-npp", workers, "-nps", workers]
            command += [] if mirror else ["--disable_tta"]
        workspace = Workspace.under(self.out / "models" / f"{model.name}.folders")
        self._link(workspace.results / DATASET, {f"nnUNetTrainer__nnUNetPlans__{ISOTROPIC}": model})
        return self.once(results.name, partial(measure, *map(str, command), workspace=workspace))

    def _folder(self, tool: str, model: Path, kind: str) -> Path:
        return self.out / "results" / f"{tool} {model.name} {kind}"

    def _results(self, tool: str, model: Path, kind: str) -> list[np.ndarray]:
        return [
            read_label_values(file).voxels for file in sorted(self._folder(tool, model, kind).glob("*.gz"))
        ]

    def _dice(self, references: list[np.ndarray], results: list[np.ndarray]) -> list[float]:
        """Each structure's mean over the scans, without those that neither side ever has."""
        cases = [count_overlaps(*pair, self.classes) for pair in zip(references, results, strict=True)]
        means = (mean_of_defined([case[label].dice for case in cases]) for label in range(1, self.classes))
        return [mean for mean in means if not np.isnan(mean)]

    def _link(self, folder: Path, files: dict[str, Path]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, file in files.items():
            if not (folder / name).exists():
                (folder / name).symlink_to(file.resolve())


def _mode(cubic: bool) -> str:
    return "default plans, mirrored" if cubic else "torch resampling"


def main(
    out: Path,
    scans: Path | None = None,
    names: Path | None = None,
    model: Path | None = None,
    jobs: str = "start,plan,train,small,cubic,slab,full,memory",
    copies: int = typer.Option(3, help="How often each scan is in the data set that is planned."),
    device: str | None = None,
) -> None:
    out, chosen = out.resolve(), choose_device(device)
    scans, model = scans or out / "phantoms", model or out / "model"
    names = names or scans / "names.json"
    if scans == out / "phantoms" and not names.exists():
        inputs.write_phantoms(scans)
    if model == out / "model" and not model.exists():
        files = (scans / "images", "--labels", scans / "labels", "--names", names, "--out", model)
        measure(
            "nnseg", "run", *files, "--budget", "45s", "--set=student.mirror=true", "--device", chosen.type
        )
    bench = Bench(out, scans, names, model, chosen.type, copies)
    print(f"On {LocalHardware(chosen).name}\n\n| Job | nnseg | nnU-Net | Times as fast | |\n{'| --- ' * 5}|")
    for job in jobs.split(","):
        for title, ours, theirs, remark in getattr(bench, job)():
            sides = [f"{run.seconds:.3g} s, {run.gigabytes:.1f} GB" if run else "" for run in (ours, theirs)]
            ratio = f"{theirs.seconds / ours.seconds:.1f}" if theirs else ""
            print(f"| {' | '.join([title, *sides, ratio, remark])} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
