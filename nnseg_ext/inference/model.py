"""A trained model: a base network, and the experts that replace it on their organs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from nnseg_ext.atlas.atlas import Atlas, Placement
from nnseg_ext.data.components import keep_largest_pieces
from nnseg_ext.data.grid import whole
from nnseg_ext.data.names import Names
from nnseg_ext.data.volumes import Volume
from nnseg_ext.inference.labelling import Claim, Labelling, fuse, label_scan, spread
from nnseg_ext.inference.segmenter import Segmenter
from nnseg_ext.planning.preprocessing import Prepared
from nnseg_ext.planning.settings import Strict

Receiver = Callable[[str, np.ndarray], None]
"""Takes a structure's name and its probabilities on the scan's grid, one structure at a time."""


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

    def segment(
        self, scan: Volume, structures: Sequence[str] | None = None, receive: Receiver | None = None
    ) -> np.ndarray:
        """Classes on the scan's grid. Only the networks that `structures` needs are run."""
        wanted = {self.names.classes[name]: name for name in structures or self.names.structures}
        by_expert = [label for label in wanted if self.experts and label in self.experts.networks]
        base = Labelling.empty(scan.grid.shape)
        if by_base := [label for label in wanted if label not in by_expert]:
            prepared = self.base.prepare(scan)
            logits = self.base.logits(prepared)
            base = label_scan(logits, prepared.frame)
            if receive:
                probabilities = logits.float().softmax(dim=0)
                for label in by_base:
                    fine, box = prepared.frame.to_scan(
                        probabilities[label][None], whole(prepared.frame.shape)
                    )
                    receive(wanted[label], spread([Claim(label, box, fine[0].numpy())], scan.grid.shape))
        claims: list[Claim] = []
        if self.experts and by_expert:
            prepared = self.experts.networks[by_expert[0]].prepare(scan)
            claims = list(self.experts.claims(prepared, self.experts.place(scan), by_expert))
        if receive:
            for label in by_expert:
                receive(
                    wanted[label],
                    spread([claim for claim in claims if claim.label == label], scan.grid.shape),
                )
        unwanted = set(self.names.classes.values()) - set(wanted)
        classes = fuse(base, {*by_expert, *unwanted}, claims)
        keep_largest_pieces(classes, (self.names.classes[name] for name in self.largest_component))
        return classes
