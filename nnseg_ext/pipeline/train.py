"""`nnseg train`: every planned stage, then the choice among them, then the model folder."""

import contextlib
import io
import logging
import math
import time
from pathlib import Path

import torch
from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint

from nnseg_ext.data.files import digest
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.inference.checkpoints import BEST, FINAL, LATEST, read_checkpoint
from nnseg_ext.inference.folder import check_destination, save_model
from nnseg_ext.inference.segmenter import Options
from nnseg_ext.networks.devices import choose_device
from nnseg_ext.pipeline.report import report_file, write_training_report
from nnseg_ext.pipeline.selection import Selection, select
from nnseg_ext.planning.plans import PLANS_NAME, Plans
from nnseg_ext.planning.settings import format_duration
from nnseg_ext.planning.splits import FoldName
from nnseg_ext.progress import print_table
from nnseg_ext.training.fold import Fold
from nnseg_ext.training.fold_atlas import fold_atlas

log = logging.getLogger(__name__)


def train(
    dataset: int | str,
    out: Path,
    fold: FoldName = 0,
    device: str | None = None,
    workspace: Workspace | None = None,
) -> Selection:
    """Train what is not trained yet, keep what wins on validation, and write the model to `out`."""
    workspace, chosen = workspace or Workspace.from_environment(), choose_device(device)
    context = Fold(workspace, Plans.read(workspace.preprocessed / workspace.dataset_name(dataset)), fold)
    names = context.dataset.user_names
    origin = digest([context.signature(configuration) for configuration in context.stages])
    check_destination(out, origin)
    pending = [configuration for configuration in context.stages if not _is_trained(context, configuration)]
    if len(pending) < len(context.stages):
        log.info(f"Already trained: {', '.join(name for name in context.stages if name not in pending)}")

    for configuration in pending:
        expected = format_duration(context.plans.recipe(configuration).expected_seconds)
        log.info(f"Training the {context.role(configuration)} (about {expected})")
        started = time.monotonic()
        _train_stage(context, configuration, chosen)
        log.info(f"  done in {format_duration(time.monotonic() - started)}")

    atlas = fold_atlas(context, chosen) if context.plans.pipeline.experts else None
    selection = select(context, atlas, Options(chosen))
    scores = {
        column: {name: None if math.isnan(score) else round(score, 4) for name, score in values.items()}
        for column, values in selection.table.items()
    }
    report = {
        "notes": selection.notes,
        "validation_cases": len(context.split.validation),
        "validation": scores,
    }
    save_model(out, context.plans, names, selection.composition, context.weights, atlas, origin, report)
    write_training_report(report_file(out), context, selection, atlas, Options(chosen))

    if selection.table:
        title = (
            f"Dice in % on the validation cases ({len(context.split.validation)}), which also made the choice"
        )
        print_table(title, ("Structure", *selection.table), selection.rows())
    for note in (*selection.notes, f"The model is in {out}, and its report is {report_file(out)}"):
        log.info(note)
    return selection


def _is_trained(fold: Fold, configuration: str) -> bool:
    """Also refuses, before anything trains, a checkpoint that other plans left behind."""
    files = [file for name in (FINAL, LATEST, BEST) if (file := fold.folder(configuration) / name).exists()]
    if files:
        fold.check(read_checkpoint(files[0]), configuration, files[0])
    return bool(files) and files[0].name == FINAL


def _train_stage(fold: Fold, configuration: str, device: torch.device) -> None:
    """As `nnUNetv2_train --c` would, without its chatter."""
    torch.backends.cudnn.benchmark = True
    with fold.workspace.activated():
        with contextlib.redirect_stdout(io.StringIO()):
            trainer = get_trainer_from_args(
                fold.dataset_name,
                configuration,
                fold.name,
                fold.stages[configuration],
                PLANS_NAME,
                True,
                device,
            )
            trainer.quiet = True
            maybe_load_checkpoint(trainer, continue_training=True, validation_only=False)
        trainer.run_training()
