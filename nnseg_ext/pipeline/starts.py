"""What a run can start from: a model of ours, its work folder, or a plain nnU-Net model."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import nibabel as nib
import safetensors.torch

from nnseg_ext.data.artifacts import Key, checksum
from nnseg_ext.data.files import digest
from nnseg_ext.data.names import Names
from nnseg_ext.errors import InputError
from nnseg_ext.geometry.grid import Grid, axis_directions
from nnseg_ext.geometry.resampling import CPU
from nnseg_ext.inference.checkpoints import fold_folders, read_checkpoint
from nnseg_ext.inference.folder import open_model
from nnseg_ext.inference.predict import orient
from nnseg_ext.inference.segmenter import Options
from nnseg_ext.networks.build import Weights
from nnseg_ext.networks.configuration import Configuration
from nnseg_ext.planning.plans import ISOTROPIC
from nnseg_ext.planning.start import Start, TrainedNetwork, start_file
from nnseg_ext.training.fold import Fold


def from_fold(title: str, fold: Fold, names: Names) -> Start | None:
    """Each stage's last finished weights: from these plans, or else those that it was to start from."""
    weights: dict[str, Callable[[], Weights]] = {}
    files = []
    for name, stage in fold.networks.items():
        if not stage.carries_over:
            continue
        if file := stage.own_checkpoint():
            weights[name] = partial(_checkpoint_weights, file)
        elif start := stage.recipe.start:
            weights[name] = partial(safetensors.torch.load_file, file := start_file(fold.preprocessed, start))
        files += [file] if file else []
    return Start.of(title, Key({}, files, None).digest, fold.plans, names, weights) if weights else None


def from_model(model: Path) -> Start:
    """Of an ensemble, the first fold."""
    with open_model(model) as stored:
        trained = stored.trained
        if not trained.configurations:
            raise InputError(f"{model} has no network to start from.")
        read = {name: trained.weights(name)[0] for name in trained.configurations}
        weights = {name: partial(read.__getitem__, name) for name in read}
        return Start.of(
            "the model to start from", digest(stored.manifest), trained.plans, trained.names, weights
        )


def is_stock(model: Path) -> bool:
    return bool(fold_folders(model))


def from_stock(model: Path, orientation: Callable[[], str] | str) -> Start:
    """Its kernels are turned from the `orientation` of its training scans to the one that all stages use."""
    from nnseg_ext.inference.stock import StockModel  # Loads nnU-Net's readers, which is slow.

    stock = StockModel(model, Options(CPU, exact=True))
    configuration = stock.segmenter.preprocessor.configuration.to_json()
    if len(configuration["patch_size"]) != 3 or configuration.get("previous_stage") or stock.regions:
        raise InputError(
            f"{model}: a run starts from a 3D model with plain labels, and not from a 2D model, regions or a "
            "cascade."
        )
    if stock.orient or isinstance(orientation, str):
        orient(stock, model, orientation if isinstance(orientation, str) else orientation())

    directions = axis_directions(stock.orientation)
    stored_axes = Grid(nib.affines.from_matvec(directions), (1, 1, 1)).stored_axes
    # For z, y and x: the network's own axis, and whether that runs the other way.
    axes = [stock.axes.index(2 - stored) for stored in stored_axes]
    flips = [
        2 + axis for axis, stored in zip(axes, stored_axes, strict=True) if directions[:, stored].sum() < 0
    ]

    def turned(values: Any) -> Any:
        return [values[axis] for axis in axes] if isinstance(values, list) else values

    def weights() -> Weights:
        trained = _checkpoint_weights(stock.checkpoints[0])
        return {
            key: value.flip(flips).permute(0, 1, *(2 + axis for axis in axes)) if value.ndim == 5 else value
            for key, value in trained.items()
        }

    sizes = configuration["architecture"]["arch_kwargs"]
    sizes |= {
        key: list(map(turned, sizes[key]))
        for key in ("kernel_sizes", "strides")
        if isinstance(sizes.get(key), list)
    }
    configuration |= {key: turned(configuration[key]) for key in ("patch_size", "spacing")}
    networks = {ISOTROPIC: TrainedNetwork(Configuration.model_validate(configuration), weights)}
    identity = digest([checksum(stock.checkpoints[0]), stock.orientation])
    return Start(
        "the model to start from",
        identity,
        list(stock.names.structures),
        stock.intensities,
        stock.hounsfield,
        networks,
    )


def _checkpoint_weights(file: Path) -> Weights:
    return read_checkpoint(file)["network_weights"]
