"""From logits to labels on the scan's grid, and the fusion of experts with the generalist."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from nnseg_ext.data.grid import Box, bounding_box
from nnseg_ext.planning.frame import Frame

SLAB_SLICES = 8


@dataclass(frozen=True, eq=False)
class Labelling:
    classes: np.ndarray
    probability: np.ndarray
    """Of the chosen class, where that is not the background."""

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Labelling":
        return cls(np.zeros(shape, np.uint8), np.zeros(shape, np.float32))


@dataclass(frozen=True, eq=False)
class Claim:
    """One expert's answer on the scan's grid."""

    label: int
    box: Box
    probability: np.ndarray


def spread(claims: Iterable[Claim], shape: tuple[int, ...]) -> np.ndarray:
    """One structure's probability over the whole scan: 0 outside its claim."""
    probability = np.zeros(shape, np.float32)
    for claim in claims:
        probability[claim.box] = claim.probability
    return probability


def label_scan(logits: torch.Tensor, frame: Frame) -> Labelling:
    """Interpolate (class, z, y, x) logits onto the scan and take the best class.

    It works slab by slab, around the structures and on the classes found there, so memory does not grow
    with classes times scan size.
    """
    result = Labelling.empty(frame.scan_shape)
    depth = logits.shape[1]
    for start in range(0, max(depth - 1, 1), SLAB_SLICES):
        # Slabs share a slice, as scan slices lie between two of these.
        slab = slice(start, min(start + SLAB_SLICES + 1, depth))
        values = logits[:, slab].float()
        confidence, winners = values.softmax(dim=0).max(dim=0)
        if not (around := bounding_box((winners > 0).any(dim=0).numpy(), margin=2)):
            continue
        present = torch.bincount(winners.flatten()).nonzero()[:, 0]
        fields = torch.cat([values[present], confidence[None]])[:, :, around[0], around[1]]
        fine, box = frame.to_scan(fields, (slab, *around))
        if fine.numel():
            result.classes[box] = present[fine[:-1].max(dim=0).indices].numpy()
            result.probability[box] = fine[-1].numpy()
    return result


def fuse(base: Labelling, replaced: Iterable[int], claims: Iterable[Claim]) -> np.ndarray:
    """The base's classes, with experts in place of the `replaced` ones.

    An expert claims the voxels where its organ is more likely than not. A voxel claimed twice goes to the
    higher probability, and on a tie to the lower class, so the order of the claims does not matter.
    """
    kept = np.arange(256, dtype=np.uint8)
    kept[list(replaced)] = 0
    classes = kept[base.classes]
    best = np.where(classes > 0, base.probability, np.float32(0))
    for claim in claims:
        holder, held = classes[claim.box], best[claim.box]
        stronger = (claim.probability > held) | ((claim.probability == held) & (claim.label < holder))
        won = stronger & (claim.probability > 0.5)
        holder[won], held[won] = claim.label, claim.probability[won]
    return classes
