"""nnU-Net configurations for a given spacing and size."""

import json
import math
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from nnunetv2.experiment_planning.experiment_planners.residual_unets.residual_encoder_unet_planners import (
    ResEncUNetPlanner,
)
from nnunetv2.preprocessing.resampling.resample_torch import resample_torch_fornnunet
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

from nnseg_ext.data.frozen import thawed
from nnseg_ext.errors import InputError
from nnseg_ext.networks.catalogue import NETWORKS, Sizes, Unpadded
from nnseg_ext.networks.configuration import Configuration
from nnseg_ext.planning.fingerprint import Fingerprint
from nnseg_ext.planning.plans import PLANS_NAME

NNUNET_MEMORY_GB = 8
NNUNET_WIDTH = 32
# Left for the driver and the batches.
RESERVED_GB = 1.5


class ConfigurationPlanner(ExperimentPlanner):
    """nnU-Net's planner, at a given spacing and with a cap on the patch."""

    def __init__(self, dataset_name: str, fingerprint: Fingerprint, memory_gb: float) -> None:
        super().__init__(dataset_name, plans_name=PLANS_NAME, suppress_transpose=True)
        self.dataset_fingerprint = fingerprint.for_nnunet()
        self.extent = fingerprint.extent
        self.scans = len(fingerprint.cases)
        self.memory_gb = min(NNUNET_MEMORY_GB, max(memory_gb - RESERVED_GB, 1))
        self.max_voxels = math.inf

    def unet(
        self,
        name: str,
        spacing: float | list[float],
        width: int,
        size: float | Sequence[int],
        dimensions: int = 3,
    ) -> Configuration:
        """`size` is a patch, or the most voxels that a patch may have."""
        whole_shape = np.maximum(np.round(self.extent / spacing), 1).astype(int).tolist()
        median_shape = whole_shape[-dimensions:]
        self.UNet_base_num_features = width
        if isinstance(size, Sequence):
            start, self.max_voxels, self.UNet_vram_target_GB = list(size), math.inf, 1e6
        else:
            start, self.max_voxels, self.UNet_vram_target_GB = median_shape, size, self.memory_gb
        configuration = self.get_plans_for_configuration(
            np.broadcast_to(spacing, 3)[-dimensions:].tolist(),
            start,
            f"{PLANS_NAME}_{name}",
            math.prod(whole_shape) * self.scans,
            {},
        )
        own = {
            "patch_size": list(map(int, configuration["patch_size"])),
            "median_image_size_in_voxels": median_shape,
        }
        return Configuration.model_validate(thawed(configuration | own | {"batch_dice": True}))

    def own(
        self,
        name: str,
        network: str,
        spacing: float,
        width: int,
        patch: Sequence[int],
        window: int | None = None,
    ) -> Configuration:
        """For a network that is not nnU-Net's. Its patch and width are rounded up to what it can take."""
        spec = NETWORKS[network]
        if spec.extra and find_spec(spec.extra) is None:
            raise InputError(
                f"The network {network} needs {spec.extra.upper()}. In the clone, run: "
                f'pip install ".[{spec.extra}]"'
            )
        arguments: dict[str, Any] = {"width": width}
        # Normalisation and resampling are as for any other configuration.
        if isinstance(sizes := spec.layout, Unpadded):
            if not all(edge in sizes.edges for edge in patch):
                examples = ", ".join(map(str, sizes.edges[:3]))
                raise InputError(
                    f"The unpadded U-Net cannot take the patch {list(patch)}. Use {examples}, ..."
                )
            common = self.unet(name, spacing, width, patch).updated(patch_size=patch, halo=sizes.halo)
        else:
            assert isinstance(sizes, Sizes)
            edges = [_round_up(edge, sizes.edge_multiple) for edge in patch]
            edges[int(np.argmax(patch))] = max(*edges, sizes.longest_edge)
            arguments = {"size": edges, "width": _round_up(width, sizes.width_multiple)}
            if spec.window:
                # A window that does not divide the slice would spend attention on padding.
                arguments["window"] = window or 7 + any(edge % (7 * sizes.edge_multiple) for edge in edges)
            common = self.unet(name, spacing, width, [8] * len(patch), len(patch)).updated(patch_size=edges)
        return common.updated(
            architecture={
                "network_class_name": spec.path,
                "arch_kwargs": arguments,
                "_kw_requires_import": [],
            }
        )

    def static_estimate_VRAM_usage(
        self, patch: Sequence[int], channels: int, classes: int, name: str, settings: dict, imports: tuple
    ) -> float:
        # nnU-Net's own sets the thread count from nnUNet_n_proc_DA, which fails where that is 0.
        if math.prod(patch) > self.max_voxels:
            return math.inf
        return _feature_count(tuple(patch), channels, classes, name, json.dumps(settings), imports)

    def determine_resampling(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return *_linear(is_seg=False), *_linear(is_seg=True)

    def determine_segmentation_softmax_export_fn(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return _linear(is_seg=False)


class ResidualPlanner(ConfigurationPlanner, ResEncUNetPlanner):
    """The same, for nnU-Net's residual encoder."""


@cache
def _feature_count(
    patch: tuple[int, ...], channels: int, classes: int, name: str, settings: str, imports: tuple
) -> float:
    """One plan asks for the same network many times, and building it is most of the planner's work."""
    with torch.device("meta"):
        network = get_network_from_plans(
            name, json.loads(settings), imports, channels, classes, allow_init=False
        )
    return network.compute_conv_feature_map_size(patch)


def _linear(is_seg: bool) -> tuple[Any, dict[str, bool]]:
    return resample_torch_fornnunet, {"is_seg": is_seg, "force_separate_z": False}


def _round_up(number: float, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple
