"""`nnseg export`."""

import logging
import shutil
import zipfile
from pathlib import Path

import torch

from nnseg_ext.data.dataset import user_names
from nnseg_ext.data.files import read_json, staged, write_json
from nnseg_ext.errors import InputError
from nnseg_ext.geometry.resampling import CPU
from nnseg_ext.inference import folder
from nnseg_ext.inference.checkpoints import FINAL
from nnseg_ext.inference.segmenter import Options
from nnseg_ext.networks.catalogue import is_nnunets
from nnseg_ext.planning.plans import ISOTROPIC

log = logging.getLogger(__name__)


def export(model: str | Path, out: str | Path, stock: bool = False) -> Path:
    """Write a model as one file, which holds no scan, case name or path.

    Args:
        model: A model from `train` or `run`.
        out: The new file.
        stock: Write the generalist alone, as a folder that plain nnU-Net runs.

    Returns:
        `out`.

    Raises:
        InputError: The model is damaged, or `out` exists.
    """
    model, out = Path(model), Path(out)
    if out.exists() or out.is_symlink():
        raise InputError(f"{out} exists. Choose another name.")
    with folder.open_model(model) as stored, staged(out) as draft:
        _check(stored, model)
        (_write_stock if stock else _write_archive)(stored, draft)
    log.info(f"Exported to {out}")
    return out


def _check(stored: folder.Stored, model: Path) -> None:
    """Whoever gets a damaged model could not mend it, so each network is built as prediction builds it."""
    trained = stored.trained
    user_names(read_json(stored.root / folder.DESCRIPTION))
    for name in trained.configurations:
        try:
            trained.segmenter(name, Options(CPU, exact=True))
        except InputError as error:
            raise InputError(f"{model}: {name}: {error}") from error
        if not all(weight.isfinite().all() for fold in trained.weights(name) for weight in fold.values()):
            raise InputError(f"{model}: the weights of {name} are damaged. Copy the model again.")


def _write_archive(stored: folder.Stored, file: Path) -> None:
    """Only the model's own files, whatever else was put into its folder."""
    trained, folds = stored.trained, stored.manifest["folds"]
    names = [
        folder.CARD,
        folder.MANIFEST,
        folder.PLANS,
        folder.DESCRIPTION,
        *[folder.ATLAS] * bool(trained.atlas),
    ]
    names += [folder.weights_name(name, fold) for name in trained.configurations for fold in folds]
    with zipfile.ZipFile(file, "w") as archive:
        for name in names:
            with (
                (stored.root / name).open("rb") as source,
                archive.open(name, "w", force_zip64=True) as target,
            ):
                shutil.copyfileobj(source, target)


def _write_stock(stored: folder.Stored, target: Path) -> None:
    trained = stored.trained
    configuration = trained.plans.configurations[ISOTROPIC]
    if not trained.configurations or not is_nnunets(configuration):
        raise InputError(
            "This model's main network is none of nnU-Net's own networks. Export it without --stock."
        )
    write_json(
        target / "plans.json",
        trained.plans.to_json() | {"configurations": {ISOTROPIC: configuration.to_json()}},
    )
    write_json(target / "dataset.json", read_json(stored.root / folder.DESCRIPTION))
    (target / folder.CARD).write_bytes((stored.root / folder.CARD).read_bytes())
    for fold, weights in zip(stored.manifest["folds"], trained.weights(ISOTROPIC), strict=True):
        checkpoint = {
            "network_weights": weights,
            "trainer_name": "nnUNetTrainer",
            "init_args": {"configuration": ISOTROPIC},
            "inference_allowed_mirroring_axes": trained.plans.recipes[ISOTROPIC].mirror_axes or None,
        }
        (target / f"fold_{int(fold) if fold != 'all' else fold}").mkdir()
        torch.save(checkpoint, target / f"fold_{fold}" / FINAL)
    numbers = ", ".join(f"{label} {name}" for name, label in trained.names.classes.items())
    log.info(f"This is one network, with no experts or largest-component rule. nnU-Net writes: {numbers}.")
