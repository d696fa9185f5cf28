"""The semi-supervised comparators on the one training loop. Half of each batch is unlabelled."""

from dataclasses import replace

import numpy as np

from nnseg_ext.errors import InputError
from nnseg_ext.planning.store import StoredCase
from nnseg_ext.training.comparators import CrossTeaching, EntropyMin, MeanTeacher
from nnseg_ext.training.methods import Method
from nnseg_ext.training.patches import Patches
from nnseg_ext.training.pool import Pool
from nnseg_ext.training.trainer import StageTrainer


class ComparatorTrainer(StageTrainer):
    def check_configuration(self, name: str) -> None:
        super().check_configuration(name)
        if not self.context.split.pseudo_labelled:
            raise InputError(
                f"{type(self).__name__} needs unlabelled scans or slices, and these plans use none."
            )

    def training_patches(self) -> Patches:
        pool = Pool(self.context.split.pseudo_labelled, self._as_unlabelled, self.device)
        return replace(super().training_patches(), others=pool)

    def _as_unlabelled(self, name: str) -> StoredCase:
        """Its patches come from anywhere, and not only from its annotated slices."""
        return replace(self.store.load(name), structures={}, annotated=np.empty((0, 3), int))


class EntropyMinTrainer(ComparatorTrainer):
    def make_method(self) -> Method:
        return EntropyMin(self.recipe.ce_weight, self.recipe.consistency_weight)


class MeanTeacherTrainer(ComparatorTrainer):
    def make_method(self) -> Method:
        teacher, recipe = self.new_network().requires_grad_(False), self.recipe
        return MeanTeacher(
            recipe.ce_weight, recipe.consistency_weight, self.bare_network, teacher, recipe.steps
        )


class CrossPseudoTrainer(ComparatorTrainer):
    cross_ce_weight = 1.0

    def make_method(self) -> Method:
        other = self.distributed(self.new_network())
        return CrossTeaching(
            self.recipe.ce_weight, self.recipe.consistency_weight, other, self.cross_ce_weight
        )


class BidirectionalTrainer(CrossPseudoTrainer):
    cross_ce_weight = 0.0
