"""Muon (Jordan et al., 2024) for convolutions, and AdamW for all other weights.

torch's Muon takes matrices only. timm's always computes in bfloat16, which many processors only emulate.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

MOMENTUM = 0.95
# Five rounds of this odd polynomial bring every singular value near 1.
ROUNDS, POLYNOMIAL = 5, (3.4445, -4.775, 2.0315)
# The root mean square of AdamW's steps, in learning rates, so that one rate suits both.
STEP_SIZE = 0.2


def is_kernel(weight: nn.Parameter) -> bool:
    """Of a convolution that mixes channels."""
    return weight.ndim > 3 and min(weight.shape[:2]) > 1


def orthogonalised(matrices: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """For matrices whose shorter sides are equally long.

    Each round multiplies a matrix by a polynomial of its small Gram matrix. So the rounds need only those,
    all at once, and the large products are taken once. That needs float32.
    """
    wide = [own if len(own) <= own.shape[1] else own.T for own in matrices]
    grams = torch.stack([own @ own.T for own in wide])
    squared_norms = grams.diagonal(dim1=1, dim2=2).sum(dim=1).clamp(min=1e-24)[:, None, None]
    identity, (linear, cubic, quintic) = torch.eye(grams.shape[1], device=grams.device), POLYNOMIAL
    grams, factors = grams / squared_norms, identity * squared_norms.rsqrt()
    for remaining in reversed(range(ROUNDS)):
        polynomial = grams.baddbmm(grams, grams, beta=cubic, alpha=quintic).add_(identity, alpha=linear)
        factors = polynomial @ factors
        grams = polynomial @ grams @ polynomial if remaining else grams
    return [
        factor @ own if own is given else given @ factor.T
        for factor, own, given in zip(factors, wide, matrices, strict=True)
    ]


class Muon(torch.optim.AdamW):
    """A group with `orthogonal` moves along its momentum, made as long in every direction as in any other."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        # The gradient scaler leaves it to a fused optimiser to skip a step that overflowed.
        taken: Any = 1 if (overflow := getattr(self, "found_inf", None)) is None else (overflow == 0).float()
        for group in (group for group in self.param_groups if group.get("orthogonal")):
            rate, share = taken * group["lr"], taken * (1 - MOMENTUM)
            alike = defaultdict[int, list[torch.Tensor]](list)
            for weight in group["params"]:
                if weight.grad is not None:
                    alike[min(len(weight), weight.numel() // len(weight))].append(weight)
            kept, size = 1 - rate * group["weight_decay"], rate * STEP_SIZE
            for weights in alike.values():
                directions = orthogonalised([self._ahead(weight, share) for weight in weights])
                for weight, direction in zip(weights, directions, strict=True):
                    target = weight.mul_(kept).movedim(1, -1)
                    target.sub_(direction.mul_(size).view(target.shape), alpha=max(direction.shape) ** 0.5)
        return super().step(closure)

    def _ahead(self, weight: torch.Tensor, share: Any) -> torch.Tensor:
        """Nesterov's momentum as a matrix, once the gradient has got this share of it."""
        state, gradient = self.state[weight], weight.grad
        assert gradient is not None
        weight.grad = None  # So AdamW passes over it.
        if not state:
            # AdamW loads no state without a step.
            state.update(momentum=torch.zeros_like(weight), step=torch.zeros(()))
        gradient.nan_to_num_(0, 0, 0)
        return gradient.lerp_(state["momentum"].lerp_(gradient, share), MOMENTUM).movedim(1, -1).flatten(1)
