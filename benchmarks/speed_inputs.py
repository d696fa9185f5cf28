"""The scans and models that `speed.py` times."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch
from scipy import ndimage

from nnseg_ext.data.files import read_json, write_json
from nnseg_ext.data.outputs import Output
from nnseg_ext.data.phantoms import NAMES, make_phantom
from nnseg_ext.data.volumes import read_scan, write_volume
from nnseg_ext.geometry.grid import Grid
from nnseg_ext.inference.checkpoints import FINAL, write_checkpoint
from nnseg_ext.inference.folder import DESCRIPTION, open_model, save_model
from nnseg_ext.networks.build import Weights, build_network, start_at_priors
from nnseg_ext.networks.configuration import Configuration
from nnseg_ext.planning.plans import ISOTROPIC, LOCATOR, Plans


def write_phantoms(folder: Path, count: int = 4) -> None:
    """512 x 512, as `images`, `labels` and `names.json`."""
    for seed in range(count):
        for kind, volume in zip(("images", "labels"), make_phantom(seed), strict=True):
            voxels = volume.voxels.reshape(volume.grid.shape)
            zoom = np.array([1, *(512 / length for length in voxels.shape[1:])])
            grid = Grid(np.diag([*(volume.grid.spacing / zoom)[::-1], 1]), (512, 512, len(voxels)))
            write_volume(folder / kind / f"phantom{seed}.nii.gz", ndimage.zoom(voxels, zoom, order=0), grid)
    write_json(folder / "names.json", NAMES.to_json())


def write_slices(scan: Path, file: Path, choose: Callable[[int, float], tuple[np.ndarray, float]]) -> None:
    """`choose` goes from the number of slices and their distance to the new slices' indices and distance."""
    volume = read_scan([scan])
    thickness, *in_plane = volume.grid.spacing
    indices, thickness = choose(volume.grid.shape[0], thickness)
    affine = nib.affines.from_matvec(np.diag([*in_plane[::-1], thickness]))
    write_volume(file, volume.voxels[0][indices], Grid(affine, (*volume.grid.shape[:0:-1], len(indices))))


def random_weights(configuration: Configuration, classes: int, shares: Sequence[float] = ()) -> Weights:
    """Without `shares` every class competes in every voxel, so no tile or class can be skipped."""
    torch.manual_seed(0)
    network = build_network(configuration, 1, classes)
    if shares:
        start_at_priors(network, torch.tensor(shares))
    return network.state_dict()


def write_stock_model(folder: Path, plans: Plans, classes: int, weights: Weights, cubic: bool) -> None:
    """As `nnUNetTrainer` leaves it, with nnU-Net's default resampling or with its torch resampling."""
    configuration = plans.configurations[ISOTROPIC].to_json()
    for kind, order in {"data": 3, "seg": 1, "probabilities": 1}.items():
        options: dict[str, Any] = {"is_seg": kind == "seg", "force_separate_z": None if cubic else False}
        configuration |= {
            f"resampling_fn_{kind}": "resample_data_or_seg_to_shape" if cubic else "resample_torch_fornnunet",
            f"resampling_fn_{kind}_kwargs": options | ({"order": order, "order_z": 0} if cubic else {}),
        }
    labels = {"background": 0, **{f"class{label}": label for label in range(1, classes)}}
    write_json(folder / "plans.json", plans.to_json() | {"configurations": {ISOTROPIC: configuration}})
    write_json(
        folder / DESCRIPTION, {"channel_names": {"0": "CT"}, "labels": labels, "file_ending": ".nii.gz"}
    )
    checkpoint = {
        "network_weights": weights,
        "trainer_name": "nnUNetTrainer",
        "init_args": {"configuration": ISOTROPIC},
        "inference_allowed_mirroring_axes": plans.recipes[ISOTROPIC].mirror_axes or None,
    }
    write_checkpoint(folder / "fold_0" / FINAL, checkpoint)


def write_enlarged_model(model: Path, folder: Path, full: Plans) -> None:
    """The trained locator and atlas, with an untrained full-size generalist and every planned expert."""
    shutil.rmtree(folder, ignore_errors=True)
    with open_model(model) as stored:
        trained, shares = stored.trained, stored.trained.plans.pipeline.class_shares
        content = trained.plans.to_json()
        configurations = content["configurations"]
        configurations[ISOTROPIC] = full.configurations[ISOTROPIC].to_json()
        # The planner zooms no expert in on so fine a generalist.
        for name in map(trained.plans.expert_configuration, trained.plans.pipeline.experts):
            configurations[name] = {
                key: configurations[name][key] for key in ("inherits_from", "expert", "nnseg")
            }
        plans = Plans.parse(content, model)

        def weights(name: str) -> list[Weights]:
            if name == LOCATOR:
                return list(trained.weights(name))
            return [random_weights(plans.configurations[name], len(shares), shares)]

        parts = trained.parts.model_copy(update={"base": ISOTROPIC, "experts": list(plans.pipeline.experts)})
        facts = {key: stored.manifest[key] for key in ("origin", "folds", "runs")}
        enlarged = replace(trained, plans=plans, parts=parts, weights=weights)
        save_model(Output(folder, "train"), enlarged, facts, read_json(model / DESCRIPTION), "")
