"""The atlas of one fold, from its training cases and its locator."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch

from nnseg_ext.atlas.atlas import Atlas, Placement
from nnseg_ext.atlas.build import Example, build_atlas
from nnseg_ext.atlas.organs import Organ, find_organs
from nnseg_ext.data.files import digest
from nnseg_ext.data.grid import Box
from nnseg_ext.errors import InputError
from nnseg_ext.inference.segmenter import Options
from nnseg_ext.planning.plans import ISOTROPIC, LOCATOR
from nnseg_ext.planning.preprocessing import Prepared
from nnseg_ext.planning.store import StoredCase
from nnseg_ext.progress import track
from nnseg_ext.training.fold import Fold
from nnseg_ext.training.pseudo_labels import PseudoLabels

MAX_CASES = 64
MIN_DEVIATION = 0.05


def atlas_cases(fold: Fold) -> tuple[list[str], list[str]]:
    """The training cases that are labelled on every slice, and the ones that vote with pseudo-labels."""
    split = fold.split
    complete = [case for case in split.train if case not in split.sparse][:MAX_CASES]
    pseudo = split.sparse + split.unlabelled if fold.plans.pipeline.taught else []
    return complete, pseudo[: MAX_CASES - len(complete)]


def fold_atlas(fold: Fold, device: torch.device) -> Atlas:
    """Built once for each trained locator, and kept in its folder."""
    fold.checkpoint(LOCATOR)
    source = digest([fold.run(LOCATOR), fold.plans.pipeline.experts, fold.store(ISOTROPIC).signature])
    file = fold.folder(LOCATOR) / f"atlas_{source}.safetensors"
    if not file.exists():
        _build(fold, device).save(file)
    return Atlas.load(file)


def classical_atlas(fold: Fold) -> Atlas:
    """For the method without a network: every structure's map and usual intensities."""
    complete, _ = atlas_cases(fold)
    if not complete:
        raise InputError("The method classical needs scans that are labelled on every slice.")
    examples, intensities = [], defaultdict(list)
    for name in track(complete, "Atlas"):
        case = fold.store(ISOTROPIC).load(name)
        organs, image = _organs(case, list(fold.dataset.names.classes.values())), case.image[0]
        examples.append(Example(organs, organs, trusted=True))
        for label, voxels in case.structures.items():
            intensities[label].append(image[tuple(voxels.T)])
    spacing = fold.plans.configuration(ISOTROPIC)["spacing"][0]
    usual = {
        label: np.array([np.median(values := np.concatenate(samples)), max(values.std(), MIN_DEVIATION)])
        for label, samples in intensities.items()
    }
    return replace(build_atlas(examples, spacing, slack=spacing), intensities=usual)


def training_region(atlas: Atlas, case: StoredCase, label: int) -> Box | None:
    """Where the atlas puts an organ in a training case, going by the case's own labels."""
    if label not in atlas.maps:
        return None
    seen = _organs(case, list(atlas.maps))
    placement = Placement(seen[label].centre) if label in seen else atlas.place(seen).get(label)
    region = placement and atlas.maps[label].region(case.frame, placement)
    return region.box if region else None


def _organs(case: StoredCase, labels: list[int]) -> dict[int, Organ]:
    return find_organs(torch.as_tensor(case.labels[0]).cpu().numpy(), case.frame, labels)


def _build(fold: Fold, device: torch.device) -> Atlas:
    labels = [fold.dataset.names.classes[organ] for organ in fold.plans.pipeline.experts]
    locator = fold.segmenter(LOCATOR, Options(device, mirror=False))
    complete, pseudo = atlas_cases(fold)
    store, pseudo_labels = fold.store(ISOTROPIC), PseudoLabels(fold, device) if pseudo else None
    if pseudo_labels:
        pseudo_labels.prepare(pseudo, [ISOTROPIC])

    examples = []
    for name in track(complete + pseudo, "Atlas"):
        case = pseudo_labels.load(name, store) if pseudo_labels and name in pseudo else store.load(name)
        coarse = fold.store(LOCATOR).load(name)
        seen = locator.classes(Prepared(torch.from_numpy(coarse.image[:]), coarse.frame))
        located = find_organs(seen, coarse.frame, labels)
        undrawn = fold.dataset.not_annotated(name)
        voting = {label: organ for label, organ in _organs(case, labels).items() if label not in undrawn}
        examples.append(Example(voting, located, trusted=name in complete))
    spacing, slack = (fold.plans.configuration(name)["spacing"][0] for name in (ISOTROPIC, LOCATOR))
    return build_atlas(examples, spacing, slack)
