"""`nnseg train`: every planned stage, then the choice among them, then the model folder."""

import logging
import math
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from nnseg_ext.data.files import digest
from nnseg_ext.data.locks import locked
from nnseg_ext.data.outputs import RECEIPTS, Output
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.errors import InputError, enough_memory
from nnseg_ext.inference.folder import Trained, check_destination, save_model
from nnseg_ext.inference.segmenter import Options
from nnseg_ext.inference.typical import Typical, extents, typical_of
from nnseg_ext.pipeline.card import model_card
from nnseg_ext.pipeline.jobs import Engine, Job
from nnseg_ext.pipeline.report import report_file, write_training_report
from nnseg_ext.pipeline.selection import Selection, select
from nnseg_ext.pipeline.stage_jobs import stage_jobs
from nnseg_ext.pipeline.trial import Trial
from nnseg_ext.planning.plans import FINAL_PREFIX, ISOTROPIC, Plans
from nnseg_ext.planning.settings import format_duration
from nnseg_ext.planning.splits import FoldName
from nnseg_ext.progress import print_table
from nnseg_ext.stages.atlas import atlas_cases
from nnseg_ext.training.fold import Fold

log = logging.getLogger(__name__)


def train(
    dataset: int | str,
    out: str | Path,
    folds: Sequence[FoldName] = (0,),
    engine: Engine | None = None,
    workspace: Workspace | None = None,
    origin: str | None = None,
) -> Selection:
    """Train what is unfinished or out of date, keep what wins on validation, and write the model to `out`.

    Args:
        dataset: A planned data set's id or folder name.
        out: The model folder.
        folds: Fold numbers, or `all`. The model of several is their ensemble.
        engine: The device, the number of workers and the Slurm options.
        workspace: nnU-Net's three folders. By default those of the `nnUNet_*` variables.
        origin: A model in `out` may be followed if it has this one. By default it stands for plans and folds.

    Returns:
        What the model holds, and its validation scores.

    Raises:
        InputError: There are no plans, `out` holds something else, or training cannot go on.
    """
    out = Path(out)
    workspace, engine = workspace or Workspace.from_environment(), engine or Engine()
    plans = Plans.read(workspace.preprocessed / workspace.dataset_name(dataset))
    contexts = [Fold(workspace, plans, name) for name in dict.fromkeys(folds)]
    if len(contexts) > 1 and not all(context.split.validation for context in contexts):
        raise InputError(
            "Several folds need validation patients in each, or they would be the same. Give one."
        )
    origin = origin or origin_of(contexts)
    check_destination(out, origin)
    contexts[0].refresh()

    jobs: list[Job] = []
    for context in contexts:
        own = stage_jobs(context, engine.width)
        if len(contexts) > 1:
            title = f"{context.dataset_name} fold {context.name} validation"
            own.append(Job(title, partial(_validate, context), tuple(job.name for job in own)))
        jobs += own
    jobs.append(
        Job(
            "model",
            partial(_write_model_and_report, contexts, out.absolute(), origin),
            tuple(job.name for job in jobs),
        )
    )
    selection: Selection = engine.run(jobs, contexts[0].results / "slurm")["model"]

    if selection.table:
        cases = [case for context in contexts for case in context.split.validation]
        title = f"Dice in % on the validation cases, which also made the choice: {', '.join(cases)}"
        print_table(title, ("Structure", *selection.table), selection.rows())
    for note in (*selection.notes, f"The model is in {out}, and its report is {report_file(out)}"):
        log.info(note)
    return selection


def write_model(folds: Sequence[Fold], out: Path, device: torch.device, origin: str) -> Selection:
    """It may follow an earlier model of the same `origin` in `out`, and no other."""
    trials, first = [Trial(fold, Options(device)) for fold in folds], folds[0]
    with enough_memory("Validation", "Free some, or plan with a coarser spacing."):
        selection = select(trials)
    scores = {
        column: {name: None if math.isnan(score) else round(score, 4) for name, score in values.items()}
        for column, values in selection.table.items()
    }
    cases = sum(len(fold.split.validation) for fold in folds)
    runs = [fold.result() for fold in folds]
    facts = {
        "origin": origin,
        "runs": digest(runs),
        "folds": [fold.name for fold in folds],
        "report": {"notes": selection.notes, "validation_cases": cases, "validation": scores},
    }
    # Each fold's atlas is made from most of the same cases, so one serves the ensemble.
    trained = Trained(
        first.plans,
        first.dataset.user_names,
        selection.composition,
        lambda name: [
            fold.networks.get(FINAL_PREFIX + name, fold.networks[name]).weights() for fold in folds
        ],
        trials[0].atlas,
        _typical(first, device),
    )
    with locked(first.results, wait=True):
        save_model(
            Output(out, "train", receipts=_receipts(first) / out.resolve().name),
            trained,
            facts,
            first.dataset.description,
            model_card(folds, selection),
        )
    return selection


def _typical(fold: Fold, device: torch.device) -> dict[str, Typical]:
    """From the label maps that the atlas is made of."""
    (complete, pseudo), store, cases = atlas_cases(fold), fold.store(ISOTROPIC), []
    if pseudo:
        fold.pseudo_labels.prepare(pseudo, [ISOTROPIC], device)
    for name in complete + pseudo:
        case = fold.pseudo_labels.read(name, store) if name in pseudo else store.load(name)
        found = extents(case.labels[0].astype(np.uint8), case.frame.spacing.tolist())
        cases.append(
            {own: found[label] for own, label in fold.dataset.names.classes.items() if label in found}
        )
    return typical_of(cases)


def _write_model_and_report(folds: Sequence[Fold], out: Path, origin: str, device: torch.device) -> Selection:
    started = time.monotonic()
    selection = write_model(folds, out, device, origin)
    report = report_file(out)
    with Output(report.parent, "train", receipts=_receipts(folds[0])).writing(report.name) as draft:
        write_training_report(draft, folds, selection, device)
    log.info(f"  validation, the model and its report took {format_duration(time.monotonic() - started)}")
    return selection


def _receipts(fold: Fold) -> Path:
    """With the training, as a model is passed on and its report lies among the user's files."""
    return fold.results / RECEIPTS


def origin_of(folds: Sequence[Fold]) -> str:
    """The same for a training that goes on, or that follows a corrected label."""
    return digest([folds[0].plans.content, [fold.name for fold in folds]])


def _validate(fold: Fold, device: torch.device) -> None:
    Trial(fold, Options(device)).score_stages()
