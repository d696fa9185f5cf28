"""The jobs that train one fold's stages."""

import contextlib
import io
import logging
import time
from collections.abc import Sequence
from functools import partial

import torch
from nnunetv2.run.run_training import get_trainer_from_args

from nnseg_ext.data.locks import locked
from nnseg_ext.inference.checkpoints import BEST, FINAL, LATEST
from nnseg_ext.pipeline.jobs import Job
from nnseg_ext.planning.plans import LOCATOR, TEACHER
from nnseg_ext.planning.settings import format_duration
from nnseg_ext.training.fold import Fold
from nnseg_ext.training.fold_atlas import fold_atlas
from nnseg_ext.training.pseudo_labels import PseudoLabels

log = logging.getLogger(__name__)

MIN_SHARD_CASES = 20


def stage_jobs(fold: Fold, width: int, stages: Sequence[str] | None = None) -> list[Job]:
    """For each stage that is unfinished or out of date, and for each that is made from one of those."""
    pending: list[str] = []
    for stage in stages or fold.stages:
        if set(fold.needs(stage)) & set(pending) or not fold.is_trained(stage):
            pending.append(stage)

    def name(stage: str) -> str:
        return f"{fold.dataset_name} {fold.owner(stage)} fold {fold.name} {stage}"

    jobs: list[Job] = []
    helpers: dict[str, list[Job]] = {}
    if any(TEACHER in fold.needs(stage) for stage in pending):
        shards = min(width, -(-len(fold.split.pseudo_labelled) // MIN_SHARD_CASES))
        title = f"{fold.dataset_name} {fold.plans.name} fold {fold.name} pseudo-labels"
        helpers[TEACHER] = [
            Job(
                f"{title} {shard + 1}/{shards}", partial(_pseudo_label, fold, shard, shards), (name(TEACHER),)
            )
            for shard in range(shards)
        ]
    if any(LOCATOR in fold.needs(stage) for stage in pending):
        after = (name(LOCATOR), *(job.name for job in helpers.get(TEACHER, ())))
        helpers[LOCATOR] = [
            Job(
                f"{fold.dataset_name} {fold.plans.name} fold {fold.name} atlas",
                partial(_build_atlas, fold),
                after,
            )
        ]
    for stage in stages or fold.stages:
        if stage in pending:
            needs = [
                *map(name, fold.needs(stage)),
                *(job.name for need in fold.needs(stage) for job in helpers.get(need, ())),
            ]
            jobs.append(Job(name(stage), partial(train_stage, fold, stage), tuple(needs)))
        jobs += helpers.get(stage, ())
    return jobs


def train_stage(fold: Fold, configuration: str, device: torch.device) -> None:
    """As `nnUNetv2_train --c` would, without its chatter. A stage that is out of date starts anew."""
    folder, started = fold.folder(configuration), time.monotonic()
    with locked(folder, wait=True), fold.workspace.activated():
        file = next((file for name in (FINAL, LATEST, BEST) if (file := folder / name).exists()), None)
        changes = fold.changes(configuration, file) if file else []
        if fold.is_trained(configuration):
            return
        recipe = fold.plans.recipe(configuration)
        expected = format_duration(recipe.expected_seconds)
        again = f" again, after a change to {' and '.join(changes)}" if changes else ""
        again = " further" if recipe.start else again
        title = f"the {fold.role(configuration)} of fold {fold.name}"
        log.info(
            f"{'Continuing' if file and not changes else 'Training'} {title}{again} (about {expected} in all)"
        )
        torch.backends.cudnn.benchmark = True
        with contextlib.redirect_stdout(io.StringIO()):
            trainer = get_trainer_from_args(
                fold.dataset_name,
                configuration,
                fold.name,
                fold.stages[configuration],
                fold.owner(configuration),
                True,
                device,
            )
            trainer.quiet = True
            if file and not changes:
                trainer.load_checkpoint(str(file))
        trainer.run_training()
    log.info(f"  {title} took {format_duration(time.monotonic() - started)}")


def _pseudo_label(fold: Fold, shard: int, shards: int, device: torch.device) -> None:
    cases, started = fold.split.pseudo_labelled[shard::shards], time.monotonic()
    # Plans that share a teacher must not label the same case at the same time.
    with locked(fold.pseudo_files.private / f"shard{shard}", wait=True):
        PseudoLabels(fold, device).prepare(cases, fold.pupils)
    log.info(f"  pseudo-labels for {len(cases)} scans took {format_duration(time.monotonic() - started)}")


def _build_atlas(fold: Fold, device: torch.device) -> None:
    started = time.monotonic()
    fold_atlas(fold, device)
    log.info(f"  the atlas took {format_duration(time.monotonic() - started)}")
