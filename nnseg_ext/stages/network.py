"""A stage that trains a network: its choices on the one training loop, and its checkpoints."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch

from nnseg_ext.data.artifacts import Key
from nnseg_ext.data.files import digest
from nnseg_ext.errors import InputError
from nnseg_ext.inference.checkpoints import FINAL, provenance, read_checkpoint, training_history
from nnseg_ext.inference.labelling import label_scan
from nnseg_ext.inference.segmenter import Options, Segmenter
from nnseg_ext.networks.build import Weights, start_at_priors
from nnseg_ext.networks.catalogue import NETWORKS, network_name
from nnseg_ext.planning.catalogue import METHODS, MethodSpec
from nnseg_ext.planning.plans import PSEUDO_LABELS
from nnseg_ext.stages.base import Stage

if TYPE_CHECKING:
    from nnseg_ext.data.volumes import Volume
    from nnseg_ext.planning.plans import Plans, Recipe
    from nnseg_ext.training.patches import Patches
    from nnseg_ext.training.trainer import StageTrainer

PROVENANCE_VERSION = 2
PLANS, SCANS_OR_LABELS = "its plans", "its scans or labels"


@dataclass(frozen=True)
class NetworkStage(Stage):
    chosen_method: str | None = None
    """That of a trainer which the plans did not choose."""

    configuration: ClassVar[str]
    """Its name in the plans, or the start of its names."""
    trainer: ClassVar[str | None] = None
    """Its name for `nnUNetv2_train -tr`. By default its method's."""
    revision: ClassVar[str | None] = None
    """Change it where new code must not go on from, or build on, what the old has trained."""
    carries_over: ClassVar[bool] = True
    """Whether a further round goes on from its weights."""
    on_demand: ClassVar[bool] = False
    """Whether `nnUNetv2_train` trains it unasked, before a stage that needs it."""
    trains = True

    @classmethod
    def names(cls, plans: Plans) -> list[str]:
        return [cls.configuration] if cls.configuration in plans.configurations else []

    @classmethod
    def weights_to_predict(cls, name: str) -> list[str]:
        return [name]

    @property
    def recipe(self) -> Recipe:
        return self.fold.plans.recipes[self.name]

    @property
    def is_taught(self) -> bool:
        return self.takes_pseudo_labels and self.fold.plans.pipeline.taught

    @property
    def method(self) -> MethodSpec:
        taught = self.is_taught and self.reads_unlabelled(self.fold.plans, self.name)
        return METHODS["teacher_student" if taught else "supervised"]

    @property
    def trainer_name(self) -> str:
        return self.trainer or self.method.trainer or ""

    @property
    def needs(self) -> list[str]:
        return [PSEUDO_LABELS] if self.is_taught else []

    # What the training loop asks.

    def check(self) -> None:
        """Refuse a trainer that these plans cannot serve."""

    @property
    def start(self) -> str | None:
        """The name of the trained weights that it goes on from."""
        return self.recipe.start

    def start_weights(self, network: Any) -> None:
        """Not called when a checkpoint, its `start` or -pretrained_weights gave the weights."""
        start_at_priors(network, torch.tensor(self.fold.plans.pipeline.class_shares))
        if (model := self._imagenet) and self.recipe.weights != "random":
            from nnseg_ext.networks.imagenet import load_imagenet  # Loads timm, which is slow.

            load_imagenet(network, model, self.recipe.weights)

    def fetch(self) -> None:
        if (model := self._imagenet) and self.recipe.weights == "imagenet":
            from nnseg_ext.networks.imagenet import download  # Loads timm, which is slow.

            download(model)

    @property
    def _imagenet(self) -> str | None:
        return NETWORKS[network_name(self.fold.plans.configurations[self.name]) or ""].imagenet

    @property
    def training_cases(self) -> list[str]:
        """Those with true labels."""
        return self.fold.split.train

    def training_patches(self, trainer: StageTrainer) -> Patches:
        split, store = self.fold.split, trainer.store
        patches, cases = trainer.patches(trainer.stage.training_cases), split.pseudo_labelled
        if not (self.method.reads and cases):
            return patches
        if self.method.reads == "scans":
            # Their patches come from anywhere, and not only from annotated slices.
            blank = {"structures": {}, "annotated": np.empty((0, 3), int)}
            return patches.beside(cases, lambda case: replace(store.load(case), **blank))  # type: ignore[arg-type]
        labels = self.fold.pseudo_labels
        labels.prepare(cases[trainer.local_rank :: trainer.processes], [self.name], trainer.device)
        trainer.wait_for_all()
        return patches.beside(cases, partial(labels.read, store=store))

    def validation_patches(self, trainer: StageTrainer) -> Patches | None:
        return trainer.patches(self.fold.split.validation)

    def validated_classes(self) -> list[int]:
        return list(self.fold.dataset.names.classes.values())

    def predict(
        self, segmenter: Segmenter, scan: Volume, soft: bool
    ) -> tuple[np.ndarray, torch.Tensor | None]:
        """A validation scan's classes and, if `soft`, the probabilities behind them."""
        prepared = segmenter.prepare(scan)
        frame, (slabs, box), probabilities = prepared.frame, segmenter.region(prepared), None
        if soft:
            logits = torch.cat(list(slabs), dim=1)
            slabs, (fine, target) = iter([logits]), frame.to_scan(logits, box)
            probabilities = torch.zeros(len(logits), *frame.scan_shape)
            probabilities[0] = 1
            probabilities[(slice(None), *target)] = fine.softmax(dim=0)
        return label_scan(slabs, frame, box).classes, probabilities

    def work(self, shard: int, shards: int, device: torch.device) -> None:
        from nnseg_ext.training.launch import train_stage  # Loads nnU-Net's trainer, which is slow.

        train_stage(self, device)

    # Its checkpoints.

    @property
    def owner(self) -> str:
        return self.fold.plans.content["configurations"][self.name].get("trained_by", self.fold.plans.name)

    @property
    def folder(self) -> Path:
        return (
            self.fold.results / f"{self.trainer_name}__{self.owner}__{self.name}" / f"fold_{self.fold.name}"
        )

    @property
    def run(self) -> str | None:
        """Differs each time that it is trained anew. None unless it has finished."""
        return provenance(file).get("run") if (file := self.folder / FINAL).is_file() else None

    @property
    def weights_files(self) -> list[Path]:
        """The user's file that it starts from. One that has gone since changes nothing."""
        return [file] if (file := Path(self.recipe.weights)).is_absolute() and file.is_file() else []

    def identity(self) -> Any:
        return self.trainer_name, Key(
            {PLANS: self._plans_signature()}, self.weights_files, self.revision
        ).digest

    def result(self) -> dict[str, Any]:
        return {f"the {self.role}": self.run}

    def key(self, version: int = PROVENANCE_VERSION) -> Key:
        """As that version of a checkpoint's provenance has it."""
        dataset, split = self.fold.dataset, self.fold.split
        cases = self.training_cases + (split.validation if self.recipe.patience else [])
        cases += split.unlabelled if self.is_taught or self.method.reads else []
        signatures = dataset.case_signatures if version > 1 else dataset.version_1_signatures
        own = {
            PLANS: self._plans_signature(),
            SCANS_OR_LABELS: digest({case: signatures[case] for case in cases}),
        }
        return Key(own | self.needed_results(), self.weights_files if version > 1 else (), self.revision)

    def provenance(self, run: str) -> dict[str, Any]:
        return {"version": PROVENANCE_VERSION, "run": run, "made_from": self.key().parts}

    def changes(self, checkpoint: Path) -> list[str]:
        """What has changed since it was trained."""
        then = provenance(checkpoint)
        return self.key(then.get("version", 1)).changes(then.get("made_from", {}))

    def is_current(self) -> bool:
        return (file := self.folder / FINAL).is_file() and not self.changes(file)

    def own_checkpoint(self) -> Path | None:
        """The final one, if these plans trained it, whatever has changed since."""
        planned = (file := self.folder / FINAL).is_file() and provenance(file).get("made_from", {}).get(PLANS)
        return file if planned == self._plans_signature() else None

    def checkpoint(self) -> Path:
        """The final one, if nothing that it was made from has changed."""
        file, state = self.folder / FINAL, "has not finished"
        if file.is_file():
            if not (changes := self.changes(file)):
                return file
            state = f"is out of date, after a change to {' and '.join(changes)}"
        command = (
            f"nnUNetv2_train {self.fold.dataset_name} {self.name} {self.fold.name} "
            f"-p {self.owner} -tr {self.trainer_name}"
        ) + " -device cpu" * (not torch.cuda.is_available())
        raise InputError(f"This needs the stage {self.name}, which {state}. First run: {command}")

    def weights(self) -> Weights:
        return read_checkpoint(self.checkpoint())["network_weights"]

    def segmenter(self, device: torch.device) -> Segmenter:
        """Without mirroring, as other stages use it."""
        return Segmenter.planned(self.fold.plans, self.name, [self.weights()], Options(device, mirror=False))

    def history(self) -> dict[str, list[float]]:
        return training_history(self.checkpoint())

    def seconds(self) -> float:
        history = self.history()
        return sum(history["epoch_end_timestamps"]) - sum(history["epoch_start_timestamps"])

    def _plans_signature(self) -> str:
        """Of all in the plans that decides its weights."""
        plans = self.fold.plans
        entries = plans.configurations[self.name].to_json()
        entries["nnseg"] = self.recipe.stored() | {
            "expected_seconds": 0,
            "weights": Path(self.recipe.weights).name,
        }
        for key in ("data_identifier", "trained_by"):
            entries.pop(key, None)
        return digest([entries, self.fold.store(self.name).signature, plans.pipeline.seed])
