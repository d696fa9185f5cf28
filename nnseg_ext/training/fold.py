"""One fold of one planned data set: its cases, its folders and its stages."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from nnseg_ext.atlas.atlas import Atlas
from nnseg_ext.data.artifacts import RECORDS
from nnseg_ext.data.dataset import Dataset
from nnseg_ext.data.locks import locked
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.errors import StalePlansError
from nnseg_ext.planning.case_store import CaseStore
from nnseg_ext.planning.catalogue import graph
from nnseg_ext.planning.plans import PSEUDO_LABELS, Plans
from nnseg_ext.planning.refresh import preprocess
from nnseg_ext.planning.splits import FoldName, Split, read_cohort, read_split

if TYPE_CHECKING:
    from nnseg_ext.stages.base import Stage
    from nnseg_ext.stages.network import NetworkStage
    from nnseg_ext.stages.pseudo_labels import PseudoLabels


@dataclass(frozen=True)
class Fold:
    workspace: Workspace
    plans: Plans
    name: FoldName

    @property
    def dataset_name(self) -> str:
        return self.plans.content["dataset_name"]

    @property
    def preprocessed(self) -> Path:
        return self.workspace.preprocessed / self.dataset_name

    @property
    def results(self) -> Path:
        return self.workspace.results / self.dataset_name

    @property
    def records(self) -> Path:
        return self.results / RECORDS / f"{self.plans.name}_fold_{self.name}"

    @cached_property
    def dataset(self) -> Dataset:
        folder = self.workspace.raw / self.workspace.dataset_name(self.dataset_name)
        dataset = Dataset(folder)
        if dataset.signature() != self.plans.pipeline.data_signature:
            raise StalePlansError(
                f"{folder}: its cases or structures changed since it was planned. Run `nnseg plan` again."
            )
        return dataset

    @cached_property
    def split(self) -> Split:
        return read_split(self.preprocessed, self.plans.pipeline, self.name)

    def store(self, configuration: str) -> CaseStore:
        return CaseStore(self.preprocessed, self.plans, configuration)

    def refresh(self) -> None:
        """Preprocess again the cases whose labels were corrected."""
        with locked(self.preprocessed, wait=True):
            preprocess(self.dataset, read_cohort(self.preprocessed), self.plans, self.preprocessed)

    @cached_property
    def stages(self) -> dict[str, Stage]:
        """By name, each after those that it needs."""
        return {name: kind(self, name) for name, kind in graph(self.plans).items()}

    @property
    def networks(self) -> dict[str, NetworkStage]:
        """The stages that train one."""
        return {name: cast("NetworkStage", stage) for name, stage in self.stages.items() if stage.trains}

    @property
    def pseudo_labels(self) -> PseudoLabels:
        return cast("PseudoLabels", self.stages[PSEUDO_LABELS])

    def atlas(self, device: torch.device) -> Atlas | None:
        return next((stage.atlas(device) for stage in self.stages.values() if stage.has_atlas), None)

    def result(self) -> Any:
        """Changes whenever the fold would give another model."""
        return [stage.run for stage in self.networks.values()] or self.dataset.case_signatures
