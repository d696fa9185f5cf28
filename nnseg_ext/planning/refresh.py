"""Keeping a data set's preprocessed cases up to date with its plans and its raw files."""

import logging
import shutil
from functools import cache, partial
from pathlib import Path

import torch

from nnseg_ext.data.artifacts import Key, remembered
from nnseg_ext.data.dataset import Case, Dataset
from nnseg_ext.data.files import staged
from nnseg_ext.data.sparse import annotated_slices
from nnseg_ext.errors import StalePlansError
from nnseg_ext.planning.case_store import CaseStore
from nnseg_ext.planning.catalogue import graph
from nnseg_ext.planning.plans import ISOTROPIC, Plans
from nnseg_ext.planning.preprocessing import Preprocessor
from nnseg_ext.planning.splits import Cohort
from nnseg_ext.progress import MAX_WORKERS, map_cases

log = logging.getLogger(__name__)


def preprocess(raw: Dataset, cohort: Cohort, plans: Plans, folder: Path) -> None:
    """Preprocess what is missing or has changed, and nothing else."""
    stores, signatures, stages = _stores(plans, folder), raw.case_signatures, graph(plans)

    def update(case: Case) -> None:
        read = cache(partial(raw.read, case))

        def save(name: str) -> None:
            scan, labels = read()
            if labels and (labels.voxels.max() == raw.names.ignore) != (case.name in cohort.sparse):
                raise StalePlansError(
                    f"{case.label}: it gained or lost its unannotated part. Run `nnseg plan` again."
                )
            prepared = Preprocessor(plans.configurations[name], plans.intensities).prepare(scan)
            annotation = raw.annotation(case, labels) if labels else None
            scribbled = annotation is not None and not any(
                own[:, 1:].any() for own in annotation.whole_slices()
            )
            stores[name].save(case.name, prepared, annotation.codes if annotation else None, scribbled)
            if case.label and labels and name == ISOTROPIC:
                annotated = annotated_slices(labels.voxels, raw.names.ignore)
                if collisions := prepared.frame.slice_collisions(annotated):
                    log.warning(f"{case.name}: {collisions} annotated slices collide with another in {name}.")
                with staged(folder / "gt_segmentations" / f"{case.name}{raw.ending}") as draft:
                    shutil.copyfile(case.label, draft)

        for name, store in stores.items():
            if not case.label and name in stages and not stages[name].reads_unlabelled(plans, name):
                continue
            record = store.records / case.name
            if not ((store.labelled if case.label else store.unlabelled) / f"{case.name}.pkl").exists():
                record.unlink(missing_ok=True)
            remembered(record, Key.of(store.signature, signatures[case.name]), partial(save, name))

    names = [*cohort.labelled, *(cohort.unlabelled if plans.pipeline.unlabelled_limit else ())]
    # Cases run side by side, and threads within each would only wait for one another.
    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads // MAX_WORKERS, 1))
    try:
        map_cases(update, [raw.cases[name] for name in names], "Preprocessing")
    finally:
        torch.set_num_threads(threads)


def remove_other_cases(cohort: Cohort, plans: Plans, folder: Path) -> None:
    """nnU-Net's own trainer would take every file that it finds for a case."""
    for store in _stores(plans, folder).values():
        for place, cases in ((store.labelled, cohort.labelled), (store.unlabelled, cohort.unlabelled)):
            for file in place.glob("*"):
                if file.stem.removesuffix("_seg") not in cases:
                    file.unlink()


def _stores(plans: Plans, folder: Path) -> dict[str, CaseStore]:
    configurations = plans.content["configurations"]
    return {
        name: CaseStore(folder, plans, name)
        for name, own in configurations.items()
        if "data_identifier" in own
    }
