"""The optimiser and the learning rates that a recipe names."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from nnseg_ext.networks.build import heads
from nnseg_ext.networks.muon import Muon, is_kernel
from nnseg_ext.planning.plans import Recipe

POLY_EXPONENT = 0.9
SGD_DECAY, ADAMW_DECAY, MUON_DECAY = 3e-5, 1e-2, 5e-2


def make_optimizer(networks: list[nn.Module], recipe: Recipe) -> torch.optim.Optimizer:
    members = defaultdict(list)
    for network in networks:
        rates = _peak_rates(network, recipe)
        in_heads = {weight for layer in heads(network) for weight in layer.parameters()}
        for weight in network.parameters():
            if weight.requires_grad:
                orthogonal = recipe.optimizer == "muon" and is_kernel(weight) and weight not in in_heads
                rate = recipe.head_learning_rate if weight in in_heads else rates[weight]
                members[rate, orthogonal].append(weight)
    groups = [
        {"params": weights, "peak": rate}
        | ({"orthogonal": True, "weight_decay": MUON_DECAY} if orthogonal else {})
        for (rate, orthogonal), weights in members.items()
    ]
    if recipe.optimizer == "sgd":
        sgd = torch.optim.SGD(groups, momentum=0.99, nesterov=True, weight_decay=SGD_DECAY, fused=True)
        # Fused SGD leaves these uninitialised if the gradient scaler skips its first step.
        sgd.state.update(
            {
                weight: {"momentum_buffer": torch.zeros_like(weight)}
                for weights in members.values()
                for weight in weights
            }
        )
        return sgd
    kind = Muon if recipe.optimizer == "muon" else torch.optim.AdamW
    return kind(groups, weight_decay=0 if recipe.optimizer == "adam" else ADAMW_DECAY, fused=True)


def load_optimizer(optimizer: torch.optim.Optimizer, stored: dict[str, Any]) -> None:
    """Fused steps need each state in its weight's memory layout, which differs by device."""
    optimizer.load_state_dict(stored)
    for weight, state in optimizer.state.items():
        state |= {key: torch.empty_like(weight).copy_(own) for key, own in state.items() if own.ndim > 1}


def _peak_rates(network: nn.Module, recipe: Recipe) -> dict[nn.Parameter, float]:
    """Layers that ImageNet never trained learn at the geometric mean of the body's rate and the head's."""
    rates = dict.fromkeys(network.parameters(), recipe.learning_rate)
    for part in network.modules():
        if getattr(part, "starts_untrained", False):
            rates |= dict.fromkeys(
                part.parameters(), (recipe.learning_rate * recipe.head_learning_rate) ** 0.5
            )
    return rates


def set_learning_rates(optimizer: torch.optim.Optimizer, recipe: Recipe, step: int) -> None:
    warmed = min((step + 1) / max(recipe.warmup * recipe.steps, 1), 1)
    decayed = (1 - step / recipe.steps) ** POLY_EXPONENT if recipe.schedule == "poly" else 1
    for group in optimizer.param_groups:
        group["lr"] = group["peak"] * warmed * decayed
