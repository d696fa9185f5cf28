"""A trained model: a base network, and the experts that replace it on their organs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from nnseg_ext.atlas.atlas import Atlas, Placement
from nnseg_ext.data.components import keep_largest_pieces
from nnseg_ext.data.names import Names
from nnseg_ext.data.volumes import Volume
from nnseg_ext.inference.labelling import Claim, Labelling, fuse
from nnseg_ext.inference.segmenter import Segmenter
from nnseg_ext.planning.preprocessing import Prepared
from nnseg_ext.planning.settings import Strict


class Composition(Strict):
    """Which networks and rules make up a model."""

    base: str
    """The configuration that labels every structure without an expert."""
    experts: list[str]
    largest_component: list[str]


@dataclass(frozen=True)
class Experts:
    locator: Segmenter
    atlas: Atlas
    networks: dict[int, Segmenter]
    """By class."""

    def place(self, scan: Volume) -> dict[int, Placement]:
        return self.locator.place(self.atlas, scan)

    def claims(
        self, prepared: Prepared, placements: dict[int, Placement], labels: Sequence[int]
    ) -> Iterator[Claim]:
        """`prepared` is the scan on the experts' grid. An organ that was not placed makes no claim."""
        for label in labels:
            if label in placements:
                claim = self.networks[label].claim(prepared, label, self.atlas.maps[label], placements[label])
                if claim is not None:
                    yield claim


@dataclass(frozen=True)
class Model:
    names: Names
    hounsfield: list[bool]
    """For each channel, whether all training scans were in Hounsfield units."""
    base: Segmenter
    experts: Experts | None = None
    largest_component: list[str] = field(default_factory=list)

    def segment(self, scan: Volume, structures: Sequence[str] | None = None) -> np.ndarray:
        """Classes on the scan's grid. Only the networks that `structures` needs are run."""
        wanted = [self.names.classes[name] for name in structures or self.names.structures]
        by_expert = [label for label in wanted if self.experts and label in self.experts.networks]
        base = Labelling.empty(scan.grid.shape)
        if by_expert != wanted:
            base = self.base.label(self.base.prepare(scan))
        claims: Iterator[Claim] = iter(())
        if self.experts and by_expert:
            prepared = self.experts.networks[by_expert[0]].prepare(scan)
            claims = self.experts.claims(prepared, self.experts.place(scan), by_expert)
        unwanted = set(self.names.classes.values()) - set(wanted)
        classes = fuse(base, {*by_expert, *unwanted}, claims)
        keep_largest_pieces(classes, (self.names.classes[name] for name in self.largest_component))
        return classes
