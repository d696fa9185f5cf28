"""One fold's stages on its validation cases. Each case's scores are kept, so no work is done twice."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, TypeVar

import numpy as np

from nnseg_ext.atlas.atlas import Atlas
from nnseg_ext.data.components import keep_largest_pieces
from nnseg_ext.data.files import digest, remembered
from nnseg_ext.data.volumes import Volume
from nnseg_ext.evaluation.overlap import count_overlaps
from nnseg_ext.inference.folder import Trained
from nnseg_ext.inference.labelling import Labelling, fuse
from nnseg_ext.inference.model import Composition, Model, Predictor, Preparer
from nnseg_ext.inference.segmenter import Options
from nnseg_ext.planning.plans import ISOTROPIC, REFINER, TEACHER
from nnseg_ext.progress import track
from nnseg_ext.training.fold import Fold
from nnseg_ext.training.fold_atlas import classical_atlas, fold_atlas

EXPERT = "expert"

Candidate = tuple[str, bool]
"""A configuration or EXPERT, and whether only its largest piece is kept."""
ByStructure = dict[str, float]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Trial:
    fold: Fold
    options: Options

    @cached_property
    def atlas(self) -> Atlas | None:
        if not self.fold.stages:
            return classical_atlas(self.fold)
        return fold_atlas(self.fold, self.options.device) if self.fold.plans.pipeline.experts else None

    @cached_property
    def planned(self) -> Composition:
        pipeline, classes = self.fold.plans.pipeline, self.fold.dataset.names.classes
        return Composition(
            base=REFINER if REFINER in self.fold.stages else ISOTROPIC,
            experts=[organ for organ in pipeline.experts if self.atlas and classes[organ] in self.atlas.maps],
            largest_component=pipeline.largest_component,
        )

    def score_stages(self) -> list[tuple[dict[Candidate, ByStructure], ByStructure]]:
        """For each case, the Dice of each candidate, and the atlas's coverage."""
        return self._each_case("Choosing stages", [], self._score_stages)

    def score_model(self, parts: Composition) -> list[ByStructure]:
        model, structures = (
            cache(lambda: self._trained(parts).predictor(self.options)),
            self.fold.dataset.names.structures,
        )

        def score(case: str, scan: Volume, truth: np.ndarray) -> ByStructure:
            return self._dice(case, truth, model().segment(scan), list(structures))

        return self._each_case("Scoring the model", parts.model_dump(), score)

    def _trained(self, parts: Composition) -> Trained:
        fold = self.fold
        return Trained(fold.plans, fold.dataset.names, parts, lambda name: [fold.weights(name)], self.atlas)

    @cached_property
    def _bases(self) -> dict[str, Predictor]:
        alone = {
            name: self._trained(Composition(base=name, experts=[], largest_component=[]))
            for name in (TEACHER, ISOTROPIC, REFINER)
            if name in self.fold.stages or name == ISOTROPIC
        }
        return {
            name: (replace(trained, atlas=None) if self.fold.stages else trained).predictor(self.options)
            for name, trained in alone.items()
        }

    @cached_property
    def _whole(self) -> Model:
        return self._trained(self.planned).model(self.options)

    def _each_case(
        self, title: str, question: Any, score: Callable[[str, Volume, np.ndarray], Result]
    ) -> list[Result]:
        fold, dataset = self.fold, self.fold.dataset
        folder = (
            fold.workspace.results
            / fold.dataset_name
            / ".scores"
            / digest([fold.plans.name, fold.name, question])
        )
        runs = [fold.run(stage) for stage in fold.stages] or list(dataset.case_signatures.values())
        plans = digest(fold.plans.content)

        def read_and_score(case: str) -> Result:
            scan, labels = dataset.read(dataset.cases[case])
            assert labels is not None
            return score(case, scan, labels.voxels)

        return [
            remembered(
                folder / case, [plans, runs, dataset.case_signatures[case]], partial(read_and_score, case)
            )
            for case in track(fold.split.validation, title)
        ]

    def _dice(self, case: str, truth: np.ndarray, classes: np.ndarray, structures: list[str]) -> ByStructure:
        dataset = self.fold.dataset
        overlaps = count_overlaps(truth, classes, dataset.names.ignore, dataset.not_annotated(case))
        return {name: overlaps[dataset.names.classes[name]].dice for name in structures}

    def _score_stages(
        self, case: str, scan: Volume, truth: np.ndarray
    ) -> tuple[dict[Candidate, ByStructure], ByStructure]:
        names = self.fold.dataset.names
        dice: dict[Candidate, ByStructure] = {}

        def record(source: str, classes: np.ndarray, structures: list[str]) -> None:
            dice.setdefault((source, False), {}).update(self._dice(case, truth, classes, structures))
            keep_largest_pieces(classes, [names.classes[name] for name in structures])
            dice.setdefault((source, True), {}).update(self._dice(case, truth, classes, structures))

        labelled = {source: base.segment(scan) for source, base in self._bases.items()}
        for source, classes in labelled.items():
            record(source, classes.copy(), list(names.structures))
        if not self.planned.experts or (experts := self._whole.experts) is None:
            return dice, {}
        prepare, sighting = Preparer(scan), experts.locate(scan)
        placements = sighting.placements
        for organ in self.planned.experts:
            claims = sighting.confirmed(
                experts.claims(prepare, placements, [names.classes[organ]]),
                lambda: labelled[self.planned.base],
            )
            record(EXPERT, fuse(Labelling.empty(truth.shape), (), claims), [organ])
        frame = prepare(self._whole.base).frame
        shares = experts.atlas.coverage(placements, frame, frame.labels_from_scan(truth, names.ignore))
        return dice, {organ: shares.get(names.classes[organ], math.nan) for organ in self.planned.experts}
