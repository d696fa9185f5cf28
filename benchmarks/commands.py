"""Running `nnseg` as a user would."""

import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated

from typer import Option

from nnseg_ext.data.artifacts import remembered
from nnseg_ext.data.sources import Sources

PLAIN = ("method=supervised", "atlas=false")


Settings = Annotated[list[str] | None, Option("--set", help="As for `nnseg run`.")]
Timings = Annotated[
    Path | None, Option(help="From `processor.py`. Plans are then for that processor, wherever they train.")
]
Jobs = Annotated[int, Option(help="Runs at once. Without --timings, they slow each other down.")]


def nnseg(*arguments: object, timings: Path | None = None) -> float:
    """Gives its seconds."""
    program: list[object] = [Path(sys.executable).with_name("nnseg")]
    if timings:
        program = [sys.executable, Path(__file__).with_name("processor.py"), timings]
    started = time.monotonic()
    subprocess.run(list(map(str, [*program, *arguments])), check=True)
    return time.monotonic() - started


def train(
    sources: Sources, model: Path, seconds: float, *settings: str, timings: Path | None = None
) -> float:
    """Once. Gives the seconds that this took."""
    own: list[object] = [each for folder in sources.label_folders for each in ("--labels", folder)]
    own += ["--slices", sources.slices] if sources.slices else []
    own += {None: [], True: ["--sparse"], False: ["--dense"]}[sources.sparse]
    own += [f"--set={each}" for each in settings]
    arguments = sources.images, *own, "--names", sources.names, "--budget", f"{seconds:.0f}s"
    record = model.with_name(f".{model.name}.{len(sources.label_folders)}.seconds")
    return remembered(record, None, lambda: nnseg("run", *arguments, "--out", model, timings=timings))
