"""The atlas of one fold, from its training cases and its locator."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch

from nnseg_ext.atlas.atlas import Atlas
from nnseg_ext.atlas.build import AtlasCase, build_atlas
from nnseg_ext.atlas.organs import Organ, find_organs
from nnseg_ext.data.artifacts import Key, remembered
from nnseg_ext.geometry.frame import Frame
from nnseg_ext.inference.model import Experts, ScanCache
from nnseg_ext.planning.plans import ISOTROPIC, LOCATOR
from nnseg_ext.progress import track
from nnseg_ext.stages.base import Section, Stage, View

if TYPE_CHECKING:
    from nnseg_ext.planning.case_store import StoredCase
    from nnseg_ext.planning.plans import Plans
    from nnseg_ext.training.fold import Fold

ATLAS = "atlas"
MAX_CASES = 64


class OrganAtlas(Stage):
    title, has_atlas = ATLAS, True

    @classmethod
    def names(cls, plans: Plans) -> list[str]:
        return [ATLAS] if plans.pipeline.experts else []

    @property
    def needs(self) -> list[str]:
        return [*self.fold.networks[LOCATOR].needs, LOCATOR]

    def atlas(self, device: torch.device) -> Atlas:
        fold = self.fold
        fold.networks[LOCATOR].checkpoint()
        key = Key.of(self.result(), fold.plans.pipeline.experts, fold.store(ISOTROPIC).signature)
        return remembered(self.record, key, partial(self._build, device))

    def _build(self, device: torch.device) -> Atlas:
        fold = self.fold
        labels = [fold.dataset.names.classes[organ] for organ in fold.plans.pipeline.experts]
        locator, store = fold.networks[LOCATOR].segmenter(device), fold.store(ISOTROPIC)
        complete, pseudo = atlas_cases(fold)
        if pseudo:
            fold.pseudo_labels.prepare(pseudo, [ISOTROPIC], device)

        cases = []
        for name in track(complete + pseudo, "Atlas"):
            case = fold.pseudo_labels.read(name, store) if name in pseudo else store.load(name)
            coarse = fold.store(LOCATOR).load(name)
            located = find_organs(locator.classes(coarse.prepared()), coarse.frame, labels)
            undrawn = fold.dataset.not_annotated(name)
            voting = {
                label: organ for label, organ in organs_of(case, labels).items() if label not in undrawn
            }
            cases.append(AtlasCase(voting, located, trusted=name in complete))
        spacing, slack = (fold.plans.configurations[name].voxel_edge for name in (ISOTROPIC, LOCATOR))
        return build_atlas(cases, spacing, slack)

    def report(self, device: torch.device) -> Section | None:
        atlas, dataset, split = self.atlas(device), self.fold.dataset, self.fold.split
        if not atlas.maps:
            return None
        case = (split.validation or split.train)[0]
        scan, truth = dataset.read(dataset.cases[case])
        assert truth is not None
        experts, frame = (
            Experts(self.fold.networks[LOCATOR].segmenter(device), atlas, {}),
            Frame.of(scan.grid),
        )
        placements = experts.locate(ScanCache(scan)).placements
        coverage = atlas.coverage(placements, frame, truth.voxels)
        labels, heat = np.zeros(frame.shape, np.uint8), np.zeros(frame.shape, np.float32)
        for label, placement in placements.items():
            probability = atlas.maps[label].on_frame(frame, placement.centre)
            labels[probability > heat] = label
            np.maximum(heat, probability, out=heat)

        placed_by = {
            label: "its neighbours" if each.uncertainty else "the locator"
            for label, each in placements.items()
        }
        rows = [
            (
                name,
                placed_by.get(label, "nothing"),
                f"{atlas.maps[label].margin:.0f}",
                f"{100 * coverage[label]:.1f}" if label in coverage else "-",
            )
            for name, label in dataset.names.classes.items()
            if label in atlas.maps
        ]
        centres = [placement.centre for placement in placements.values()] or [frame.spacing * frame.shape / 2]
        point = np.clip(np.median(centres, axis=0) / frame.spacing, 0, np.subtract(frame.shape, 1)).astype(
            int
        )
        role = "a validation case" if split.validation else "a training case, so its coverage is optimistic"
        return Section(
            "The atlas over a scan",
            "Each voxel has the colour of its likeliest organ, the stronger the likelier.",
            ["Organ", "Placed by", "Margin (mm)", "Coverage in this scan (%)"],
            rows,
            text_columns=2,
            views=[View(f"{case}, {role}", scan, labels, point.tolist(), heat)],
        )


def atlas_cases(fold: Fold) -> tuple[list[str], list[str]]:
    """The training cases that are labelled on every slice, and the ones that vote with pseudo-labels."""
    split = fold.split
    complete = [case for case in split.train if case not in split.sparse][:MAX_CASES]
    pseudo = split.sparse + split.unlabelled if fold.plans.pipeline.taught else []
    return complete, pseudo[: MAX_CASES - len(complete)]


def organs_of(case: StoredCase, labels: list[int]) -> dict[int, Organ]:
    return find_organs(torch.as_tensor(case.labels[0]).cpu().numpy(), case.frame, labels)
