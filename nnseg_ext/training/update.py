"""What one batch does to the weights. Training and the planner's trial both take this step."""

import logging
from collections.abc import Sequence

import torch
from torch import nn
from torch._dynamo.exc import TorchDynamoException

from nnseg_ext.networks.devices import mixed_precision
from nnseg_ext.planning.plans import Recipe
from nnseg_ext.training.losses import Logits
from nnseg_ext.training.methods import Batch, Method
from nnseg_ext.training.optimizers import make_optimizer, set_learning_rates

log = logging.getLogger(__name__)

MAX_GRADIENT_NORM = 12


class Update:
    def __init__(
        self,
        networks: Sequence[nn.Module],
        method: Method,
        recipe: Recipe,
        device: torch.device,
        mixed: bool = True,
    ) -> None:
        """The first network predicts."""
        self._networks, self._method, self._recipe, self._device = networks, method, recipe, device
        self._mixed = mixed
        self.optimizer = make_optimizer(list(networks), recipe)
        self.scaler = torch.amp.GradScaler("cuda", enabled=device.type == "cuda")

    def __call__(self, batch: Batch, step: int) -> torch.Tensor:
        """Gives the loss."""
        set_learning_rates(self.optimizer, self._recipe, step)
        try:
            loss = self._backward(batch)
        except TorchDynamoException as error:
            log.warning(
                f"Compiling failed ({str(error).strip().splitlines()[0]}), so training goes on without it."
            )
            torch.compiler.set_stance("force_eager")
            loss = self._backward(batch)
        self.scaler.unscale_(self.optimizer)
        for network in self._networks:
            if learning := [weight for weight in network.parameters() if weight.grad is not None]:
                nn.utils.clip_grad_norm_(learning, MAX_GRADIENT_NORM)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self._method.after_step()
        return loss.detach()

    def forward(self, images: torch.Tensor) -> Logits:
        with mixed_precision(self._device, self._mixed):
            return self._networks[0](images)

    def _backward(self, batch: Batch) -> torch.Tensor:
        self.optimizer.zero_grad()
        loss = self._method.loss(self.forward, batch)
        self.scaler.scale(loss).backward()
        return loss
