"""Plan for a processor, and train on a GPU.

A table at a processor's budgets takes that processor days. Plans fix every step, so a GPU can take the same
steps in minutes. On the processor, first time each size of network:

    python benchmarks/processor.py FILE

Then give FILE to `accuracy.py` or `labelling.py` as `--timings`. They call this file in place of `nnseg`.
"""

import math
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import torch

from nnseg_ext.cli.app import main
from nnseg_ext.data.convert import convert
from nnseg_ext.data.files import read_json, write_json
from nnseg_ext.data.phantoms import write_cohort
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.networks.catalogue import network_name
from nnseg_ext.networks.configuration import Configuration
from nnseg_ext.planning.hardware import Hardware, Speed, local_hardware
from nnseg_ext.planning.plan import plan
from nnseg_ext.planning.settings import load_settings
from nnseg_ext.training import timing

# Minutes and method. Their plans try every size that an hour can reach.
TRIED = ((3, "nnunet"), (10, "nnunet"), (30, "nnunet"), (75, "nnunet"), (150, "teacher_student"))


@dataclass
class Processor:
    """The nearest timing of a network of that kind and width, in proportion to their arithmetic."""

    name: str
    timings: dict[str, dict[str, float]]
    """By kind, then by floating-point operations: seconds for a step."""
    timed: Hardware | None = None
    """With it, each network is timed."""
    is_gpu: bool = False
    memory_gb: float = math.inf

    def speed(
        self,
        configuration: Configuration,
        channels: int,
        classes: int,
        stock: bool = False,
        marginal: bool = False,
    ) -> Speed:
        kind = f"{network_name(configuration)}, width {configuration.width}" + ", stock" * stock
        flops, known = timing.step_flops(configuration, channels, classes), self.timings.setdefault(kind, {})
        if self.timed:
            known[str(flops)] = self.timed.speed(configuration, channels, classes, stock).step
        nearest = min(known, key=lambda own: abs(math.log(int(own) / flops)))
        step = known[nearest] * flops / int(nearest)
        return Speed(step, step / (timing.PASSES_PER_STEP * configuration.batch_size))


def measure(file: Path) -> None:
    timed = local_hardware(torch.device("cpu"))
    processor = Processor(timed.name, {}, timed)
    with tempfile.TemporaryDirectory() as folder:
        workspace = Workspace.under(Path(folder))
        cohort = write_cohort(Path(folder) / "phantoms", full=2, sparse=0, unlabelled=1, test=0, spacing=3)
        convert(cohort.sources, 1, "Phantoms", workspace)
        for minutes, method in TRIED:
            plan(1, load_settings(None, [f"method={method}"]), 60 * minutes, "cpu", workspace, processor)
    write_json(file, {"name": processor.name, "timings": processor.timings})


if __name__ == "__main__":
    file, *arguments = sys.argv[1:]
    if not arguments:
        measure(Path(file))
    else:
        os.environ["nnUNet_compile"] = "false"  # noqa: SIM112  The GPU is done before that would pay.
        with patch.object(timing, "LocalHardware", lambda *_: Processor(**read_json(Path(file)))):
            main(arguments)
