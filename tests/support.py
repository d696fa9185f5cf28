"""What tests in several folders share."""

import json
import os
import resource
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from nnunetv2.run.run_training import get_trainer_from_args

from nnseg_ext.data.convert import convert
from nnseg_ext.data.volumes import Volume
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.geometry.grid import Grid
from nnseg_ext.pipeline.jobs import Engine
from nnseg_ext.planning.hardware import Speed
from nnseg_ext.planning.plan import plan
from nnseg_ext.planning.settings import load_settings
from nnseg_ext.training.fold import Fold

ROOT = Path(__file__).parents[1]
DATASET = "Dataset501_Phantoms"
CPU, ON_CPU = torch.device("cpu"), Engine("cpu")

# Networks that take a few steps and learn nothing, for tests of everything around them.
TINY = [
    *("spacing=10", "experts=liver", "expert.zoom=1.5", "min_validation_patients=3", "folds=3"),
    *("teacher.weights=random", "teacher.width=6", "teacher.patch=32,32", "teacher.batch=2"),
    *("student.width=4", "student.patch=24,24,24", "student.batch=2"),
    *("locator.width=4", "locator.patch=16,16,16", "locator.spacing=20"),
    *(
        f"{stage}.{key}=2"
        for stage in ("teacher", "student", "locator", "expert", "refiner")
        for key in ("epochs", "steps_per_epoch")
    ),
    "refit=false",
    "student.epochs=4",  # Half of them are the 3D teacher's.
]


@dataclass
class ModelledHardware:
    """A device whose step time is proportional to the voxels in a batch."""

    voxels_per_second: float = 1e9
    is_gpu: bool = False
    memory_gb: float = 80
    name: str = "a modelled device"

    def speed(self, configuration, channels, classes, stock=False, marginal=False):
        cost = 5 if len(configuration.patch_size) == 2 else 1
        tile = cost * np.prod(configuration.patch_size) / self.voxels_per_second
        return Speed(float(tile * configuration.batch_size), float(tile / 3))


def planned(folder, sources, overrides=TINY, preset=None, hardware=None, budget=None):
    workspace = Workspace.under(folder)
    if not workspace.datasets_with_id(501):
        convert(sources, 501, "Phantoms", workspace)
    settings = load_settings(preset, overrides)
    plans = plan(501, settings, budget, workspace=workspace, hardware=hardware or ModelledHardware())
    return Fold(workspace, plans, 0)


def make_trainer(fold, configuration, name=None, device=CPU):
    with fold.workspace.activated():
        name = name or fold.networks[configuration].trainer_name
        trainer = get_trainer_from_args(
            fold.dataset_name, configuration, fold.name, name, "nnsegPlans", device=device
        )
    trainer.quiet = True
    return trainer


def execute(program, *arguments, workspace=None, check=True):
    """Run an installed executable with no nnUNet_* variable but the workspace's."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("nnUNet_")}
    result = subprocess.run(
        [Path(sys.executable).with_name(program), *map(str, arguments)],
        env=environment | (workspace.variables() if workspace else {}),
        capture_output=True,
        text=True,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def volume(voxels, spacing=(1, 1, 1)):
    """From (z, y, x) voxels and spacing."""
    return Volume(voxels, Grid(np.diag([*spacing[::-1], 1.0]), voxels.shape[-3:][::-1]))


def save(file, stored, affine=None):
    file.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(stored, np.eye(4) if affine is None else affine), file)
    return file


def stored(file):
    return np.asarray(nib.load(file).dataobj)


def restore_as(source, target, axes):
    """Store the same patient with other axis codes, such as "LPS"."""
    image = nib.load(source)
    turn = nib.orientations.ornt_transform(
        nib.io_orientation(image.affine), nib.orientations.axcodes2ornt(axes)
    )
    target.parent.mkdir(parents=True, exist_ok=True)
    nib.save(image.as_reoriented(turn), target)
    return target


def write_json(file, content):
    file.write_text(json.dumps(content))
    return file


def ball(shape, centre, radius):
    return (
        sum((axis - middle) ** 2 for axis, middle in zip(np.indices(shape), centre, strict=True)) <= radius**2
    )


@contextmanager
def room_for(size):
    """As on a disk that fills up, no file grows past this size."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
