"""The optimiser and the learning rate that a recipe names."""

import torch
from torch import nn

from nnseg_ext.networks.build import heads
from nnseg_ext.planning.plans import Recipe

POLY_EXPONENT = 0.9
SGD_DECAY, ADAMW_DECAY = 3e-5, 1e-2


def make_optimizer(network: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    """Two groups of weights: the body's, and those of the layers that give logits."""
    head = [parameter for layer in heads(network) for parameter in layer.parameters()]
    body = [parameter for parameter in network.parameters() if all(parameter is not each for each in head)]
    groups = [{"params": body}, {"params": head}]
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=0.99, nesterov=True, weight_decay=SGD_DECAY)
    return torch.optim.AdamW(
        groups, weight_decay=ADAMW_DECAY if recipe.optimizer == "adamw" else 0, fused=True
    )


def set_learning_rates(optimizer: torch.optim.Optimizer, recipe: Recipe, step: int) -> None:
    warmed = min((step + 1) / max(recipe.warmup * recipe.steps, 1), 1)
    decayed = (1 - step / recipe.steps) ** POLY_EXPONENT if recipe.schedule == "poly" else 1
    for group, peak in zip(
        optimizer.param_groups, (recipe.learning_rate, recipe.head_learning_rate), strict=True
    ):
        group["lr"] = peak * warmed * decayed
