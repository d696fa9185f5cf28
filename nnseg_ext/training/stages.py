"""The stages of the pipeline, each a few choices on the one training loop."""

from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnseg_ext.atlas.atlas import Atlas
from nnseg_ext.data.files import remembered
from nnseg_ext.data.volumes import Volume
from nnseg_ext.errors import InputError
from nnseg_ext.inference.labelling import Labelling, fuse, spread
from nnseg_ext.inference.model import Experts, Model, Preparer
from nnseg_ext.inference.refining import candidates
from nnseg_ext.inference.segmenter import Options, Segmenter
from nnseg_ext.networks.build import start_at_priors
from nnseg_ext.planning.plans import ISOTROPIC, LOCATOR, REFINER, TEACHER, Expert
from nnseg_ext.planning.preprocessing import Prepared
from nnseg_ext.training.fold_atlas import fold_atlas, training_region
from nnseg_ext.training.methods import Method, PseudoLabelled
from nnseg_ext.training.patches import Focus, Patches
from nnseg_ext.training.pool import Pool
from nnseg_ext.training.pseudo_labels import PseudoLabels
from nnseg_ext.training.trainer import StageTrainer


class TeacherTrainer(StageTrainer):
    configurations = TEACHER


class TaughtTrainer(StageTrainer):
    """Where the plans have a teacher, half of each batch carries its pseudo-labels."""

    @property
    def pseudo_labelled(self) -> list[str]:
        taught = self.configuration_name in self.context.pupils
        return self.context.split.pseudo_labelled if taught else []

    def training_patches(self) -> Patches:
        patches, cases = super().training_patches(), self.pseudo_labelled
        if not cases:
            return patches
        labels = PseudoLabels(self.context, self.device)
        labels.prepare(cases[self.local_rank :: self.processes], [self.configuration_name])
        self.wait_for_all()
        return replace(patches, others=Pool(cases, partial(labels.load, store=self.store), self.device))

    def make_method(self) -> Method:
        if not self.pseudo_labelled:
            return super().make_method()
        recipe = self.recipe
        return PseudoLabelled(
            recipe.ce_weight,
            recipe.consistency_weight,
            recipe.pseudo_weight,
            recipe.handover,
            recipe.pseudo_ce_weight,
        )


class StudentTrainer(TaughtTrainer):
    def check_configuration(self, name: str) -> None:
        super().check_configuration(name)
        if not self.context.plans.pipeline.taught:
            raise InputError(
                "These plans have no teacher, so no student either. Use -tr nnUNetTrainerGeneralist."
            )


class LocatorTrainer(TaughtTrainer):
    configurations = LOCATOR


class ExpertTrainer(TaughtTrainer):
    configurations = "expert_"

    @cached_property
    def expert(self) -> Expert:
        return self.context.plans.expert(self.configuration_name)

    @cached_property
    def atlas(self) -> Atlas:
        return fold_atlas(self.context, self.device)

    @cached_property
    def locator(self) -> Segmenter:
        return self.context.segmenter(LOCATOR, Options(self.device, mirror=False))

    def start_weights(self, network: Any) -> None:
        if self.expert.start == "random":
            share = self.pipeline.class_shares[self.expert.label]
            start_at_priors(network, torch.tensor([1 - share, share]))
        else:
            network.start_from(self.context.weights(ISOTROPIC), with_head=self.expert.start == "generalist")

    def patches(self, cases: list[str]) -> Patches:
        return self._focused(super().patches(cases))

    def training_patches(self) -> Patches:
        patches = super().training_patches()
        # The first process builds the atlas, and the others read it.
        if self.local_rank == 0:
            fold_atlas(self.context, self.device)
        self.wait_for_all()
        return self._focused(patches)

    def _focused(self, patches: Patches) -> Patches:
        # Pseudo-labels complete a partly labelled case, so they show its organs' centres better.
        pools = {name: pool for pool in (patches.labelled, patches.others) if pool for name in pool.names}
        region = cache(lambda name: training_region(self.atlas, pools[name].case(name), self.expert.label))
        return replace(patches, focus=Focus(self.expert.label, region))

    def validated_classes(self) -> list[int]:
        return [self.expert.label]

    def predict(
        self, segmenter: Segmenter, scan: Volume, soft: bool
    ) -> tuple[np.ndarray, torch.Tensor | None]:
        experts = Experts(self.locator, self.atlas, {self.expert.label: segmenter})
        claims = list(experts.claims(Preparer(scan), experts.locate(scan).placements, [self.expert.label]))
        organ = torch.from_numpy(spread(claims, scan.grid.shape))
        return fuse(Labelling.empty(scan.grid.shape), (), claims), torch.stack(
            [1 - organ, organ]
        ) if soft else None


class RefinerTrainer(StageTrainer):
    """Goes on from the generalist, on the voxels near what that finds."""

    configurations = REFINER

    @cached_property
    def first_stage(self) -> Segmenter:
        return self.context.segmenter(ISOTROPIC, Options(self.device, mirror=False))

    def start_weights(self, network: Any) -> None:
        network.load_state_dict(self.context.weights(ISOTROPIC))

    def training_patches(self) -> Patches:
        patches, folder = super().training_patches(), Path(self.output_folder) / ".candidates"
        for name in patches.labelled.names[self.local_rank :: self.processes]:
            save = partial(self._save_candidates, name, folder / name)
            remembered(folder / f"{name}.source", self.my_init_kwargs["nnseg"]["made_from"], save)
        self.wait_for_all()
        return replace(
            patches,
            labelled=replace(patches.labelled, load=lambda name: self.store.load(name, folder / name)),
        )

    def _save_candidates(self, name: str, stem: Path) -> None:
        case = self.store.load(name)
        labels, near = (
            case.labels[0],
            candidates(self.first_stage, Prepared(torch.from_numpy(case.image[:]), case.frame)),
        )
        # What the first stage missed still teaches the second.
        self.store.save_labels(
            np.where(near | (labels > 0), labels, self.store.ignore).astype(np.uint8), stem
        )

    def predict(
        self, segmenter: Segmenter, scan: Volume, soft: bool
    ) -> tuple[np.ndarray, torch.Tensor | None]:
        model = Model(
            self.context.dataset.names, self.pipeline.hounsfield, segmenter, first_stage=self.first_stage
        )
        structures: list[np.ndarray] = []
        classes = model.segment(scan, receive=(lambda _, values: structures.append(values)) if soft else None)
        return classes, torch.from_numpy(
            np.stack([1 - np.sum(structures, axis=0), *structures])
        ) if soft else None
