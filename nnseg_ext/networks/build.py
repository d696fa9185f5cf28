"""From an nnU-Net configuration to its network."""

from collections.abc import Mapping

import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from torch import nn

from nnseg_ext.data.frozen import thawed
from nnseg_ext.errors import InputError
from nnseg_ext.networks.catalogue import is_nnunets, network_name
from nnseg_ext.networks.configuration import Configuration
from nnseg_ext.networks.expert import ExpertNetwork

Weights = Mapping[str, torch.Tensor]

# Plans come with models from elsewhere, and any other name in them could be a function that runs code.
_KINDS = ("Conv", "InstanceNorm", "BatchNorm", "Dropout")
_LAYERS = {
    f"{module}.{name}"
    for name in (*(f"{kind}{n}d" for kind in _KINDS for n in (2, 3)), "LeakyReLU", "ReLU", "GELU", "SiLU")
    for module in ("torch.nn", getattr(nn, name).__module__)
}


def build_network(
    configuration: Configuration,
    channels: int,
    classes: int,
    deep_supervision: bool = False,
    draws: bool = True,
) -> nn.Module:
    """`classes` counts the background. A configuration with an `expert` entry gives two outputs.

    Without `draws`, its weights are yet to be loaded.
    """
    name, settings = (
        configuration.architecture.network_class_name,
        thawed(configuration.architecture.arch_kwargs),
    )
    imports, expert = configuration.architecture.imports, configuration.expert
    unknown = [settings[key] for key in imports if settings[key] not in (None, *_LAYERS)]
    if unknown := unknown + [name] * (network_name(configuration) is None):
        raise InputError(
            f"The plans name {unknown[0]}, which is not among the networks and layers known to be safe. If "
            "you trust this model, use nnUNetv2_predict."
        )
    own_head = expert is not None and expert.start != "generalist"
    network = get_network_from_plans(
        name, settings, imports, channels, 2 if own_head else classes, draws, deep_supervision
    )
    if not deep_supervision:
        # Distributed training refuses trainable weights that get no gradient.
        for head in heads(network)[:-1]:
            head.requires_grad_(False)
    return network if expert is None else ExpertNetwork(network, 1 if own_head else expert.label)


def load_network(configuration: Configuration, channels: int, classes: int, weights: Weights) -> nn.Module:
    # Drawing random weights takes longer than reading the trained ones. nnU-Net's networks can skip it.
    skip = is_nnunets(configuration)
    with torch.device("meta" if skip else "cpu"):
        network = build_network(configuration, channels, classes, draws=False)
    try:
        # Models are often passed on in float16, to halve their size.
        full = {key: value.float() if value.is_floating_point() else value for key, value in weights.items()}
        network.load_state_dict(full, assign=skip)
    except RuntimeError as error:
        raise InputError("Its weights are not those of the network that its plans name.") from error
    return network


def heads(network: nn.Module) -> list[nn.Module]:
    """The layers that give logits, coarsest first."""
    layers = (module for name, module in network.named_modules() if name.endswith("seg_layers"))
    return list(next(layers, nn.ModuleList()).children())


@torch.no_grad()
def start_at_priors(network: nn.Module, shares: torch.Tensor) -> None:
    """Make a new network predict each class's share of the voxels, which it would else spend steps on."""
    for head in heads(network):
        head.get_parameter("bias").copy_(shares.log())
