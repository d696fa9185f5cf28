"""One fold of one planned data set: its cases, its stages, and what each stage was made from."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from nnseg_ext.data.dataset import Dataset
from nnseg_ext.data.files import content_hash, digest, stamp
from nnseg_ext.data.locks import locked
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.errors import InputError, StalePlansError
from nnseg_ext.inference.checkpoints import FINAL, read_checkpoint
from nnseg_ext.inference.segmenter import Options, Segmenter
from nnseg_ext.networks.build import Weights
from nnseg_ext.planning.plans import ISOTROPIC, LOCATOR, REFINER, TEACHER, Plans
from nnseg_ext.planning.refresh import preprocess
from nnseg_ext.planning.splits import FoldName, Split, read_cohort, read_split
from nnseg_ext.planning.store import Store
from nnseg_ext.training.pseudo_files import PSEUDO_LABELS, PseudoFiles

PROVENANCE_VERSION = 2
PLANS, SCANS_OR_LABELS = "its plans", "its scans or labels"
TRAINERS = {
    "teacher_student": "nnUNetTrainerStudent",
    "supervised": "nnUNetTrainerGeneralist",
    "entropy_min": "nnUNetTrainerEntropyMin",
    "mean_teacher": "nnUNetTrainerMeanTeacher",
    "cross_pseudo": "nnUNetTrainerCrossPseudo",
    "bidirectional": "nnUNetTrainerBidirectional",
    "nnunet": "nnUNetTrainerStock",
}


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

    @cached_property
    def stages(self) -> dict[str, str]:
        """Each planned configuration and its trainer, in the order that they train."""
        pipeline = self.plans.pipeline
        stages = (
            {TEACHER: "nnUNetTrainerSwinTeacher"} if TEACHER in self.plans.content["configurations"] else {}
        )
        if pipeline.method in TRAINERS:
            stages[ISOTROPIC] = TRAINERS[pipeline.method]
        if REFINER in self.plans.content["configurations"]:
            stages[REFINER] = "nnUNetTrainerRefiner"
        if pipeline.experts:
            stages[LOCATOR] = "nnUNetTrainerLocator"
        return stages | {
            self.plans.expert_configuration(organ): "nnUNetTrainerAtlasExpert" for organ in pipeline.experts
        }

    @property
    def pupils(self) -> list[str]:
        """The stages that learn from pseudo-labels."""
        return [
            name
            for name in self.stages
            if self.is_taught(name) and not self.plans.leaves_out_pseudo_labels(name)
        ]

    @property
    def pseudo_files(self) -> PseudoFiles:
        imported = (
            self.workspace.results / self.dataset_name / f"imported__{self.plans.name}" / f"fold_{self.name}"
        )
        return PseudoFiles(
            (self.folder(TEACHER) if TEACHER in self.stages else imported) / PSEUDO_LABELS,
            self.dataset.ending,
        )

    def role(self, configuration: str) -> str:
        """What the user calls a stage."""
        generalist = "student" if self.plans.pipeline.taught else "generalist"
        roles = {TEACHER: "teacher", ISOTROPIC: generalist, LOCATOR: "locator", REFINER: "refiner"}
        return roles.get(configuration) or f"{self.plans.expert(configuration).organ} expert"

    def store(self, configuration: str) -> Store:
        return Store(self.preprocessed, self.plans, configuration)

    def refresh(self) -> None:
        """Preprocess again the cases whose labels were corrected."""
        with locked(self.preprocessed, wait=True):
            preprocess(self.dataset, read_cohort(self.preprocessed), self.plans, self.preprocessed)

    def owner(self, configuration: str) -> str:
        """The plans that train a stage. In a study, others with an equal stage use their result."""
        return self.plans.content["configurations"][configuration].get("trained_by", self.plans.name)

    def folder(self, configuration: str) -> Path:
        run = f"{self.stages[configuration]}__{self.owner(configuration)}__{configuration}"
        return self.workspace.results / self.dataset_name / run / f"fold_{self.name}"

    def is_taught(self, configuration: str, trainer: str | None = None) -> bool:
        """Whether a stage reads pseudo-labels, the teacher's or imported ones."""
        if configuration == ISOTROPIC and trainer not in (None, TRAINERS["teacher_student"]):
            return False
        return self.plans.pipeline.taught and configuration not in (TEACHER, REFINER)

    def needs(self, configuration: str, trainer: str | None = None) -> list[str]:
        """The stages whose results this one reads. `trainer` is for one that the plans did not choose."""
        taught = [TEACHER] if self.is_taught(configuration, trainer) and TEACHER in self.stages else []
        if configuration in (TEACHER, ISOTROPIC, LOCATOR, REFINER):
            return [ISOTROPIC] if configuration == REFINER else taught
        return [*taught, *[ISOTROPIC] * (self.plans.expert(configuration).start != "random"), LOCATOR]

    def settings_signature(self, configuration: str) -> str:
        """Of all in the plans that decides a stage's weights."""
        settings, recipe = dict(self.plans.configuration(configuration)), self.plans.recipe(configuration)
        settings["nnseg"] = recipe.stored() | {
            "expected_seconds": 0,
            "weights": Path(recipe.weights).name,
        }
        for key in ("data_identifier", "trained_by"):
            settings.pop(key, None)
        return digest([settings, self.store(configuration).signature, self.plans.pipeline.seed])

    def weights_signature(self, configuration: str) -> str | None:
        """Of the user's file that a stage starts from. One that has gone since changes nothing."""
        file = Path(self.plans.recipe(configuration).weights)
        return _hash(file, stamp(file)) if file.is_absolute() and file.is_file() else None

    def made_from(
        self, configuration: str, trainer: str | None = None, version: int = PROVENANCE_VERSION
    ) -> dict[str, Any]:
        """What a stage depends on, by the words that tell the user when it has changed."""
        split, needs = self.split, self.needs(configuration, trainer)
        cases = split.train + (split.validation if self.plans.recipe(configuration).patience else [])
        alone = (TRAINERS["supervised"], TRAINERS["nnunet"])
        if (taught := self.is_taught(configuration, trainer)) or (
            configuration == ISOTROPIC and (trainer or self.stages[ISOTROPIC]) not in alone
        ):
            cases += split.unlabelled
        signatures = self.dataset.case_signatures if version > 1 else self.dataset.version_1_signatures
        sources = {
            PLANS: self.settings_signature(configuration),
            SCANS_OR_LABELS: digest({case: signatures[case] for case in cases}),
        }
        if version > 1 and (weights := self.weights_signature(configuration)):
            sources["its starting weights"] = weights
        if taught:
            edits = self.pseudo_files.edits(split.pseudo_labelled)
            sources["its pseudo-labels"] = digest([edits, self.plans.pipeline.largest_component])
        return sources | {f"the {self.role(stage)}": self.run(stage) for stage in needs}

    def run(self, configuration: str) -> str | None:
        """Differs each time that a stage is trained anew. None unless it has finished."""
        file = self.folder(configuration) / FINAL
        return provenance(file).get("run") if file.is_file() else None

    def changes(self, configuration: str, file: Path, trainer: str | None = None) -> list[str]:
        """What has changed since a checkpoint was trained."""
        then = provenance(file)
        sources = self.made_from(configuration, trainer, then.get("version", 1))
        return [what for what, now in sources.items() if then.get("made_from", {}).get(what) != now]

    def own_checkpoint(self, configuration: str) -> Path | None:
        """The final one, if these plans trained it, whatever has changed since."""
        file = self.folder(configuration) / FINAL
        planned = file.is_file() and provenance(file).get("made_from", {}).get(PLANS)
        return file if planned == self.settings_signature(configuration) else None

    def is_trained(self, configuration: str) -> bool:
        file = self.folder(configuration) / FINAL
        return file.is_file() and not self.changes(configuration, file)

    def checkpoint(self, configuration: str) -> Path:
        """The final one, if nothing that it was made from has changed."""
        file = self.folder(configuration) / FINAL
        if self.is_trained(configuration):
            return file
        state = "has not finished"
        if file.is_file():
            state = f"is out of date, after a change to {' and '.join(self.changes(configuration, file))}"
        command = (
            f"nnUNetv2_train {self.dataset_name} {configuration} {self.name} "
            f"-p {self.owner(configuration)} -tr {self.stages[configuration]}"
        )
        raise InputError(f"This needs the stage {configuration}, which {state}. First run: {command}")

    def weights(self, configuration: str) -> Weights:
        return read_checkpoint(self.checkpoint(configuration))["network_weights"]

    def segmenter(self, configuration: str, options: Options) -> Segmenter:
        return Segmenter.planned(self.plans, configuration, [self.weights(configuration)], options)


@lru_cache(maxsize=16)
def _hash(file: Path, _stamp: str) -> str:
    return content_hash(file)


def provenance(checkpoint: Path) -> dict[str, Any]:
    """A checkpoint's `version`, `run` and `made_from`."""
    return _provenance(checkpoint, stamp(checkpoint))


@lru_cache(maxsize=1024)
def _provenance(checkpoint: Path, _stamp: str) -> dict[str, Any]:
    return read_checkpoint(checkpoint)["init_args"].get("nnseg", {})
