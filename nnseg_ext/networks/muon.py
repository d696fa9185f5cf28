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
        for group in self.param_groups:
            for weight in group["params"] if group.get("orthogonal") else ():
                if weight.grad is not None:
                    self._move(weight, weight.grad, group["lr"], group["weight_decay"])
                    weight.grad = None  # So AdamW passes over it.
        return super().step(closure)

    def _move(self, weight: torch.Tensor, gradient: torch.Tensor, rate: float, decay: float) -> None:
        state = self.state[weight]
        if not state:
            # AdamW loads no state without a step.
            state.update(momentum=torch.zeros_like(weight), step=torch.zeros(()))
        # The gradient scaler leaves it to a fused optimiser to skip a step that overflowed.
        taken: Any = (
            1 if (overflow := getattr(self, "found_inf", None)) is None else (overflow == 0).to(weight)
        )
        gradient.nan_to_num_(0, 0, 0)
        momentum = state["momentum"].lerp_(gradient, taken * (1 - MOMENTUM))
        ahead = gradient.lerp_(momentum, MOMENTUM).movedim(1, -1)
        direction = orthogonalised(ahead.flatten(1))
        length = taken * rate * STEP_SIZE * max(direction.shape) ** 0.5
        weight.mul_(1 - taken * rate * decay).sub_(length * direction.reshape(ahead.shape).movedim(-1, 1))
