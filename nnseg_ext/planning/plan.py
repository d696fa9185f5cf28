"""`nnseg plan`: fingerprint, plans and preprocessing."""

import json
import logging
import math
import time
from collections.abc import Collection
from pathlib import Path

from nnseg_ext.data.artifacts import RECORDS, remembered
from nnseg_ext.data.dataset import Dataset
from nnseg_ext.data.files import digest, read_json, write_json
from nnseg_ext.data.locks import LOCK, locked
from nnseg_ext.data.outputs import Output
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.errors import InputError
from nnseg_ext.networks.devices import choose_device
from nnseg_ext.planning.fingerprint import Fingerprint, take_fingerprint
from nnseg_ext.planning.hardware import Hardware, RememberedHardware, local_hardware
from nnseg_ext.planning.planner import Planner
from nnseg_ext.planning.plans import PLANS_NAME, Plans
from nnseg_ext.planning.refresh import preprocess, remove_other_cases
from nnseg_ext.planning.settings import Settings, load_settings
from nnseg_ext.planning.splits import SPLITS_FILE, Cohort, write_splits
from nnseg_ext.planning.start import STARTS, Start, write_starts
from nnseg_ext.progress import print_table

log = logging.getLogger(__name__)

# Preprocessing and the speed trials, as measured against the fingerprint of the same scans.
PREPROCESSING_PER_FINGERPRINT, TRIAL_SECONDS = 2, 10
# How long the trials wait for a busy processor: in seconds, and as a share of the budget.
MAX_PATIENCE, PATIENCE_SHARE = 60, 0.1


def plan(
    dataset: int | str,
    settings: Settings | None = None,
    budget: float | None = None,
    device: str | None = None,
    workspace: Workspace | None = None,
    hardware: Hardware | None = None,
    spent: float = 0,
    start: Start | None = None,
    trained: Collection[str] | None = None,
    refit: bool = False,
) -> Plans:
    """Plan and preprocess a raw data set.

    Args:
        dataset: Its id or folder name.
        settings: From `load_settings`. By default the planner decides everything.
        budget: Seconds for this and the training together.
        device: The one that will train: `cuda`, `mps` or `cpu`. By default the best one present.
        workspace: nnU-Net's three folders. By default those of the `nnUNet_*` variables.
        hardware: Gives the networks' speeds, in place of timing them.
        spent: Seconds of the budget that have gone already.
        start: Trained networks to go on from.
        trained: If those are an earlier round's, the cases that they trained on.
        refit: End by training on the validation patients too, unless the settings say otherwise.

    Returns:
        The plans, which are also in `nnsegPlans.json`.

    Raises:
        InputError: A file of the data set or a setting cannot be used.
    """
    started = time.monotonic()
    settings, workspace = settings or load_settings(), workspace or Workspace.from_environment()
    raw = Dataset(workspace.raw / workspace.dataset_name(dataset))
    folder = workspace.preprocessed / raw.folder.name

    records, patience = folder / RECORDS / "timings", min(MAX_PATIENCE, PATIENCE_SHARE * (budget or math.inf))
    hardware = hardware or RememberedHardware(local_hardware(choose_device(device), patience), records)
    timed_before = isinstance(hardware, RememberedHardware) and hardware.has_timings

    with locked(folder):
        # A stage that is training reads the files which this would replace.
        for lock in (workspace.results / raw.folder.name).glob(f"*__{PLANS_NAME}__*/fold_*/{LOCK}"):
            with locked(lock.parent):
                pass
        fingerprint = describe(raw, folder)
        spent += (time.monotonic() - started) * (1 + PREPROCESSING_PER_FINGERPRINT)
        spent += 0 if timed_before else TRIAL_SECONDS
        # The first timing stays, or planning again would move every stage by a few steps and so outdate it.
        spent = remembered(records / digest([hardware.name, raw.signature()]), None, lambda: spent)
        splits = read_json(folder / SPLITS_FILE) if (folder / SPLITS_FILE).exists() else None
        if trained is not None:
            needed = settings.min_validation_patients
            splits = Cohort.of(fingerprint).grow_splits(splits or [], trained, settings.folds, needed)
        planner = Planner(
            raw,
            fingerprint,
            settings,
            hardware,
            budget,
            spent,
            start=start,
            validation=splits[0]["val"] if splits else None,
            refits=refit,
        )
        with workspace.activated():
            plans = planner.plan()
        print_table(f"Plans for {raw.folder.name}", ("", "Decision", "Why"), plans.pipeline.decision_rows())
        if start:
            write_starts(start, plans, raw.names, folder)
        if trained is not None:
            write_json(folder / SPLITS_FILE, splits)
        file = write_plans(raw, planner.cohort, plans, folder, settings)
        used = {recipe.start for recipe in plans.recipes.values()}
        for weights in (folder / STARTS).glob("*"):
            if weights.stem not in used:
                weights.unlink()
    log.info(f"Plans are in {file}")
    if not start and any((workspace.results / raw.folder.name).glob(f"*__{PLANS_NAME}__*/fold_*/*.pth")):
        log.warning("Stages that were trained with earlier plans train again if their plans have changed.")
    return plans


def describe(raw: Dataset, folder: Path) -> Fingerprint:
    """Take the fingerprint, and leave it in the preprocessed folder, where nnU-Net's planner looks."""
    fingerprint = take_fingerprint(raw, folder / RECORDS / "fingerprint")
    # nnU-Net's own planner shares this file, so it describes what the data set's own reader sees.
    if not (shared := folder / "dataset_fingerprint.json").exists():
        reoriented = "Reorient" in raw.description.get("overwrite_image_reader_writer", "")
        write_json(shared, fingerprint.for_nnunet(reoriented))
    return fingerprint


def write_plans(raw: Dataset, cohort: Cohort, plans: Plans, folder: Path, settings: Settings) -> Path:
    """Preprocess for the plans, and write them with their folds."""
    splits = _splits(folder, cohort, settings) if plans.pipeline.validates else None
    # Without the plans file nothing trains, so preprocessing that was cut short is never used.
    file = folder / f"{plans.name}.json"
    if file.exists() and read_json(file) != plans.to_json():
        withdraw_plans(file)
    remove_other_cases(cohort, plans, folder)
    preprocess(raw, cohort, plans, folder)
    write_splits(folder, cohort, splits)
    write_json(folder / "dataset.json", raw.description)
    _guarded(folder).write_text(file.name, json.dumps(plans.content, indent=2) + "\n")
    return file


def withdraw_plans(file: Path) -> None:
    """nnU-Net's users edit plans by hand, and those are kept."""
    _guarded(file.parent).withdraw(file.name)


def _guarded(folder: Path) -> Output:
    return Output(folder, "plan")


def _splits(folder: Path, cohort: Cohort, settings: Settings) -> list[dict[str, list[str]]]:
    """Folds that exist are kept, as nnU-Net keeps them."""
    file = folder / SPLITS_FILE
    if not file.exists():
        return cohort.validation_splits(settings.folds, settings.min_validation_patients)
    splits = read_json(file)
    cohort.check(splits, file)
    used = {case for split in splits for case in (*split["train"], *split["val"])}
    if unused := sorted(cohort.labelled.keys() - used):
        raise InputError(
            f"{file}: no fold has {', '.join(unused)}. Add them, or delete the file for new folds."
        )
    return splits
