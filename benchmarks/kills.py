"""Kill `nnseg run` on phantoms at random moments, and check that it ends as an unbroken run does.

    python benchmarks/kills.py OUT --kills 30

Each attempt is a fork of this process, so that no kill is spent on Python's start.
"""

import multiprocessing
import os
import random
import signal
import time
from collections import Counter
from pathlib import Path

import torch
import typer

from nnseg_ext.cli.app import main as nnseg
from nnseg_ext.data.phantoms import Phantoms, write_cohort
from nnseg_ext.networks import imagenet  # noqa: F401  Loaded once, for all forks.
from nnseg_ext.pipeline import run
from nnseg_ext.training import launch, trainer  # noqa: F401

# Fixed steps and sizes, so that both runs have the same plans.
SETTINGS = [
    *("spacing=8", "experts=liver,spleen", "min_validation_patients=3", "locator.spacing=16"),
    *("teacher.weights=random", "teacher.width=6", "teacher.patch=64,64", "teacher.batch=2"),
    *(
        f"{stage}.{size}"
        for stage in ("student", "locator")
        for size in ("width=4", "patch=24,24,24", "batch=2")
    ),
    *(
        f"{stage}.{n}"
        for stage in ("teacher", "student", "locator", "expert")
        for n in ("epochs=3", "steps_per_epoch=12")
    ),
]
SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT)


def attempt(cohort: Phantoms, model: Path) -> multiprocessing.process.BaseProcess:
    context = multiprocessing.get_context("fork")
    begun = context.Event()

    def work() -> None:
        with Path(f"{model}.log").open("a") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        trainer.CHECKPOINT_SECONDS = 0.2
        signal.signal(signal.SIGINT, signal.default_int_handler)
        given = cohort.sources
        files = [
            given.images,
            "--labels",
            given.labels,
            "--names",
            given.names,
            "--unlabeled",
            given.unlabeled,
        ]
        options = ["--sparse", "--device", "cpu", "--out", model, *(f"--set={each}" for each in SETTINGS)]
        begun.set()
        nnseg(["run", *map(str, files + options)])

    process = context.Process(target=work)
    process.start()
    begun.wait()  # Ctrl-C in the middle of a fork can leave one of Python's own locks held.
    return process


def written(model: Path) -> int:
    return sum(len(files) for _, _, files in os.walk(run.work_folder(model)))


def stage(model: Path) -> str:
    work = run.work_folder(model)
    if finished := sorted(
        work.glob("nnUNet_results/*/*__*/fold_0"), key=lambda folder: folder.parent.stat().st_mtime
    ):
        last = finished[-1]
        return f"{'after ' * (last / 'checkpoint_final.pth').exists()}{last.parent.name.split('__')[-1]}"
    return "plan" if any(work.glob("nnUNet_raw/Dataset*")) else "convert"


def finish(cohort: Phantoms, model: Path) -> None:
    (process := attempt(cohort, model)).join()
    if process.exitcode:
        raise SystemExit(Path(f"{model}.log").read_text()[-3000:])


def main(out: Path, kills: int = 30, seed: int = 0) -> None:
    torch.set_num_threads(1)  # A fork cannot use its parent's threads.
    cohort, draw = write_cohort(out / "phantoms", 3, 2, 4, 0, spacing=6, every=3), random.Random(seed)
    unbroken, broken, hits = out / "unbroken", out / "broken", Counter[str]()
    started, process, timeline = time.monotonic(), attempt(cohort, unbroken), []
    while process.is_alive():
        timeline.append((written(unbroken), time.monotonic() - started))
        time.sleep(0.02)
    finish(cohort, unbroken)

    # Half of the kills are spread over the time, and half over the files, which the short stages write.
    counts = sorted(
        draw.choice(timeline)[0] if n % 2 else draw.randrange(timeline[-1][0]) for n in range(kills)
    )
    for count in counts:
        process, seen = attempt(cohort, broken), [at for files, at in timeline if files == count]
        while written(broken) < count and process.is_alive():
            time.sleep(0.005)
        process.join(draw.uniform(0.02, 0.1 + (max(seen, default=0) - min(seen, default=0)) / 2))
        if process.is_alive() and process.pid:
            os.kill(process.pid, draw.choice(SIGNALS))
            hits[stage(broken)] += 1
        elif process.exitcode:
            raise SystemExit(Path(f"{broken}.log").read_text()[-3000:])
        process.join()
    finish(cohort, broken)

    print(f"{hits.total()} kills: {dict(hits)}")
    files = [file.relative_to(unbroken) for file in unbroken.rglob("*.safetensors")]
    if (
        differing := [str(f) for f in files if (unbroken / f).read_bytes() != (broken / f).read_bytes()]
        or not files
    ):
        raise SystemExit(f"The models differ: {differing}")
    if "was edited" in Path(f"{broken}.log").read_text() or any(out.rglob("*outdated*")):
        raise SystemExit("Work that was finished was taken for edited or out of date.")
    print(f"All {len(files)} files of weights and atlas equal the unbroken run's, byte for byte.")


if __name__ == "__main__":
    typer.run(main)
