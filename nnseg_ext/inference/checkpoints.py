"""Reading nnU-Net checkpoints."""

import os
import pickle
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnseg_ext.data.files import staged, stamp
from nnseg_ext.errors import InputError

FINAL, BEST, LATEST = "checkpoint_final.pth", "checkpoint_best.pth", "checkpoint_latest.pth"

# nnU-Net's own trainers log NumPy numbers, and NumPy 1 and 2 pickle those under different names.
_SCALAR = np.float64(0).__reduce__()[0]
_NUMPY_GLOBALS: list[Any] = [
    *((_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    *(type(np.dtype(kind)) for kind in ("f2", "f4", "f8", "i4", "i8")),
    np.dtype,
]


def fold_folders(model: Path) -> list[Path]:
    """Of a folder from `nnUNetv2_train`: the numbered folds or, without any, the fold `all`."""
    numbered = [
        folder
        for folder in sorted(model.glob("fold_[0-9]*"))
        if folder.name[5:].isdecimal() and folder.is_dir()
    ]
    return numbered or list(model.glob("fold_all"))


def finished_folds(model: Path) -> list[Path]:
    """Their final checkpoints. An ensemble that lacks one of its folds would be another model."""
    if not (folds := fold_folders(model)):
        raise InputError(f"{model} is no model: it has no fold of nnU-Net's.")
    if unfinished := [folder.name for folder in folds if not (folder / FINAL).is_file()]:
        raise InputError(
            f"{model}: {', '.join(unfinished)} did not finish, and has no {FINAL}. Train it to its end, or "
            "move it away."
        )
    return [folder / FINAL for folder in folds]


def write_checkpoint(file: Path, content: dict[str, Any]) -> None:
    with staged(file) as draft, draft.open("wb") as stream:
        torch.save(content, stream)
        # A node that loses power must not find the new name on a file that never reached the disk.
        stream.flush()
        os.fsync(stream.fileno())


def read_checkpoint(file: Path) -> dict[str, Any]:
    """Runs no code from the file."""
    try:
        with torch.serialization.safe_globals(_NUMPY_GLOBALS):
            return torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise InputError(
            f"{file}: damaged, or holds more than weights and numbers. Copy it again."
        ) from error


def provenance(checkpoint: Path) -> dict[str, Any]:
    """What our trainers add: a `version`, the `run` and what it was `made_from`."""
    return _records(checkpoint, stamp(checkpoint))[0]


def training_history(checkpoint: Path) -> dict[str, list[float]]:
    """What nnU-Net's logger holds for each epoch."""
    return _records(checkpoint, stamp(checkpoint))[1]


@lru_cache(maxsize=1024)
def _records(checkpoint: Path, _stamp: str) -> tuple[dict[str, Any], dict[str, list[float]]]:
    content = read_checkpoint(checkpoint)
    return content["init_args"].get("nnseg", {}), content["logging"]
