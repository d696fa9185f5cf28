"""Trained networks that new plans go on from: those of an earlier round, or of another model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from nnseg_ext.data.files import staged
from nnseg_ext.data.names import Names
from nnseg_ext.networks.build import Weights, build_network, heads, start_at_priors
from nnseg_ext.networks.configuration import Configuration
from nnseg_ext.planning.plans import TEACHER_3D, Plans

STARTS = "starts"


@dataclass(frozen=True)
class TrainedNetwork:
    configuration: Configuration
    weights: Callable[[], Weights]


@dataclass(frozen=True)
class Start:
    title: str
    """Where it comes from, for the user. It goes into the plans, and so names no path."""
    identity: str
    """Differs for other weights."""
    structures: Sequence[str]
    """Those of the networks' outputs after the background's."""
    intensities: Mapping[str, Any]
    hounsfield: Sequence[bool]
    networks: Mapping[str, TrainedNetwork]
    """By the name of their configuration."""

    @classmethod
    def of(
        cls,
        title: str,
        identity: str,
        plans: Plans,
        names: Names,
        weights: Mapping[str, Callable[[], Weights]],
    ) -> "Start":
        networks = {name: TrainedNetwork(plans.configurations[name], own) for name, own in weights.items()}
        return cls(
            title, identity, list(names.structures), plans.intensities, plans.pipeline.hounsfield, networks
        )

    def rows(self, names: Names) -> dict[int, int]:
        """From each class that it knows by name, and the background, to its own output for it."""
        meanings = names.match([(name,) for name in self.structures], self.title)
        known = {meanings.get(name): row for row, name in enumerate(self.structures, start=1)}
        return {0: 0} | {label: known[name] for name, label in names.classes.items() if name in known}

    def knows_all(self, names: Names) -> bool:
        return self.rows(names).keys() >= set(names.classes.values())

    def expert(self, label: int, names: Names) -> TrainedNetwork | None:
        experts = {own.label: each for each in self.networks.values() if (own := each.configuration.expert)}
        return experts.get(self.rows(names).get(label, 0))


def start_file(preprocessed: Path, name: str) -> Path:
    return preprocessed / STARTS / f"{name}.safetensors"


def write_starts(start: Start, plans: Plans, names: Names, preprocessed: Path) -> None:
    """Each stage's first weights, with outputs for the plans' structures."""
    for name, configuration in plans.configurations.items():
        # The 3D teacher has the student's.
        if name != TEACHER_3D and (own := plans.recipes[name].start):
            source = (
                start.expert(configuration.expert.label, names)
                if configuration.expert
                else start.networks[name]
            )
            assert source is not None
            weights = _with_new_outputs(source.weights(), configuration, plans, start.rows(names))
            with staged(start_file(preprocessed, own)) as draft:
                draft.write_bytes(
                    safetensors.torch.save(
                        {key: value.clone().contiguous() for key, value in weights.items()}
                    )
                )


def _with_new_outputs(
    trained: Weights, configuration: Configuration, plans: Plans, rows: dict[int, int]
) -> Weights:
    if configuration.expert and configuration.expert.start != "generalist":
        return trained  # Its two outputs stay what they were.
    torch.manual_seed(plans.pipeline.seed)
    shares = torch.tensor(plans.pipeline.class_shares)
    network = build_network(configuration, len(plans.pipeline.hounsfield), len(shares))
    start_at_priors(network, shares)
    weights, ours, theirs = (
        {key: value.float() if value.is_floating_point() else value for key, value in trained.items()},
        list(rows),
        list(rows.values()),
    )
    for prefix in (name for name, layer in network.named_modules() if layer in heads(network)):
        weight, bias = (network.get_parameter(f"{prefix}.{kind}").detach() for kind in ("weight", "bias"))
        old_weight, old_bias = weights[f"{prefix}.weight"], weights[f"{prefix}.bias"]
        # A new structure starts as a rare kind of background, so it disturbs nothing that is known.
        weight[:], bias[:] = old_weight[0], old_bias[0] + bias - bias[0]
        weight[ours], bias[ours] = old_weight[theirs], old_bias[theirs]
        weights |= {f"{prefix}.weight": weight, f"{prefix}.bias": bias}
    return weights
