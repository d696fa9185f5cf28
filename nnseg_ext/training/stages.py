"""The stages of the pipeline, each a few choices on the one training loop."""

from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np
import torch

from nnseg_ext.atlas.atlas import Atlas
from nnseg_ext.data.volumes import Volume
from nnseg_ext.errors import InputError
from nnseg_ext.inference.labelling import Labelling, fuse, spread
from nnseg_ext.inference.model import Experts
from nnseg_ext.inference.segmenter import Options, Segmenter
from nnseg_ext.networks import imagenet
from nnseg_ext.planning.plans import ISOTROPIC, LOCATOR, TEACHER, Expert
from nnseg_ext.training.fold_atlas import fold_atlas, training_region
from nnseg_ext.training.methods import Method, PseudoLabelled
from nnseg_ext.training.patches import Focus, Patches, Pool
from nnseg_ext.training.pseudo_labels import PseudoLabels
from nnseg_ext.training.trainer import StageTrainer


class TeacherTrainer(StageTrainer):
    configurations = TEACHER

    def start_weights(self) -> None:
        super().start_weights()
        source = self.pipeline.teacher_weights
        if source != "random":
            imagenet.load_imagenet(self.bare_network, imagenet.weights_file(source))
        self.print_to_log_file(f"Starting weights: {source}")


class GeneralistTrainer(StageTrainer):
    configurations = ISOTROPIC


class TaughtTrainer(StageTrainer):
    """Where the plans have a teacher, half of each batch carries its pseudo-labels."""

    def training_patches(self) -> Patches:
        patches, cases = super().training_patches(), self.context.split.pseudo_labelled
        if not (self.pipeline.semi_supervised and cases):
            return patches
        labels = PseudoLabels(self.context, self.device)
        labels.prepare(cases[self.local_rank :: self.processes], self.configuration_name)
        self.wait_for_all()
        return replace(
            patches, pseudo_labelled=Pool(cases, partial(labels.load, configuration=self.configuration_name))
        )

    def method(self, patches: Patches) -> Method:
        if patches.pseudo_labelled is None:
            return super().method(patches)
        return PseudoLabelled(self.recipe.ce_weight, self.recipe.pseudo_weight)


class StudentTrainer(TaughtTrainer):
    configurations = ISOTROPIC

    def check_configuration(self, name: str) -> None:
        super().check_configuration(name)
        if not self.context.plans.pipeline.semi_supervised:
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
        return self.context.segmenter(LOCATOR, Options(self.device))

    def start_weights(self) -> None:
        self.bare_network.start_from(
            self.context.weights(ISOTROPIC), with_head=self.expert.head == "generalist"
        )

    def patches(self, cases: list[str]) -> Patches:
        return self._focused(super().patches(cases))

    def training_patches(self) -> Patches:
        for needed in (ISOTROPIC, LOCATOR):
            self.context.checkpoint(needed)
        patches = super().training_patches()
        # The first process builds the atlas, and the others read it.
        if self.local_rank == 0:
            fold_atlas(self.context, self.device)
        self.wait_for_all()
        return self._focused(patches)

    def _focused(self, patches: Patches) -> Patches:
        # Pseudo-labels complete a partly labelled case, so they show its organs' centres better.
        pools = {
            name: pool for pool in (patches.labelled, patches.pseudo_labelled) if pool for name in pool.names
        }
        region = cache(lambda name: training_region(self.atlas, pools[name].case(name), self.expert.label))
        return replace(patches, focus=Focus(self.expert.label, region))

    def validated_classes(self) -> list[int]:
        return [self.expert.label]

    def predict(
        self, segmenter: Segmenter, scan: Volume, soft: bool
    ) -> tuple[np.ndarray, torch.Tensor | None]:
        experts = Experts(self.locator, self.atlas, {self.expert.label: segmenter})
        claims = list(experts.claims(segmenter.prepare(scan), experts.place(scan), [self.expert.label]))
        organ = torch.from_numpy(spread(claims, scan.grid.shape))
        return fuse(Labelling.empty(scan.grid.shape), (), claims), torch.stack(
            [1 - organ, organ]
        ) if soft else None
