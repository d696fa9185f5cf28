"""One fold's stages on its validation cases. Each case's scores are kept, so no work is done twice."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from nnseg_ext.atlas.atlas import Atlas
from nnseg_ext.data.annotation import Annotation
from nnseg_ext.data.artifacts import Key, remembered
from nnseg_ext.data.files import digest
from nnseg_ext.evaluation.overlap import annotated_overlaps
from nnseg_ext.geometry.components import keep_largest_components
from nnseg_ext.geometry.resampling import CPU
from nnseg_ext.inference.folder import Trained
from nnseg_ext.inference.model import Composition, Model, ScanCache
from nnseg_ext.inference.segmenter import Options
from nnseg_ext.progress import track
from nnseg_ext.training.fold import Fold

EXPERT = "expert"
# Of the scans whose results stay in memory from one question to the next.
HELD_VOXELS = 50_000_000

Candidate = tuple[str, bool]
"""A configuration or EXPERT, and whether only its largest piece is kept."""
ByStructure = dict[str, float]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Trial:
    fold: Fold
    options: Options
    _loaded: dict[object, Any] = field(default_factory=dict)
    _caches: dict[str, ScanCache] = field(default_factory=dict)

    @cached_property
    def atlas(self) -> Atlas | None:
        return self.fold.atlas(self.options.device)

    @cached_property
    def planned(self) -> Composition:
        pipeline, classes = self.fold.plans.pipeline, self.fold.dataset.names.classes
        return Composition(
            base=self._bases[-1],
            experts=[organ for organ in pipeline.experts if self.atlas and classes[organ] in self.atlas.maps],
            largest_component=self.fold.pseudo_labels.compact(self.options.device)
            if pipeline.maybe_whole and pipeline.taught
            else [*pipeline.largest_component, *pipeline.maybe_whole * bool(self.fold.split.validation)],
            checks_locator=pipeline.checks_locator,
        )

    def score_stages(self) -> list[tuple[dict[Candidate, ByStructure], ByStructure]]:
        """For each case, the Dice of each candidate, and the atlas's coverage."""
        return self._each_case("Choosing stages", [], self._score_stages)

    def score_model(self, parts: Composition) -> list[ByStructure]:
        names = self.fold.dataset.names

        def score(cache: ScanCache, truth: Annotation) -> ByStructure:
            return self._dice(
                truth, self._model(parts).segment(cache.scan, cache=cache), list(names.structures)
            )

        return self._each_case("Scoring the model", parts.model_dump(), score)

    @property
    def _bases(self) -> list[str]:
        return [name for name, stage in self.fold.stages.items() if stage.is_base]

    def _model(self, parts: Composition) -> Model:
        """All are made of the same networks, so that each runs once on a scan."""
        fold = self.fold
        return Trained(
            fold.plans,
            fold.dataset.names,
            parts,
            lambda name: [fold.networks[name].weights()],
            self.atlas,
            loaded=self._loaded,
        ).model(self.options)

    def _each_case(
        self, title: str, question: Any, score: Callable[[ScanCache, Annotation], Result]
    ) -> list[Result]:
        fold, dataset = self.fold, self.fold.dataset
        folder, made_from = (
            fold.records / "scores" / digest(question),
            digest([fold.plans.content, fold.result()]),
        )

        def read_and_score(case: str) -> Result:
            scan, labels = dataset.read(dataset.cases[case])
            cache = self._caches.get(case) or ScanCache(scan, reused=True)
            held = sum(each.scan.voxels.size for each in self._caches.values())
            if self.options.device == CPU and held + scan.voxels.size <= HELD_VOXELS:
                self._caches[case] = cache
            return score(cache, dataset.annotation(dataset.cases[case], labels))

        return [
            remembered(
                folder / case, Key.of(made_from, dataset.case_signatures[case]), partial(read_and_score, case)
            )
            for case in track(fold.split.validation, title)
        ]

    def _dice(self, truth: Annotation, classes: np.ndarray, structures: list[str]) -> ByStructure:
        overlaps = annotated_overlaps(truth, classes)
        return {name: overlaps[self.fold.dataset.names.classes[name]].dice for name in structures}

    def _score_stages(
        self, shared: ScanCache, truth: Annotation
    ) -> tuple[dict[Candidate, ByStructure], ByStructure]:
        names, scan, organs = self.fold.dataset.names, shared.scan, self.planned.experts
        # Each candidate as a model of its own, without the largest-component rule.
        models = {
            name: self._model(Composition(base=name, experts=[], largest_component=[]))
            for name in self._bases
        }
        models[EXPERT] = self._model(self.planned.model_copy(update={"largest_component": []}))
        dice: dict[Candidate, ByStructure] = {}
        # One organ at a time, so that a poor expert takes no voxel from a good one.
        questions = [(name, list(names.structures)) for name in self._bases] + [
            (EXPERT, [organ]) for organ in organs
        ]
        for source, structures in questions:
            classes = models[source].segment(scan, structures, cache=shared)
            dice.setdefault((source, False), {}).update(self._dice(truth, classes, structures))
            keep_largest_components(classes, [names.classes[name] for name in structures])
            dice.setdefault((source, True), {}).update(self._dice(truth, classes, structures))
        if not organs or (experts := models[EXPERT].experts) is None:
            return dice, {}
        frame = shared.prepared(models[EXPERT].base).frame
        on_frame = frame.labels_from_scan(truth.classes, names.ignore)
        shares = experts.atlas.coverage(experts.locate(shared).placements, frame, on_frame)
        return dice, {organ: shares.get(names.classes[organ], math.nan) for organ in organs}
