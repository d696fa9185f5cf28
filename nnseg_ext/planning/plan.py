"""`nnseg plan`: fingerprint, plans and preprocessing."""

import logging
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from nnseg_ext.data.dataset import Case, Dataset
from nnseg_ext.data.files import read_json, staged, write_json
from nnseg_ext.data.sparse import annotated_slices
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.errors import InputError
from nnseg_ext.networks.devices import choose_device
from nnseg_ext.planning.fingerprint import take_fingerprint
from nnseg_ext.planning.hardware import Hardware, LocalHardware
from nnseg_ext.planning.planner import Planner
from nnseg_ext.planning.plans import ISOTROPIC, PLANS_NAME, Plans
from nnseg_ext.planning.preprocessing import Preprocessor
from nnseg_ext.planning.settings import Settings, load_settings
from nnseg_ext.planning.splits import SPLITS_FILE, Cohort, write_splits
from nnseg_ext.planning.store import Store
from nnseg_ext.progress import map_cases, print_table

log = logging.getLogger(__name__)

# Preprocessing and the speed trials, as measured against the fingerprint of the same scans.
PREPROCESSING_PER_FINGERPRINT, TRIAL_SECONDS = 5, 15


def plan(
    dataset: int | str,
    settings: Settings | None = None,
    budget: float | None = None,
    device: str | None = None,
    workspace: Workspace | None = None,
    hardware: Hardware | None = None,
    spent: float = 0,
) -> Plans:
    """Plan and preprocess a raw data set.

    `budget` is in seconds, for this and the training together, and `spent` is what has gone of it already.
    """
    started = time.monotonic()
    settings, workspace = settings or load_settings(), workspace or Workspace.from_environment()
    hardware = hardware or LocalHardware(choose_device(device))
    raw = Dataset(workspace.raw / workspace.dataset_name(dataset))
    folder = workspace.preprocessed / raw.folder.name

    fingerprint = take_fingerprint(raw)
    # nnU-Net's own planner shares this file, so it describes what the data set's own reader sees.
    if not (shared := folder / "dataset_fingerprint.json").exists():
        reoriented = "Reorient" in raw.description.get("overwrite_image_reader_writer", "")
        write_json(shared, fingerprint.for_nnunet(reoriented))
    spent += (time.monotonic() - started) * (1 + PREPROCESSING_PER_FINGERPRINT) + TRIAL_SECONDS
    planner = Planner(raw, fingerprint, settings, hardware, budget, spent)
    with workspace.activated():
        plans = planner.plan()
    splits = _splits(folder, planner.cohort, settings.folds) if plans.pipeline.validates else None
    print_table(f"Plans for {raw.folder.name}", ("", "Decision", "Why"), plans.pipeline.decision_rows())

    # Without the plans file nothing trains, so preprocessing that was cut short is never used.
    file = folder / f"{PLANS_NAME}.json"
    file.unlink(missing_ok=True)
    names = [*planner.cohort.labelled, *(planner.cohort.unlabelled if plans.pipeline.semi_supervised else ())]
    _preprocess(raw, [raw.cases[name] for name in names], plans, folder)
    write_splits(folder, planner.cohort, splits)
    write_json(folder / "dataset.json", raw.description)
    write_json(file, plans.content)
    log.info(f"Plans are in {file}")
    if any((workspace.results / raw.folder.name).glob(f"*__{PLANS_NAME}__*/fold_*/*.pth")):
        log.warning("Stages that were trained with earlier plans continue only if their plans are unchanged.")
    return plans


def _splits(folder: Path, cohort: Cohort, folds: int) -> list[dict[str, list[str]]]:
    """Folds that exist are kept, as nnU-Net keeps them."""
    file = folder / SPLITS_FILE
    if not file.exists():
        return cohort.make_splits(folds)
    splits = read_json(file)
    cohort.check(splits, file)
    used = {case for split in splits for case in (*split["train"], *split["val"])}
    if unused := sorted(cohort.labelled.keys() - used):
        raise InputError(
            f"{file}: no fold has {', '.join(unused)}. Add them, or delete the file for new folds."
        )
    return splits


def _preprocess(raw: Dataset, cases: Sequence[Case], plans: Plans, folder: Path) -> None:
    names = [name for name, own in plans.content["configurations"].items() if "data_identifier" in own]
    targets = {name: (Preprocessor(plans, name), Store(folder, plans, name)) for name in names}
    for _, store in targets.values():
        for old in (store.labelled, store.unlabelled):
            shutil.rmtree(old, ignore_errors=True)

    def preprocess(case: Case) -> None:
        scan, labels = raw.read(case)
        for name, (preprocessor, store) in targets.items():
            prepared = preprocessor.prepare(scan)
            store.save(case.name, prepared, labels.voxels if labels else None)
            if labels and name == ISOTROPIC:
                annotated = annotated_slices(labels.voxels, raw.names.ignore)
                if collisions := prepared.frame.slice_collisions(annotated):
                    log.warning(f"{case.name}: {collisions} annotated slices collide with another in {name}.")
        if case.label:
            with staged(folder / "gt_segmentations" / f"{case.name}{raw.ending}") as draft:
                shutil.copyfile(case.label, draft)

    map_cases(preprocess, cases, "Preprocessing")
