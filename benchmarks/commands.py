"""Running `nnseg` as a user would."""

import subprocess
import sys
import time
from pathlib import Path

from nnseg_ext.data.artifacts import remembered
from nnseg_ext.data.sources import Sources

PLAIN = ("--set=method=supervised", "--set=atlas=false")


def nnseg(*arguments: object) -> float:
    """Gives its seconds."""
    started = time.monotonic()
    subprocess.run([Path(sys.executable).with_name("nnseg"), *map(str, arguments)], check=True)
    return time.monotonic() - started


def train(sources: Sources, model: Path, seconds: float, *options: object) -> float:
    """Once. Gives the seconds that this took."""
    own: list[object] = [each for folder in sources.label_folders for each in ("--labels", folder)]
    own += ["--slices", sources.slices] if sources.slices else []
    own += {None: [], True: ["--sparse"], False: ["--dense"]}[sources.sparse]
    arguments = sources.images, *own, "--names", sources.names, "--budget", f"{seconds:.0f}s", *options
    record = model.with_name(f".{model.name}.{len(sources.label_folders)}.seconds")
    return remembered(record, None, lambda: nnseg("run", *arguments, "--out", model))
