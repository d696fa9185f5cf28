"""From an nnU-Net configuration to its network."""

from collections.abc import Mapping
from typing import Any

import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from torch import nn

from nnseg_ext.networks.expert import ExpertNetwork


def build_network(
    configuration: Mapping[str, Any], channels: int, classes: int, deep_supervision: bool = False
) -> nn.Module:
    """`classes` counts the background. A configuration with an `expert` entry gives two outputs."""
    architecture, expert = configuration["architecture"], configuration.get("expert")
    own_head = expert is not None and expert["head"] == "random"
    network = get_network_from_plans(
        architecture["network_class_name"],
        architecture["arch_kwargs"],
        architecture["_kw_requires_import"],
        channels,
        2 if own_head else classes,
        deep_supervision=deep_supervision,
    )
    if not deep_supervision:
        # Distributed training refuses trainable weights that get no gradient.
        for head in heads(network)[:-1]:
            head.requires_grad_(False)
    return network if expert is None else ExpertNetwork(network, 1 if own_head else expert["label"])


def heads(network: nn.Module) -> list[nn.Module]:
    """The layers that give logits, coarsest first."""
    layers = (module for name, module in network.named_modules() if name.endswith("seg_layers"))
    return list(next(layers, nn.ModuleList()).children())


@torch.no_grad()
def start_at_priors(network: nn.Module, shares: torch.Tensor) -> None:
    """Make a new network predict each class's share of the voxels, which it would else spend steps on."""
    for head in heads(network):
        head.get_parameter("bias").copy_(shares.log())
