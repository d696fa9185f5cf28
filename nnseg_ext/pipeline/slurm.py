"""Jobs on a Slurm cluster, through submitit."""

import logging
import subprocess
import time
from collections.abc import Sequence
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
    options: dict[str, Any] = {key.replace("-", "_"): value for key, value in (engine.slurm or {}).items()}
    options = {"time": DEFAULT_MINUTES, "requeue": True, "kill_on_invalid_dep": "yes", **options}
    if engine.device in (None, "cuda") and not any("gpu" in key or key == "gres" for key in options):
        options["gpus_per_node"] = 1
    queued: dict[str, Any] = {}
    try:
        executor = submitit.SlurmExecutor(logs.resolve(), max_num_timeout=MAX_TIMEOUTS)
        for job in jobs:
            after = ":".join(queued[name].job_id for name in job.needs)
            waits = {"dependency": f"afterok:{after}"} if after else {}
            executor.update_parameters(
                job_name="nnseg", additional_parameters=options | waits, stderr_to_stdout=True
            )
            queued[job.name] = executor.submit(_Task(job, engine.device))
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
