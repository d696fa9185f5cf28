"""`nnseg study`."""

import logging
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nnseg_ext.data.artifacts import Key, remembered
from nnseg_ext.data.dataset import Dataset
from nnseg_ext.data.files import read_json, visible_entries, write_json
from nnseg_ext.data.locks import locked
from nnseg_ext.data.outputs import Output
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.errors import InputError
from nnseg_ext.evaluation.evaluate import evaluate
from nnseg_ext.evaluation.leaderboard import Leaderboard
from nnseg_ext.inference.folder import open_model
from nnseg_ext.inference.predict import predict
from nnseg_ext.networks.build import build_network
from nnseg_ext.networks.devices import choose_device
from nnseg_ext.pipeline.jobs import Engine, Job
from nnseg_ext.pipeline.stage_jobs import stage_jobs
from nnseg_ext.pipeline.train import write_model
from nnseg_ext.planning.hardware import Hardware, local_hardware
from nnseg_ext.planning.plan import write_plans
from nnseg_ext.planning.plans import LOCATOR, TEACHER
from nnseg_ext.planning.settings import format_duration
from nnseg_ext.progress import print_table, track
from nnseg_ext.study.cohorts import Cohorts
from nnseg_ext.study.report import Costs, write_study_report
from nnseg_ext.study.runs import RunPlanner, StudyRun
from nnseg_ext.study.spec import Spec

log = logging.getLogger(__name__)

MARKER = "study.json"


def study(
    spec: Spec,
    out: Path,
    engine: Engine | None = None,
    dry_run: bool = False,
    workspace: Workspace | None = None,
    hardware: Hardware | None = None,
) -> Leaderboard | None:
    """StudyRun methods x label counts x seeds x folds, and score them. The same call resumes.

    Args:
        spec: From `read_spec`.
        out: The folder for the work, the models, the tables and the report.
        engine: The device, the number of workers and the Slurm options.
        dry_run: Only list the runs and their expected times.
        workspace: nnU-Net's three folders. By default those of the `nnUNet_*` variables.
        hardware: Gives the networks' speeds, in place of timing them.

    Returns:
        The scores, or None for a dry run.

    Raises:
        InputError: The data set or a method's settings cannot be used, or `out` holds something else.
    """
    workspace, engine, out = workspace or Workspace.from_environment(), engine or Engine(), out.absolute()
    if spec.dataset is None:
        raise InputError("The study names no data set. Give --dataset.")
    source = Dataset(workspace.raw / workspace.dataset_name(spec.dataset))
    if out.is_file() or (visible_entries(out) and not (out / MARKER).is_file()):
        raise InputError(f"{out} holds other files. Choose another --out.")
    if (out / MARKER).is_file() and read_json(out / MARKER)["dataset"] != source.folder.name:
        raise InputError(f"{out} holds a study of another data set. Choose another --out.")

    with locked(out):
        write_json(out / MARKER, {"dataset": source.folder.name})
        cohorts = Cohorts(source, spec, out)
        references, names = cohorts.references()
        runs = list(RunPlanner(cohorts, hardware or local_hardware(choose_device(engine.device))).runs())
        _list(runs)
        if dry_run:
            return None

        jobs: list[Job] = []
        for run in track(runs, "Preparing the runs"):
            with locked(run.fold.preprocessed, wait=True):
                write_plans(run.part.dataset, run.cohort, run.fold.plans, run.fold.preprocessed, run.settings)
            own = stage_jobs(run.fold, engine.width, run.stages)
            jobs += [*own, Job(_title(run), partial(_test, run, out), tuple(job.name for job in own))]
        results = engine.run(jobs, out / "slurm")

        costs = [(run.variant, results[_title(run)]) for run in runs]
        seeds = dict.fromkeys(_predictions(run, out) for run in runs)
        return evaluate(
            references,
            list(seeds),
            out,
            names,
            sparse=False if names is None else None,
            report=partial(write_study_report, costs, Output(out, "study")),
            command="study",
        )


def _title(run: StudyRun) -> str:
    return f"{run.variant.name}, seed {run.seed}, {run.fold.dataset_name}"


def _predictions(run: StudyRun, out: Path) -> Path:
    return out / "predictions" / f"{run.variant.name}_seed{run.seed}"


def _list(runs: Sequence[StudyRun]) -> None:
    def row(run: StudyRun) -> list[str]:
        shared = [stage.role for stage in run.shared]
        data = run.fold.dataset_name.removeprefix("Dataset001_").replace("_", " ")
        return [run.variant.name, str(run.seed), data, ", ".join(shared), format_duration(run.own_seconds)]

    total = format_duration(sum(run.own_seconds for run in runs))
    title = f"{len(runs)} runs. Expected training: {total} on one device, finished stages included."
    print_table(title, ("Method", "Seed", "Data", "Shared with an earlier run", "Time"), map(row, runs))


def _test(run: StudyRun, out: Path, device: torch.device) -> Costs:
    fold = run.fold
    if run.variant.method.stage == "teacher":
        model, networks = fold.networks[TEACHER].checkpoint().parents[1], [TEACHER]
        source: Any = fold.networks[TEACHER].run
    else:
        model = out / "models" / _predictions(run, out).name / fold.dataset_name
        parts = write_model([fold], model, device, origin=fold.plans.name).composition
        with open_model(model) as stored:
            networks = stored.trained.networks_of([parts.base, *[LOCATOR] * parts.skips])
        source = read_json(model / "model.json")
    scans, folder = run.part.test_scans, _predictions(run, out)

    def timed() -> float:
        # The folds of a run share its folder.
        with locked(folder, wait=True):
            started = time.monotonic()
            results = predict(model, scans, folder, device=device.type, overwrite=True, quiet=True)
            return (time.monotonic() - started) / len(results)

    key = Key.of(source, files=sorted(filter(Path.is_file, scans.rglob("[!.]*"))))
    predicting = remembered(folder / f".{fold.dataset_name}.seconds", key, timed)
    channels, classes = len(fold.plans.pipeline.hounsfield), len(fold.plans.pipeline.class_shares)
    built = (build_network(fold.plans.configurations[name], channels, classes) for name in networks)
    parameters = sum(weight.numel() for network in built for weight in network.parameters())
    log.info(f"Finished: {_title(run)}")
    # As measured, and with shared stages counted in full.
    training = sum(stage.seconds() for stage in run.stages.values())
    return Costs(len(run.cohort.patients), parameters, training, predicting)
