"""The jobs of one fold, from what its stages declare."""

import logging
import time
from collections.abc import Collection
from functools import partial

import torch

from nnseg_ext.pipeline.jobs import Job
from nnseg_ext.planning.settings import format_duration
from nnseg_ext.stages.base import Stage
from nnseg_ext.training.fold import Fold

log = logging.getLogger(__name__)


def stage_jobs(fold: Fold, width: int, only: Collection[str] | None = None) -> list[Job]:
    """For each stage that is out of date or is made from one that is, and for what those need."""
    stages, pending = (
        {name: stage for name, stage in fold.stages.items() if not only or name in only},
        set[str](),
    )
    for name, stage in stages.items():
        if pending.intersection(stage.needs) or not stage.is_current():
            pending.add(name)
    for name, stage in reversed(stages.items()):
        if name in pending:
            pending.update(need for need in stage.needs if not stages[need].trains)

    jobs: dict[str, list[Job]] = {}
    for name, stage in stages.items():
        title, shards = f"{fold.dataset_name} {stage.owner} fold {fold.name} {name}", stage.shards(width)
        if name in pending:
            stage.fetch()
        needs = tuple(job.name for need in stage.needs for job in jobs[need])
        jobs[name] = [
            Job(title + f" {shard + 1}/{shards}" * (shards > 1), partial(_work, stage, shard, shards), needs)
            for shard in range(shards if name in pending else 0)
        ]
    return [job for own in jobs.values() for job in own]


def _work(stage: Stage, shard: int, shards: int, device: torch.device) -> None:
    started = time.monotonic()
    stage.work(shard, shards, device)
    log.info(
        f"  the {stage.role} of fold {stage.fold.name} took {format_duration(time.monotonic() - started)}"
    )
