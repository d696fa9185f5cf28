"""The optimiser and the learning rate that a recipe names."""

import torch
from torch import nn

from nnseg_ext.planning.plans import Recipe

POLY_EXPONENT = 0.9
SGD_DECAY, ADAMW_DECAY = 3e-5, 1e-2


def make_optimizer(network: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    parameters, rate = network.parameters(), recipe.learning_rate
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(parameters, rate, momentum=0.99, nesterov=True, weight_decay=SGD_DECAY)
    decay = ADAMW_DECAY if recipe.optimizer == "adamw" else 0
    return torch.optim.AdamW(parameters, rate, weight_decay=decay, fused=True)


def learning_rate(recipe: Recipe, step: int) -> float:
    warmed = min((step + 1) / max(recipe.warmup * recipe.steps, 1), 1)
    decayed = (1 - step / recipe.steps) ** POLY_EXPONENT if recipe.schedule == "poly" else 1
    return recipe.learning_rate * warmed * decayed
