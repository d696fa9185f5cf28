"""The atlas of one fold, from its training cases and its locator."""

import numpy as np
import torch

from nnseg_ext.atlas.atlas import Atlas, Placement
from nnseg_ext.atlas.build import Example, build_atlas
from nnseg_ext.atlas.organs import Organ, find_organs
from nnseg_ext.data.files import digest, stamp
from nnseg_ext.data.grid import Box
from nnseg_ext.inference.segmenter import Options
from nnseg_ext.planning.plans import ISOTROPIC, LOCATOR
from nnseg_ext.planning.preprocessing import Prepared
from nnseg_ext.planning.store import StoredCase
from nnseg_ext.progress import track
from nnseg_ext.training.fold import Fold
from nnseg_ext.training.pseudo_labels import PseudoLabels

MAX_CASES = 64


def atlas_cases(fold: Fold) -> tuple[list[str], list[str]]:
    """The training cases that are labelled on every slice, and the ones that vote with pseudo-labels."""
    split = fold.split
    complete = [case for case in split.train if case not in split.sparse][:MAX_CASES]
    pseudo = split.sparse + split.unlabelled if fold.plans.pipeline.semi_supervised else []
    return complete, pseudo[: MAX_CASES - len(complete)]


def fold_atlas(fold: Fold, device: torch.device) -> Atlas:
    """Built once for each trained locator, and kept in its folder."""
    experts = fold.plans.pipeline.experts
    file = fold.folder(LOCATOR) / f"atlas_{digest([stamp(fold.checkpoint(LOCATOR)), experts])}.safetensors"
    if not file.exists():
        _build(fold, device).save(file)
    return Atlas.load(file)


def training_region(atlas: Atlas, case: StoredCase, label: int) -> Box | None:
    """Where the atlas puts an organ in a training case, going by the case's own labels."""
    if label not in atlas.maps:
        return None
    seen = _organs(case, list(atlas.maps))
    placement = Placement(seen[label].centre) if label in seen else atlas.place(seen).get(label)
    region = placement and atlas.maps[label].region(case.frame, placement)
    return region.box if region else None


def _organs(case: StoredCase, labels: list[int]) -> dict[int, Organ]:
    return find_organs(np.asarray(case.labels[0]), case.frame, labels)


def _build(fold: Fold, device: torch.device) -> Atlas:
    labels = [fold.dataset.names.classes[organ] for organ in fold.plans.pipeline.experts]
    locator = fold.segmenter(LOCATOR, Options(device, mirror=False))
    complete, pseudo = atlas_cases(fold)
    cases = {name: fold.store(ISOTROPIC).load(name) for name in complete}
    if pseudo:
        pseudo_labels = PseudoLabels(fold, device)
        pseudo_labels.prepare(pseudo, ISOTROPIC)
        cases |= {name: pseudo_labels.load(name, ISOTROPIC) for name in pseudo}

    examples = []
    for name, case in track(cases.items(), "Atlas", len(cases)):
        coarse = fold.store(LOCATOR).load(name)
        located = locator.find_organs(Prepared(torch.from_numpy(coarse.image[:]), coarse.frame), labels)
        undrawn = fold.dataset.not_annotated(name)
        voting = {label: organ for label, organ in _organs(case, labels).items() if label not in undrawn}
        examples.append(Example(voting, located, trusted=name in complete))
    spacing, slack = (fold.plans.configuration(name)["spacing"][0] for name in (ISOTROPIC, LOCATOR))
    return build_atlas(examples, spacing, slack)
