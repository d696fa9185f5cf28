"""The usual semi-supervised methods, with the settings of SSL4MIS.

Each adds to the supervised loss a term on the unlabelled patches, at their finest scale.
"""

from dataclasses import dataclass

import torch
from torch import nn

from nnseg_ext.networks.devices import mixed_precision
from nnseg_ext.training.losses import Logits, mean_entropy, mean_over_processes, segmentation_loss
from nnseg_ext.training.methods import Batch, Forward, Method, Ramped
from nnseg_ext.training.trainer import StageTrainer

AVERAGING = 0.99
NOISE, NOISE_LIMIT = 0.1, 0.2


@dataclass
class EntropyMin(Ramped):
    """The mean entropy of the predictions (Vu et al., 2019)."""

    def loss(self, forward: Forward, batch: Batch) -> torch.Tensor:
        logits = forward(batch.images)
        entropy = mean_entropy(_unlabelled(logits, batch))
        return batch.supervised_loss(logits, self.ce_weight) + self.weight(batch) * entropy


@dataclass
class MeanTeacher(Ramped):
    """The squared distance to the softmax of the weights' moving average (Tarvainen and Valpola, 2017)."""

    student: nn.Module
    teacher: nn.Module
    steps: int
    """In the whole training."""
    _decay: float = 0

    @classmethod
    def of(cls, trainer: StageTrainer) -> Method:
        teacher, recipe = trainer.new_network().requires_grad_(False), trainer.recipe
        return cls(recipe.ce_weight, recipe.consistency_weight, trainer.bare_network, teacher, recipe.steps)

    def loss(self, forward: Forward, batch: Batch) -> torch.Tensor:
        # A plain mean of all steps so far, until that is the slower of the two.
        self._decay = min(1 - 1 / (round(batch.progress * self.steps) + 1), AVERAGING)
        logits, images = forward(batch.images), batch.images[batch.labelled :]
        own = _unlabelled(logits, batch).softmax(dim=1)
        target = own.detach()
        if len(images):  # One of several processes may hold labelled patches only.
            with torch.no_grad(), mixed_precision(images.device):
                noisy = self.teacher(
                    images + (NOISE * torch.randn_like(images)).clamp(-NOISE_LIMIT, NOISE_LIMIT)
                )
            target = (noisy[0] if isinstance(noisy, list) else noisy).float().softmax(dim=1)
        consistency = mean_over_processes((own - target) ** 2)
        return batch.supervised_loss(logits, self.ce_weight) + self.weight(batch) * consistency

    def companion(self) -> nn.Module:
        return self.teacher

    @torch.no_grad()
    def after_step(self) -> None:
        for average, weight in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            average.lerp_(weight, 1 - self._decay)


@dataclass
class CrossTeaching(Ramped):
    """Cross pseudo supervision: two networks learn each other's classes (Chen et al., 2021)."""

    other: nn.Module
    cross_ce_weight: float = 1

    @classmethod
    def of(cls, trainer: StageTrainer) -> Method:
        other = trainer.distributed(trainer.new_network())
        return cls(trainer.recipe.ce_weight, trainer.recipe.consistency_weight, other)

    def loss(self, forward: Forward, batch: Batch) -> torch.Tensor:
        with mixed_precision(batch.images.device):
            second = self.other(batch.images)
        both = forward(batch.images), second
        guesses = [_unlabelled(logits, batch) for logits in both]
        supervised = [batch.supervised_loss(logits, self.ce_weight) for logits in both]
        crossed = [
            segmentation_loss(own, other.detach().max(dim=1).indices, self.cross_ce_weight)
            for own, other in (guesses, guesses[::-1])
        ]
        return supervised[0] + supervised[1] + self.weight(batch) * (crossed[0] + crossed[1])

    def companion(self) -> nn.Module:
        return self.other


@dataclass
class Bidirectional(CrossTeaching):
    """The same with Dice in place of cross-entropy (Qin et al., 2024)."""

    cross_ce_weight: float = 0


def _unlabelled(logits: Logits, batch: Batch) -> torch.Tensor:
    return batch.split(logits)[1][0].float()
