"""A method turns a batch into a loss. The training loop is the same for all."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch

from nnseg_ext.training.losses import Logits, hide_in_background, segmentation_loss

Forward = Callable[[torch.Tensor], Logits]


@dataclass(frozen=True)
class Batch:
    images: torch.Tensor
    """(patch, channel, ...)"""
    labels: torch.Tensor
    """(patch, ...)"""
    labelled: int
    """The first this many patches carry true labels, and the rest pseudo-labels."""
    undrawn: torch.Tensor | None = None
    """(patch, class): true where the patch's labels lack a class that may be there."""

    def logits(self, forward: Forward) -> Logits:
        return hide_in_background(forward(self.images), self.undrawn)


class Method(Protocol):
    def loss(self, forward: Forward, batch: Batch) -> torch.Tensor: ...


@dataclass(frozen=True)
class Supervised:
    ce_weight: float

    def loss(self, forward: Forward, batch: Batch) -> torch.Tensor:
        return segmentation_loss(batch.logits(forward), batch.labels, self.ce_weight)


@dataclass(frozen=True)
class PseudoLabelled:
    """The supervised loss on labels, plus Dice alone on pseudo-labels (An et al., equation 6)."""

    ce_weight: float
    pseudo_weight: float

    def loss(self, forward: Forward, batch: Batch) -> torch.Tensor:
        logits = batch.logits(forward)
        scales = logits if isinstance(logits, list) else [logits]
        sizes = [batch.labelled, len(batch.images) - batch.labelled]
        labelled, unlabelled = map(list, zip(*(scale.split(sizes) for scale in scales), strict=True))
        labels, pseudo_labels = batch.labels.split(sizes)
        supervised = segmentation_loss(labelled, labels, self.ce_weight)
        return supervised + self.pseudo_weight * segmentation_loss(unlabelled, pseudo_labels, ce_weight=0)
