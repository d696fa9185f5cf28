"""nnU-Net's resampling as one matrix product for each axis, which gives the same values far faster."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from scipy import ndimage

from nnseg_ext.errors import InputError
from nnseg_ext.geometry.components import class_boxes

SLAB_SLICES, BAND_VOXELS = 16, 32
# Shares that differ by less are a tie, which goes to the lower class as in nnU-Net.
TIE = 1e-4
CPU = torch.device("cpu")
_TORCH_ORDERS = {"linear": 1, "nearest-exact": 0}

Normaliser = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Interpolation:
    order: int = 1
    thick_axis: int | None = None
    """An axis of thick slices, which gets an order of its own."""
    thick_order: int = 0

    @classmethod
    def planned(
        cls, configuration: Mapping[str, Any], key: str, spacing: Sequence[float], target: Sequence[float]
    ) -> "Interpolation":
        """What a configuration's entry, such as `resampling_fn_data`, does between these spacings."""
        function, given = configuration[key], configuration[f"{key}_kwargs"]
        modes = given.get("mode", "linear"), given.get("aniso_axis_mode", "nearest-exact")
        if function == "resample_data_or_seg_to_shape":
            orders, separate = (given.get("order", 3), given.get("order_z", 0)), False
        elif function == "resample_torch_fornnunet" and set(modes) <= _TORCH_ORDERS.keys():
            orders, separate = (_TORCH_ORDERS[modes[0]], _TORCH_ORDERS[modes[1]]), None
        else:
            raise InputError(f"The plans' {key} is {function}, which is not supported. Use nnUNetv2_predict.")
        if (separate := given.get("force_separate_z", separate)) is False:
            return cls(orders[0])
        # Slow to load, and our own plans never need it.
        from nnunetv2.preprocessing.resampling.default_resampling import determine_do_sep_z_and_axis

        threshold = given.get("separate_z_anisotropy_threshold", 3)
        _, axis = determine_do_sep_z_and_axis(separate, spacing, target, threshold)
        return cls(orders[0], None if axis is None else int(axis), orders[1])

    def matrices(self, shape: Sequence[int], new_shape: Sequence[int]) -> list[torch.Tensor]:
        """For each axis, the (new voxel, old voxel) weights."""
        orders = [self.thick_order if axis == self.thick_axis else self.order for axis in range(3)]
        return list(map(_matrix, shape, new_shape, orders))

    def resample(
        self,
        voxels: np.ndarray,
        shape: Sequence[int],
        normalise: Normaliser = lambda slab: slab,
        device: torch.device = CPU,
    ) -> torch.Tensor:
        """(channel, z, y, x) of any type. Only a slab at a time becomes float32 and is normalised."""
        first = self.thick_axis or 0
        matrices = self.matrices(voxels.shape[1:], shape)
        matrices.insert(0, matrices.pop(first))
        ranges = []

        def watched(slab: np.ndarray) -> np.ndarray:
            slab = normalise(slab)
            if self.order > 1:
                ranges.append(np.stack([slab.min(axis=(2, 3)), slab.max(axis=(2, 3))]))
            return slab

        result = _multiply(np.moveaxis(voxels, first + 1, 1), matrices, watched, device)
        if ranges:
            # Splines overshoot. nnU-Net clips them to the range of the scan, or of each thick slice.
            low, high = torch.from_numpy(np.concatenate(ranges, axis=2))
            if self.thick_axis is None:
                low, high = low.amin(dim=1, keepdim=True), high.amax(dim=1, keepdim=True)
            else:
                low, high = low @ matrices[0].T, high @ matrices[0].T
            result.clamp_(low[..., None, None].to(device), high[..., None, None].to(device))
        return result.movedim(1, first + 1)


def resample_labels(classes: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Each voxel gets the class with the largest linear share. A class is worked on in its own box only."""
    if classes.shape == tuple(shape):
        return classes.copy()
    matrices = Interpolation().matrices(classes.shape, shape)
    result, best, drawn = np.zeros(shape, np.uint8), np.zeros(shape, np.float32), np.zeros(shape, np.float32)
    targets = []
    for label, box in class_boxes(classes).items():
        target = tuple(_span(matrix[:, side].any(dim=1)) for matrix, side in zip(matrices, box, strict=True))
        if any(side.start == side.stop for side in target):
            continue
        parts = [matrix[new, old] for matrix, new, old in zip(matrices, target, box, strict=True)]
        share = _multiply((classes[box] == label)[None], parts, lambda slab: slab, CPU)[0].numpy()
        np.copyto(result[target], label, where=share > best[target] + TIE)
        np.maximum(best[target], share, out=best[target])
        drawn[target] += share
        targets.append(target)
    for target in targets:
        # The background's share is 1 minus the sum of the others.
        result[target] *= drawn[target] + best[target] > 1 + TIE
    return result


@lru_cache(maxsize=32)
def _matrix(length: int, new_length: int, order: int) -> torch.Tensor:
    if length == new_length:
        return torch.eye(length)
    identity = np.eye(length, dtype=np.float32)
    weights = ndimage.zoom(identity, (new_length / length, 1), order=order, mode="nearest", grid_mode=True)
    # A spline's far tails are denormal numbers, which slow a processor's matrix product a hundredfold.
    return torch.from_numpy(np.where(np.abs(weights) < 1e-7, 0, weights))


def _span(used: torch.Tensor) -> slice:
    found = np.flatnonzero(used.numpy())
    return slice(int(found[0]), int(found[-1]) + 1) if found.size else slice(0, 0)


def _bands(matrix: torch.Tensor, device: torch.device) -> list[tuple[torch.Tensor, slice]]:
    """A few new voxels' weights at a time, with the old voxels that they reach. All others are zero."""
    spans = [(band, _span(band.any(dim=0))) for band in matrix.split(BAND_VOXELS)]
    return [(band[:, old].contiguous().to(device), old) for band, old in spans]


def _multiply(
    voxels: np.ndarray, matrices: Sequence[torch.Tensor], normalise: Normaliser, device: torch.device
) -> torch.Tensor:
    """Slab by slab, each adding to the few new slices that it reaches, so time is linear in the length."""
    along_z, along_y, along_x = matrices
    rows, columns = _bands(along_y, device), _bands(along_x, device)
    result = torch.zeros(len(voxels), len(along_z), len(along_y) * len(along_x), device=device)
    for start in range(0, voxels.shape[1], SLAB_SLICES):
        slab = slice(start, start + SLAB_SLICES)
        values = torch.from_numpy(normalise(voxels[:, slab].astype(np.float32, order="C"))).to(device)
        reached = _span(along_z[:, slab].any(dim=1))
        values = torch.cat([weights @ values[:, :, old] for weights, old in rows], dim=2)
        planes = torch.cat([values[..., old] @ weights.T for weights, old in columns], dim=3).flatten(2)
        for total, channel in zip(result, planes, strict=True):
            total[reached].addmm_(along_z[reached, slab].to(device), channel)
    return result.unflatten(2, (len(along_y), len(along_x)))
