"""Time and peak memory of a command, as its user sees them."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from nnseg_ext.data.workspace import Workspace

POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Measured:
    seconds: float
    gigabytes: float
    """The peak over all its processes together, without the libraries that they share."""
    output: str


def measure(
    program: str, *arguments: object, workspace: Workspace | None = None, status: int = 0
) -> Measured:
    """`program` is one of this Python environment's."""
    command = [str(Path(sys.executable).with_name(program)), *map(str, arguments)]
    environment = os.environ | (workspace.variables() if workspace else {})
    with tempfile.TemporaryFile("w+") as log:
        started, peak = time.perf_counter(), 0
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        while process.returncode is None:
            peak = max(peak, _memory(process.pid))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(POLL_SECONDS)
        seconds = time.perf_counter() - started
        log.seek(0)
        output = log.read()
    if process.returncode != status:
        raise SystemExit(f"{' '.join(command)} failed:\n{output[-3000:]}")
    return Measured(seconds, peak / 2**30, output)


def _memory(pid: int) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
            # A fork that is about to start another program still shows all of its parent's memory.
            if process.pid == pid or time.time() - process.create_time() > 2:
                used = process.memory_info()
                total += used.rss - getattr(used, "shared", 0)
    return total
