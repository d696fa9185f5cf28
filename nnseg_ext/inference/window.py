"""nnU-Net's sliding window, with its tiles and its Gaussian weights, that hands on each slab once it is done.

So its memory does not grow with the scan's length.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import combinations, pairwise

import torch
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window
from torch.nn import functional

from nnseg_ext.geometry.grid import Box, relative
from nnseg_ext.inference.tiles import MIN_BLEND_WEIGHT, Corner, Tiles, in_doubt
from nnseg_ext.networks.devices import full_precision, low_precision, mixed_precision

GAUSSIAN_SIGMA = 1 / 8
# Voxels in a batch of tiles: enough to fill a GPU, and few enough for a processor's cache.
BATCH_VOXELS = {"cuda": 4 * 128**3, "cpu": 4 * 224**2}
# The background's logit in a tile that is skipped, where the others' are 0.
SKIPPED_LEAD = 12.0

Network = Callable[[torch.Tensor], torch.Tensor]
"""From (tile, channel, ...) intensities to (tile, output, ...) logits."""


@dataclass(frozen=True, eq=False)
class SlidingWindow:
    networks: Sequence[Network]
    """Their logits are averaged."""
    patch: Sequence[int]
    device: torch.device
    halo: int = 0
    """Voxels on each side of a tile for which the networks give nothing."""
    step: float = 0.5
    mirror_axes: tuple[int, ...] = ()
    exact: bool = False
    short: float = 0
    """With fewer slices, a scan is padded with its end slices. So many zeros would upset instance norm."""

    def move(self, device: torch.device) -> None:
        """Its networks' weights, which can wait on the host between uses."""
        for network in self.networks:
            if isinstance(network, torch.nn.Module):
                network.to(device)

    def logits(self, image: torch.Tensor, box: Box) -> torch.Tensor:
        return torch.cat(list(self.slabs(image, box)), dim=1)

    @torch.inference_mode()
    def slabs(self, image: torch.Tensor, box: Box) -> Iterator[torch.Tensor]:
        """Consecutive (output, z, y, x) logits over `box` of a (channel, z, y, x) image, on its device."""
        edges = [1, *(edge - 2 * self.halo for edge in self.patch)][-3:]
        # A network that normalises each patch must see tissue around a small box, not padding.
        seen = tuple(map(_widen, box, edges, image.shape[1:]))
        shape, wanted = [side.stop - side.start for side in seen], relative(box, seen)
        corners = [sorted(set(axis)) for axis in compute_steps_for_sliding_window(shape, edges, self.step)]
        blends = [_blend_weights(*axis, image.device) for axis in zip(corners, edges, strict=True)]
        cuts = list(pairwise(sorted({*corners[0], *(first + edges[0] for first in corners[0])})))
        sums: dict[tuple[int, int], torch.Tensor] = {}

        tiles = Tiles(corners, edges, blends, skips=not self.exact)
        # An image that did not fit on the device leaves no room for batches either.
        room = BATCH_VOXELS.get(self.device.type, 0) if image.device.type == self.device.type else 0
        # In float32, torch gives one small tile alone a slower convolution than it gives a batch.
        size = max(room * (1 if low_precision(self.device) else 2) // math.prod(self.patch), 1)

        def weight_of(z: int, y: int, x: int) -> torch.Tensor:
            return blends[0][z][:, None, None] * blends[1][y][:, None] * blends[2][x]

        def add(corner: Corner, logits: torch.Tensor, weight: torch.Tensor) -> None:
            z, y, x = corner
            for cut in cuts[bisect_left(cuts, (z, 0)) : bisect_left(cuts, (z + edges[0], 0))]:
                if cut not in sums:
                    sums[cut] = self._zeros(logits, outputs, [cut[1] - cut[0], *shape[1:]])
                part = slice(cut[0] - z, cut[1] - z)
                target = sums[cut][: len(logits), :, y : y + edges[1], x : x + edges[2]]
                for plane, source, share in zip(
                    target.unbind(1), logits[:, part].unbind(1), weight[part], strict=True
                ):
                    plane.addcmul_(source, share)

        for batch, skipped, done in tiles.batches(size):
            if batch:
                patches = torch.stack([self._crop(image, seen, corner, edges) for corner in batch])
                weights = torch.stack([weight_of(*corner) for corner in batch])
                predicted = self._predict(patches, weights)
                outputs = predicted.shape[1]
                tiles.look_at(batch, predicted)
                for each in zip(batch, predicted, weights, strict=True):
                    add(*each)
            for corner in skipped:
                add(corner, SKIPPED_LEAD * tiles.empty(corner).to(image.device)[None], weight_of(*corner))
            while cuts and cuts[0][1] <= done:
                first = cuts[0][0]
                depth = slice(max(wanted[0].start - first, 0), max(wanted[0].stop - first, 0))
                if (slab := sums.pop(cuts.pop(0))[:, depth, wanted[1], wanted[2]]).numel():
                    yield slab

    def _zeros(self, logits: torch.Tensor, outputs: int, shape: list[int]) -> torch.Tensor:
        """Classes last in memory, as the networks give them."""
        dtype = torch.float32 if self.exact else torch.float16
        return logits.new_zeros(*shape, outputs, dtype=dtype).movedim(-1, 0)

    def _crop(self, image: torch.Tensor, seen: Box, corner: Sequence[int], edges: list[int]) -> torch.Tensor:
        inside, padding = [], []
        for side, first, edge, length in zip(seen, corner, edges, image.shape[1:], strict=True):
            start, stop = side.start + first - self.halo, side.start + first + edge + self.halo
            inside.append(slice(max(start, 0), stop))
            padding += [max(stop - length, 0), max(-start, 0)]
        part = image[(slice(None), *inside)]
        if image.shape[1] < self.short:
            part = functional.pad(part, [0, 0, 0, 0, padding[1], padding[0]], "replicate")
            padding[:2] = 0, 0
        return functional.pad(part, padding[::-1])

    def _predict(self, patches: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        tiles = patches.to(self.device)
        logits = self._run(tiles, ())
        axes = [axis + 5 - len(self.patch) for axis in self.mirror_axes]
        if flips := [flip for count in range(len(axes)) for flip in combinations(axes, count + 1)]:
            mirrored = torch.ones(len(tiles), dtype=torch.bool, device=self.device)
            if not self.exact:
                mirrored = (
                    (in_doubt(logits) & (weights.to(self.device) > MIN_BLEND_WEIGHT)).flatten(1).any(dim=1)
                )
            if mirrored.any():
                total = logits[mirrored].float()
                for flip in flips:
                    total += self._run(tiles[mirrored], flip)
                logits[mirrored] = (total / (1 + len(flips))).to(logits.dtype)
        return logits.to(patches.device)

    def _run(self, tiles: torch.Tensor, flip: tuple[int, ...]) -> torch.Tensor:
        tiles = tiles.flip(flip) if flip else tiles
        with mixed_precision(self.device, not self.exact), full_precision() if self.exact else nullcontext():
            tiles = tiles if len(self.patch) == 3 else tiles[:, :, 0]
            logits = self.networks[0](tiles)
            for other in self.networks[1:]:
                logits = logits.float() + other(tiles)
        logits = logits if len(self.patch) == 3 else logits[:, :, None]
        logits = logits / len(self.networks) if len(self.networks) > 1 else logits
        return logits.flip(flip) if flip else logits


def _blend_weights(corners: list[int], edge: int, device: torch.device) -> dict[int, torch.Tensor]:
    """Each tile's Gaussian along one axis, divided by the sum of all. Their products then add up to 1."""
    gaussian = torch.exp(
        -0.5 * ((torch.arange(edge, device=device) - edge // 2) / (edge * GAUSSIAN_SIGMA)) ** 2
    )
    total = gaussian.new_zeros(corners[-1] + edge)
    for first in corners:
        total[first : first + edge] += gaussian
    return {first: gaussian / total[first : first + edge] for first in corners}


def _widen(side: slice, edge: int, length: int) -> slice:
    """At least one tile long. An image shorter than that lies in the middle of it."""
    if edge > length:
        return slice(-((edge - length) // 2), edge - (edge - length) // 2)
    size = max(side.stop - side.start, edge)
    start = min(max((side.start + side.stop - size) // 2, 0), length - size)
    return slice(start, start + size)
