"""The optimiser and the learning rate that a recipe names."""

import torch
from torch import nn

from nnseg_ext.networks.build import heads
from nnseg_ext.planning.plans import Recipe

POLY_EXPONENT = 0.9
SGD_DECAY, ADAMW_DECAY = 3e-5, 1e-2


def make_optimizer(networks: list[nn.Module], recipe: Recipe) -> torch.optim.Optimizer:
    """Two groups of weights: the bodies', and those of the layers that give logits."""
    in_heads = {
        id(weight) for network in networks for layer in heads(network) for weight in layer.parameters()
    }
    weights = [weight for network in networks for weight in network.parameters() if weight.requires_grad]
    body, head = (
        [weight for weight in weights if (id(weight) in in_heads) == wanted] for wanted in (False, True)
    )
    groups = [{"params": body}, {"params": head}]
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=0.99, nesterov=True, weight_decay=SGD_DECAY, fused=True)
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
