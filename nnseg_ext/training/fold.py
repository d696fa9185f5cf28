"""One fold of one planned data set: its cases, and what its stages have left on disk."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nnseg_ext.data.dataset import Dataset
from nnseg_ext.data.files import digest
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.errors import InputError
from nnseg_ext.inference.checkpoints import FINAL, read_checkpoint
from nnseg_ext.inference.segmenter import Options, Segmenter, Weights
from nnseg_ext.planning.plans import ISOTROPIC, LOCATOR, TEACHER, Plans, expert_configuration
from nnseg_ext.planning.splits import FoldName, Split, read_split
from nnseg_ext.planning.store import Store


@dataclass(frozen=True)
class Fold:
    workspace: Workspace
    plans: Plans
    name: FoldName

    @property
    def dataset_name(self) -> str:
        return self.plans.content["dataset_name"]

    @cached_property
    def dataset(self) -> Dataset:
        folder = self.workspace.raw / self.workspace.dataset_name(self.dataset_name)
        dataset = Dataset(folder)
        if dataset.signature() != self.plans.pipeline.data_signature:
            raise InputError(
                f"{folder}: its cases or labels changed since it was planned. Run `nnseg plan` again."
            )
        return dataset

    @cached_property
    def split(self) -> Split:
        return read_split(self.workspace.preprocessed / self.dataset_name, self.plans.pipeline, self.name)

    @cached_property
    def stages(self) -> dict[str, str]:
        """Each planned configuration and its trainer, in the order that they train."""
        pipeline = self.plans.pipeline
        stages = {ISOTROPIC: "nnUNetTrainerGeneralist"}
        if pipeline.semi_supervised:
            stages = {TEACHER: "nnUNetTrainerSwinTeacher", ISOTROPIC: "nnUNetTrainerStudent"}
        if pipeline.experts:
            stages[LOCATOR] = "nnUNetTrainerLocator"
        return stages | {
            expert_configuration(organ): "nnUNetTrainerAtlasExpert" for organ in pipeline.experts
        }

    def role(self, configuration: str) -> str:
        """What the user calls a stage."""
        generalist = "student" if self.plans.pipeline.semi_supervised else "generalist"
        roles = {TEACHER: "teacher", ISOTROPIC: generalist, LOCATOR: "locator"}
        return roles.get(configuration) or f"{self.plans.expert(configuration).organ} expert"

    def store(self, configuration: str) -> Store:
        return Store(self.workspace.preprocessed / self.dataset_name, self.plans, configuration)

    def folder(self, configuration: str) -> Path:
        run = f"{self.stages[configuration]}__{self.plans.content['plans_name']}__{configuration}"
        return self.workspace.results / self.dataset_name / run / f"fold_{self.name}"

    def signature(self, configuration: str) -> str:
        """Changes with anything that the stage's training depends on directly."""
        pipeline = self.plans.pipeline
        start = Path(pipeline.teacher_weights).name if configuration == TEACHER else None
        settings = self.plans.configuration(configuration)
        return digest([settings, start, pipeline.seed, pipeline.data_signature, vars(self.split)])

    def check(self, checkpoint: dict[str, Any], configuration: str, file: Path) -> None:
        if checkpoint["init_args"].get("made_from") != self.signature(configuration):
            raise InputError(
                f"{file} was trained with other plans, labels or folds. Move or delete {file.parent} to "
                "train that stage again."
            )

    def checkpoint(self, configuration: str) -> Path:
        file = self.folder(configuration) / FINAL
        if not file.is_file():
            command = (
                f"nnUNetv2_train {self.dataset_name} {configuration} {self.name} "
                f"-p {self.plans.content['plans_name']} -tr {self.stages[configuration]}"
            )
            raise InputError(
                f"This needs the stage {configuration}, which has not finished. First run: {command}"
            )
        return file

    def weights(self, configuration: str) -> Weights:
        file = self.checkpoint(configuration)
        checkpoint = read_checkpoint(file)
        self.check(checkpoint, configuration, file)
        return checkpoint["network_weights"]

    def segmenter(self, configuration: str, options: Options) -> Segmenter:
        return Segmenter(self.plans, configuration, self.weights(configuration), options)
