"""Starting a stage's trainer, and the names that nnU-Net knows the trainers by."""

import contextlib
import io
import logging
from pkgutil import resolve_name
from typing import TYPE_CHECKING

import torch
from torch import distributed

from nnseg_ext.data.files import read_json
from nnseg_ext.data.locks import locked
from nnseg_ext.inference.checkpoints import BEST, FINAL, LATEST
from nnseg_ext.planning.catalogue import METHODS, stage_types
from nnseg_ext.planning.settings import format_duration

if TYPE_CHECKING:
    from nnseg_ext.stages.network import NetworkStage

log = logging.getLogger(__name__)


def trainer_classes() -> dict[str, type]:
    """One for each stage that names its trainer, and for each method of the stage that does not."""
    classes = {}
    for kind in (kind for kind in stage_types() if kind.trains):
        own = getattr(kind, "trainer", None)
        for method, spec in ({None: METHODS["supervised"]} if own else METHODS).items():
            if name := own or spec.trainer:
                classes[name] = type(
                    name, (resolve_name(spec.loop),), {"stage_type": kind, "method_name": method}
                )
    return classes


def train_stage(stage: "NetworkStage", device: torch.device) -> None:
    """As `nnUNetv2_train --c` would, without its chatter. A stage that is out of date starts anew."""
    fold, folder = stage.fold, stage.folder
    # Processes that split a batch train together, and the first holds the lock for all.
    helps = distributed.is_initialized() and distributed.get_rank() > 0
    with contextlib.nullcontext() if helps else locked(folder, wait=True), fold.workspace.activated():
        if stage.is_current():
            return
        file = next((file for name in (FINAL, LATEST, BEST) if (file := folder / name).exists()), None)
        changes = stage.changes(file) if file else []
        again = f" again, after a change to {' and '.join(changes)}" if changes else ""
        log.info(
            f"{'Continuing' if file and not changes else 'Training'} the {stage.role} of fold {fold.name}"
            f"{' further' if stage.recipe.start else again} "
            f"(about {format_duration(stage.recipe.expected_seconds)} in all)"
        )
        torch.backends.cudnn.benchmark = True
        with contextlib.redirect_stdout(io.StringIO()):
            trainer = trainer_classes()[stage.trainer_name](
                read_json(fold.preprocessed / f"{stage.owner}.json") | {"continue_training": True},
                stage.name,
                fold.name,
                read_json(fold.preprocessed / "dataset.json"),
                device,
            )
            trainer.quiet = True
            if file and not changes:
                trainer.load_checkpoint(str(file))
        trainer.run_training()
