"""Muon (Jordan et al., 2024) for convolutions, and AdamW for all other weights.

torch's Muon takes matrices only. timm's always computes in bfloat16, which many processors only emulate.
"""

from typing import Any

import torch
from torch import nn

from nnseg_ext.networks.devices import low_precision

MOMENTUM = 0.95
# Five rounds of this odd polynomial bring every singular value near 1.
ROUNDS, POLYNOMIAL = 5, (3.4445, -4.775, 2.0315)
# The root mean square of AdamW's steps, in learning rates, so that one rate suits both.
STEP_SIZE = 0.2


def is_kernel(weight: nn.Parameter) -> bool:
    """Of a convolution that mixes channels."""
    return weight.ndim > 3 and min(weight.shape[:2]) > 1


def orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    matrix = (matrix / matrix.norm().clamp(min=1e-12)).to(low_precision(matrix.device) or matrix.dtype)
    linear, cubic, quintic = POLYNOMIAL
    for _ in range(ROUNDS):
        square = matrix @ matrix.T
        matrix = matrix.addmm(square.addmm(square, square, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix


class Muon(torch.optim.AdamW):
    """A group with `orthogonal` moves along its momentum, made as long in every direction as in any other."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        # The gradient scaler leaves it to a fused optimiser to skip a step that overflowed.
        taken: Any = 1 if (overflow := getattr(self, "found_inf", None)) is None else (overflow == 0).float()
        for group in (group for group in self.param_groups if group.get("orthogonal")):
            rate = taken * group["lr"]
            factors = taken * (1 - MOMENTUM), rate * STEP_SIZE, 1 - rate * group["weight_decay"]
            for weight in group["params"]:
                if weight.grad is not None:
                    self._move(weight, weight.grad, *factors)
                    weight.grad = None  # So AdamW passes over it.
        return super().step(closure)

    def _move(self, weight: torch.Tensor, gradient: torch.Tensor, share: Any, size: Any, kept: Any) -> None:
        """`share` is the gradient's in the momentum, and `kept` what decay leaves of the weight."""
        state = self.state[weight]
        if not state:
            # AdamW loads no state without a step.
            state.update(momentum=torch.zeros_like(weight), step=torch.zeros(()))
        gradient.nan_to_num_(0, 0, 0)
        ahead = gradient.lerp_(state["momentum"].lerp_(gradient, share), MOMENTUM).movedim(1, -1)
        direction = orthogonalised(ahead.flatten(1))
        length = size * max(direction.shape) ** 0.5
        weight.mul_(kept).sub_(length * direction.reshape(ahead.shape).movedim(-1, 1))
