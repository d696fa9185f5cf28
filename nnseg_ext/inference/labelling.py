"""From logits to labels on the scan's grid, and the fusion of experts with the generalist."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch

from nnseg_ext.geometry.frame import Frame
from nnseg_ext.geometry.grid import Box, whole

BLOCK = (12, 32, 32)
# A class whose logit is this far behind the best in all of a block is not interpolated there.
OUT_OF_REACH = 2.0

Receiver = Callable[[str, np.ndarray], None]
"""Takes a structure's name and its probabilities on the scan's grid, one structure at a time."""


@dataclass(frozen=True, eq=False)
class Labelling:
    classes: np.ndarray
    probability: np.ndarray | None = None
    """Of the chosen class, where that is not the background."""

    @classmethod
    def empty(cls, shape: tuple[int, ...], soft: bool = True) -> "Labelling":
        return cls(np.zeros(shape, np.uint8), np.zeros(shape, np.float32) if soft else None)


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


def label_scan(
    slabs: Iterable[torch.Tensor], frame: Frame, box: Box | None = None, soft: bool = False
) -> Labelling:
    """Interpolate consecutive (class, z, y, x) logits over `box` onto the scan, and take the best class.

    It works block by block, on the classes that compete there, so neither memory nor time grows with
    classes times scan size.
    """
    result, box = Labelling.empty(frame.scan_shape, soft), box or whole(frame.shape)
    for z, layer in _layers(slabs):
        starts = (
            range(0, max(length - 1, 1), edge)
            for length, edge in zip(layer.shape[2:], BLOCK[1:], strict=True)
        )
        for y, x in product(*starts):
            # Blocks share a plane of voxels, as the scan's voxels lie between two of these.
            block = layer[:, :, y : y + BLOCK[1] + 1, x : x + BLOCK[2] + 1].contiguous().float()
            sides = zip(box, (z, y, x), block.shape[1:], strict=True)
            _label_block(
                block, frame, tuple(slice(s.start + at, s.start + at + n) for s, at, n in sides), result
            )
    return result


def _layers(slabs: Iterable[torch.Tensor]) -> Iterator[tuple[int, torch.Tensor]]:
    """The same slices, cut to the depth of a block, each layer with its first slice's number."""
    first, slices = 0, list[torch.Tensor]()
    for slab in slabs:
        for plane in slab.unbind(1):
            if len(slices) > BLOCK[0]:
                yield first, torch.stack(slices, dim=1)
                first, slices = first + BLOCK[0], slices[-1:]
            slices.append(plane)
    yield first, torch.stack(slices, dim=1)


def _label_block(logits: torch.Tensor, frame: Frame, box: Box, result: Labelling) -> None:
    behind = logits - logits.amax(dim=0)
    candidates = (behind.flatten(1).amax(dim=1) > -OUT_OF_REACH).nonzero()[:, 0].tolist()
    if candidates in ([], [0]):
        return
    fine, target = frame.to_scan(logits[candidates], box)
    best, classes = fine[0], torch.full_like(fine[0], candidates[0], dtype=torch.uint8)
    for label, values in zip(candidates[1:], fine[1:], strict=True):
        # Classes rise, so the maximum lets a winner replace all earlier ones. It is far faster than argmax.
        torch.maximum(classes, (values > best).view(torch.uint8) * label, out=classes)
        best = torch.maximum(best, values)
    result.classes[target] = classes.cpu().numpy()
    if result.probability is not None:
        result.probability[target] = frame.to_scan(1 / behind.exp().sum(dim=0)[None], box)[0][0].cpu().numpy()


def fuse(base: Labelling, replaced: Iterable[int], claims: Iterable[Claim]) -> np.ndarray:
    """The base's classes, with experts in place of the `replaced` ones. It uses up `base`.

    An expert claims the voxels where its organ is more likely than not. A voxel claimed twice goes to the
    higher probability, and on a tie to the lower class, so the order of the claims does not matter.
    """
    classes, best = base.classes, base.probability
    if dropped := list(replaced):
        for plane in classes:
            if plane.any():
                plane[np.isin(plane, dropped, kind="table")] = 0
    for claim in claims:
        assert best is not None
        holder, held = classes[claim.box], best[claim.box]
        tied = (claim.probability == held) & (claim.label < holder)
        won = (claim.probability > 0.5) & ((holder == 0) | (claim.probability > held) | tied)
        np.copyto(holder, claim.label, where=won)
        np.copyto(held, claim.probability, where=won)
    return classes
