"""A method turns a batch into a loss. The training loop is the same for all."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

import torch
from torch import nn

from nnseg_ext.training.losses import Logits, hide_in_background, mean_entropy, segmentation_loss

if TYPE_CHECKING:
    from nnseg_ext.training.trainer import StageTrainer

Forward = Callable[[torch.Tensor], Logits]


@dataclass(frozen=True)
class Batch:
    images: torch.Tensor
    """(patch, channel, ...)"""
    labels: torch.Tensor
    """(patch, ...)"""
    labelled: int
    """The first this many patches carry true labels, and the rest pseudo-labels or none."""
    undrawn: torch.Tensor | None = None
    """(patch, class, ...): true where a voxel may belong to a class that nobody drew there."""
    progress: float = 0
    """The share of the training's steps that came before."""

    def supervised_loss(self, logits: Logits, ce_weight: float) -> torch.Tensor:
        """On the patches with true labels."""
        true, _ = self.split(hide_in_background(logits, self.undrawn))
        return segmentation_loss(true, self.labels[: self.labelled], ce_weight)

    def split(self, logits: Logits) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """At each scale, the logits of the patches with true labels, and those of the others."""
        scales = logits if isinstance(logits, list) else [logits]
        if self.labelled == len(self.images):
            return scales, [scale[:0] for scale in scales]
        parts = [scale.split([self.labelled, len(scale) - self.labelled]) for scale in scales]
        return [part[0] for part in parts], [part[1] for part in parts]


@dataclass
class Method:
    """Learns from true labels alone. Others add to it."""

    ce_weight: float

    @classmethod
    def of(cls, trainer: "StageTrainer") -> "Method":
        """By default each field is the recipe's entry of that name."""
        return cls(*(getattr(trainer.recipe, each.name) for each in fields(cls)))

    def loss(self, forward: Forward, batch: Batch) -> torch.Tensor:
        return batch.supervised_loss(forward(batch.images), self.ce_weight)

    def companion(self) -> nn.Module | None:
        """A second network, which is saved with the first, and optimised if it takes gradients."""
        return None

    def after_step(self) -> None:
        """Called when the weights have moved."""


@dataclass
class Ramped(Method):
    """Has a term on the network's own predictions, whose weight ramps up as they improve."""

    consistency_weight: float

    def weight(self, batch: Batch) -> float:
        return self.consistency_weight * math.exp(-5 * (1 - batch.progress) ** 2)


@dataclass
class PseudoLabelled(Ramped):
    """The supervised loss on labels, plus one on pseudo-labels (An et al., equation 6)."""

    pseudo_weight: float
    handover: float
    """How far that loss gives way to entropy minimisation by the end, as a student outgrows its teacher."""
    pseudo_ce_weight: float = 0
    """The paper's is 0. But Dice alone has no gradient against a structure that the batch does not show."""

    def loss(self, forward: Forward, batch: Batch) -> torch.Tensor:
        true, pseudo = batch.split(hide_in_background(forward(batch.images), batch.undrawn))
        supervised = segmentation_loss(true, batch.labels[: batch.labelled], self.ce_weight)
        taught = self.pseudo_weight * segmentation_loss(
            pseudo, batch.labels[batch.labelled :], self.pseudo_ce_weight
        )
        if not self.handover:
            return supervised + taught
        own = self.handover * self.weight(batch) * mean_entropy(pseudo[0])
        return supervised + (1 - self.handover * batch.progress) * taught + own
