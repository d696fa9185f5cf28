"""Jobs that wait only for those they need: in this process, on the local GPUs, or on Slurm."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import torch

from nnseg_ext.errors import InputError
from nnseg_ext.networks.devices import choose_device
from nnseg_ext.networks.speed import reuse_freed_memory
from nnseg_ext.progress import console

log = logging.getLogger(__name__)

SLURM_SHARDS = 8


@dataclass(frozen=True)
class Job:
    name: str
    work: Callable[[torch.device], Any]
    """It must do no harm when it is run again."""
    needs: tuple[str, ...] = ()
    """Names of other jobs. One that is not among those to run counts as done."""


@dataclass(frozen=True)
class Engine:
    device: str | None = None
    workers: int | None = None
    """Local processes. By default one for each GPU."""
    slurm: Mapping[str, str] | None = None
    """Options for sbatch. With them, the jobs go to Slurm."""

    @property
    def width(self) -> int:
        """Into how many jobs it pays to split work that can be split."""
        if self.slurm is not None:
            return SLURM_SHARDS
        return self.workers or (torch.cuda.device_count() if choose_device(self.device).type == "cuda" else 1)

    def run(self, jobs: Sequence[Job], logs: Path) -> dict[str, Any]:
        """Each job's result. List a job after those it needs. Of two with one name, the first runs."""
        named: dict[str, Job] = {}
        for job in jobs:
            named.setdefault(job.name, Job(job.name, job.work, tuple(n for n in job.needs if n in named)))
        if self.slurm is not None:
            from nnseg_ext.pipeline.slurm import run_on_slurm  # An optional extra.

            return run_on_slurm(list(named.values()), self, logs)
        if self.width == 1:
            return {name: job.work(choose_device(self.device)) for name, job in named.items()}
        return self._run_in_processes(named)

    def _run_in_processes(self, jobs: dict[str, Job]) -> dict[str, Any]:
        context, results = multiprocessing.get_context("spawn"), {}
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count()))))
        gpus, seats = visible.split(","), context.SimpleQueue()
        for seat in range(self.width):
            seats.put(gpus[seat % len(gpus)])
        order = TopologicalSorter({name: job.needs for name, job in jobs.items()})
        order.prepare()
        ready: list[str] = []
        running: dict[Future[Any], str] = {}
        threads = max(torch.get_num_threads() // self.width, 1)
        with ProcessPoolExecutor(
            self.width, context, _start_worker, (seats, threads, log.getEffectiveLevel())
        ) as pool:
            while order.is_active():
                ready += order.get_ready()
                # No more than can start at once, so that after an error or Ctrl-C no queued job begins.
                while ready and len(running) < self.width:
                    job = jobs[ready.pop(0)]
                    running[pool.submit(_work, job, self.device)] = job.name
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    name = running.pop(future)
                    try:
                        results[name] = future.result()
                    except BrokenProcessPool as error:
                        raise InputError(
                            f"{name}: a worker was killed, most likely for lack of memory. Repeat the "
                            "command with fewer --workers."
                        ) from error
                    order.done(name)
        return results


def log_plainly(level: int) -> None:
    """Set up a process of our own, which shares its terminal with others or has none."""
    console.quiet = True
    reuse_freed_memory()
    package = logging.getLogger("nnseg_ext")
    package.setLevel(level)
    package.addHandler(logging.StreamHandler())
    package.propagate = False


def _work(job: Job, device: str | None) -> Any:
    return job.work(choose_device(device))


def _start_worker(seats: Any, threads: int, level: int) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = seats.get()
    torch.set_num_threads(threads)
    log_plainly(level)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """An orphan would go on holding its GPU and its stage's lock. SIGTERM lets it save first."""
    if parent := multiprocessing.parent_process():
        parent.join()
        while True:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(1)
