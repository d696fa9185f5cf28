"""Jobs on a Slurm cluster, through submitit."""

import logging
import re
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnseg_ext.errors import InputError
from nnseg_ext.networks.devices import choose_device
from nnseg_ext.pipeline.jobs import Engine, Job, log_plainly

try:
    import submitit
    from submitit.core.utils import FailedJobError, UncompletedJobError
except ImportError as missing:
    raise InputError('--slurm needs submitit. In the clone, run: pip install ".[slurm]"') from missing

log = logging.getLogger(__name__)

DEFAULT_MINUTES, MAX_TIMEOUTS = 24 * 60, 100
DEFAULT_CPUS, DEFAULT_MEMORY = 4, "32G"
POLL_SECONDS, DISK_SECONDS = 5, 30


@dataclass
class _Task(submitit.helpers.Checkpointable):
    """At its time limit it is queued again, and goes on from its last checkpoint."""

    job: Job
    device: str | None

    def __call__(self) -> Any:
        log_plainly(logging.INFO)
        return self.job.work(choose_device(self.device))


def run_on_slurm(jobs: Sequence[Job], engine: Engine, logs: Path) -> dict[str, Any]:
    """All are queued at once with their dependencies, so they go on if this process ends."""
    options = sbatch_options(engine)
    # A job that was to get a GPU must not quietly train a GPU's plans on a processor.
    device = engine.device or ("cuda" if _asks_for_gpu(options) else None)
    queued: dict[str, Any] = {}
    try:
        executor = submitit.SlurmExecutor(logs.resolve(), max_num_timeout=MAX_TIMEOUTS)
        for job in jobs:
            after = ":".join(queued[name].job_id for name in job.needs)
            waits = {"dependency": f"afterok:{after}"} if after else {}
            executor.update_parameters(
                job_name="nnseg", additional_parameters=options | waits, stderr_to_stdout=True
            )
            queued[job.name] = executor.submit(_Task(job, device))
            log.info(f"Slurm job {queued[job.name].job_id}: {job.name}")
    except RuntimeError as error:
        for submitted in queued.values():
            submitted.cancel(check=False)
        raise InputError(
            f"Slurm took no job ({str(error).strip()[:300]}). Check the --slurm options."
        ) from error

    log.info(
        f"Waiting for {len(queued)} jobs, whose logs are in {logs}. They go on if this command is ended."
    )
    results = {}
    for name, submitted in queued.items():
        # submitit asks sacct, which shows a pre-empted job as ended, and which many clusters lack.
        while not submitted.paths.result_pickle.exists() and _is_queued(submitted.job_id):
            time.sleep(POLL_SECONDS)
        failure = InputError(
            f"Slurm job {submitted.job_id} ({name}) failed. The cause is in {submitted.paths.stdout}"
        )
        if not _appears(submitted.paths.result_pickle):
            raise failure
        try:
            results[name] = submitted.result()
        except (FailedJobError, UncompletedJobError) as error:
            raise failure from error
    return results


def sbatch_options(engine: Engine) -> dict[str, Any]:
    """The user's, and a default for each resource that they leave out."""
    given = {key.replace("-", "_"): value for key, value in (engine.slurm or {}).items()}
    options: dict[str, Any] = {
        "time": DEFAULT_MINUTES,
        "requeue": True,
        "kill_on_invalid_dep": "yes",
        **given,
    }
    if engine.device in (None, "cuda") and not _asks_for_gpu(given):
        options["gpus_per_node"] = 1
    if not given.keys() & {"cpus_per_task", "cpus_per_gpu", "tres_per_task"}:
        options["cpus_per_task"] = DEFAULT_CPUS
    if not given.keys() & {"mem", "mem_per_cpu", "mem_per_gpu"}:
        options["mem"] = DEFAULT_MEMORY
    return options


def _asks_for_gpu(options: Mapping[str, Any]) -> bool:
    resources = (str(options.get(key, "")) for key in ("gres", "tres_per_task"))
    return any(key.startswith("gpus") for key in options) or any(
        re.search(r"\b(gpu|shard|mps)\b", each) for each in resources
    )


def _is_queued(job_id: str) -> bool:
    answer = subprocess.run(["squeue", "--noheader", "--jobs", job_id], capture_output=True, text=True)
    # A controller that does not answer has not lost the job.
    return bool(answer.stdout.strip()) or (answer.returncode != 0 and "Invalid job id" not in answer.stderr)


def _appears(file: Path) -> bool:
    """A shared disk can take a while to show another node's file."""
    deadline = time.monotonic() + DISK_SECONDS
    while not file.exists() and time.monotonic() < deadline:
        time.sleep(1)
    return file.exists()
