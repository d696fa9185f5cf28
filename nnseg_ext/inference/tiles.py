"""The order of a sliding window's tiles, and which of them are not needed.

Overlap takes most of the time, and only matters where there are structures. So the fewest tiles that cover
the image go first, and the others are skipped where those saw nothing but background.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, product

import numpy as np
import torch

# A tile is neither mirrored nor, unless it covers, predicted if the background's logit leads by this wherever
# its blend weight exceeds this.
SURE_LEAD, MIN_BLEND_WEIGHT = 3.0, 0.05

Corner = tuple[int, ...]


def in_doubt(logits: torch.Tensor) -> torch.Tensor:
    """(tile, z, y, x): true where a structure may be."""
    return logits[:, 0] - logits[:, 1:].amax(dim=1) < SURE_LEAD


class Tiles:
    def __init__(
        self,
        corners: Sequence[Sequence[int]],
        edges: Sequence[int],
        blends: Sequence[Mapping[int, torch.Tensor]],
        skips: bool,
    ) -> None:
        """Each argument has one entry for z, y and x. `blends` has a tile's weights by its corner."""
        self._edges, self._depth = edges, corners[0][-1] + edges[0]
        covering = set(product(*(map(_covering, corners, edges) if skips else corners)))
        self._optional = set(product(*corners)) - covering
        # A covering tile goes before every other that it overlaps.
        self._order = sorted(product(*corners), key=lambda own: own[0] - edges[0] * (own in covering))
        if self._optional:
            self._found = np.zeros([own[-1] + edge for own, edge in zip(corners, edges, strict=True)], bool)
            self._cores = [{at: _core(at, weights) for at, weights in own.items()} for own in blends]

    def batches(self, size: int) -> Iterator[tuple[list[Corner], list[Corner], int]]:
        """The tiles to predict, those to skip, and the first slice that a later tile reaches."""
        reached = [*reversed([*accumulate((own[0] for own in reversed(self._order)), min)]), self._depth]
        batch, skipped = list[Corner](), list[Corner]()
        for index, corner in enumerate(self._order):
            if len(batch) == size or (corner in self._optional and not self._optional.issuperset(batch)):
                yield batch, skipped, reached[index]
                batch, skipped = [], []
            (batch if self._is_needed(corner) else skipped).append(corner)
        yield batch, skipped, self._depth

    def look_at(self, batch: Sequence[Corner], logits: torch.Tensor) -> None:
        """Each batch's result must come here before the next batch is asked for."""
        if self._optional and not self._optional.issuperset(batch):
            for corner, found in zip(batch, in_doubt(logits).cpu().numpy(), strict=True):
                self._found[self._box(corner)] |= found

    def empty(self, corner: Corner) -> torch.Tensor:
        """True where no covering tile saw a structure."""
        return torch.from_numpy(~self._found[self._box(corner)])

    def _is_needed(self, corner: Corner) -> bool:
        if corner not in self._optional:
            return True
        return bool(self._found[tuple(own[at] for own, at in zip(self._cores, corner, strict=True))].any())

    def _box(self, corner: Corner) -> tuple[slice, ...]:
        return tuple(slice(at, at + edge) for at, edge in zip(corner, self._edges, strict=True))


def _covering(corners: Sequence[int], edge: int) -> list[int]:
    chosen = [corners[0]]
    for corner, following in zip(corners[1:], [*corners[2:], np.inf], strict=False):
        if following > chosen[-1] + edge:
            chosen.append(corner)
    return chosen


def _core(corner: int, weights: torch.Tensor) -> slice:
    """Where a tile counts, along one axis."""
    counts = (weights > MIN_BLEND_WEIGHT * weights.max()).nonzero()[:, 0].tolist()
    return slice(corner + counts[0], corner + counts[-1] + 1)
