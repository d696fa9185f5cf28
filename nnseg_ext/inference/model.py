"""A trained model: a base network, and the experts that replace it on their organs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Protocol

import numpy as np
import torch

from nnseg_ext.atlas.atlas import Atlas, Placement
from nnseg_ext.atlas.organs import find_organs
from nnseg_ext.data.components import class_boxes, keep_largest_pieces
from nnseg_ext.data.grid import Box, bounding_box, grown, whole
from nnseg_ext.data.names import Names
from nnseg_ext.data.volumes import Volume
from nnseg_ext.inference.labelling import Claim, Labelling, fuse, label_scan, spread
from nnseg_ext.inference.refining import refine
from nnseg_ext.inference.segmenter import Segmenter, on_device_or_host
from nnseg_ext.planning.frame import Frame
from nnseg_ext.planning.preprocessing import Prepared
from nnseg_ext.planning.resampling import CPU
from nnseg_ext.planning.settings import Strict

# The base network looks this many of the locator's voxels beyond what that saw.
SKIP_MARGIN = 4
# Where the locator missed an organ, the base network must find it in this share of its expert's claim.
CONFIRMED_SHARE = 0.1

Receiver = Callable[[str, np.ndarray], None]
"""Takes a structure's name and its probabilities on the scan's grid, one structure at a time."""


class Predictor(Protocol):
    @property
    def names(self) -> Names: ...

    @property
    def hounsfield(self) -> list[bool]:
        """For each channel, whether all training scans were in Hounsfield units."""
        ...

    @property
    def orient(self) -> Callable[[str], None] | None:
        """Takes the orientation that the training scans were stored in, if the model does not record it."""
        ...

    def segment(
        self, scan: Volume, structures: Sequence[str] | None = None, receive: Receiver | None = None
    ) -> np.ndarray:
        """Classes on the scan's grid."""
        ...


class Composition(Strict):
    """Which networks and rules make up a model."""

    base: str
    """The configuration that labels every structure without an expert."""
    experts: list[str]
    largest_component: list[str]
    skips: bool = False
    """Whether the base looks only near where the locator saw its structures."""


@dataclass(frozen=True, eq=False)
class Sighting:
    """What the locator saw in a scan."""

    classes: np.ndarray
    frame: Frame
    placements: dict[int, Placement]

    def around(self, labels: Sequence[int], frame: Frame) -> Box | None:
        """The box of `frame` near these classes. None unless the locator saw them all."""
        if not set(labels) <= class_boxes(self.classes).keys():
            return None
        seen = grown(bounding_box(np.isin(self.classes, labels)) or (), SKIP_MARGIN, self.frame.shape)
        scales = np.divide(frame.shape, self.frame.shape)
        return tuple(
            slice(int(side.start * scale), min(int(np.ceil(side.stop * scale)), length))
            for side, scale, length in zip(seen, scales, frame.shape, strict=True)
        )

    def confirmed(self, claims: Iterable[Claim], overview: Callable[[], np.ndarray]) -> list[Claim]:
        """Those that the locator backs or else `overview`, which gives the base network's classes."""
        return [
            claim
            for claim in claims
            if not self.placements[claim.label].doubt or _is_confirmed(claim, overview())
        ]


@dataclass
class Preparer:
    """Gives one scan on a network's grid, and resamples it once for all networks that share a grid."""

    scan: Volume
    home: torch.device = CPU
    _by_spacing: dict[tuple[float, ...], Prepared] = field(default_factory=dict)

    def __call__(self, network: Segmenter) -> Prepared:
        spacing = tuple(network.preprocessor.configuration["spacing"])
        if spacing not in self._by_spacing:
            self._by_spacing[spacing] = network.prepare(self.scan, self.home)
        return self._by_spacing[spacing]


@dataclass(frozen=True)
class Experts:
    locator: Segmenter
    atlas: Atlas
    networks: dict[int, Segmenter]
    """By class."""

    def locate(self, scan: Volume, home: torch.device = CPU) -> Sighting:
        prepared = self.locator.prepare(scan, home)
        classes = self.locator.classes(prepared)
        organs = find_organs(classes, prepared.frame, list(self.atlas.maps))
        return Sighting(classes, prepared.frame, self.atlas.place(organs))

    def claims(
        self, prepare: Preparer, placements: dict[int, Placement], labels: Sequence[int]
    ) -> Iterator[Claim]:
        """An organ that was not placed makes no claim."""
        for label in labels:
            if label in placements:
                expert = self.networks[label]
                if claim := expert.claim(prepare(expert), label, self.atlas.maps[label], placements[label]):
                    yield claim


@dataclass(frozen=True)
class Model:
    names: Names
    hounsfield: list[bool]
    base: Segmenter
    experts: Experts | None = None
    largest_component: list[str] = field(default_factory=list)
    skips: bool = False
    first_stage: Segmenter | None = None
    """Where the base is the second of two, the network that tells it where to look."""
    orient = None

    def segment(
        self, scan: Volume, structures: Sequence[str] | None = None, receive: Receiver | None = None
    ) -> np.ndarray:
        """Only the networks that `structures` needs are run."""
        wanted = {self.names.classes[name]: name for name in structures or self.names.structures}
        classes = on_device_or_host(
            self.base.window.device, lambda home: self._segment(scan, wanted, receive, home)
        )
        keep_largest_pieces(classes, (self.names.classes[name] for name in self.largest_component))
        return classes

    def _segment(
        self, scan: Volume, wanted: dict[int, str], receive: Receiver | None, home: torch.device
    ) -> np.ndarray:
        by_expert = [label for label in wanted if self.experts and label in self.experts.networks]
        by_base = {label: name for label, name in wanted.items() if label not in by_expert}
        sighting = self.experts.locate(scan, home) if self.experts and (by_expert or self.skips) else None
        base, prepare = Labelling.empty(scan.grid.shape, soft=bool(by_expert)), Preparer(scan, home)
        box = None
        if by_base:
            prepared = prepare(self.base)
            box = sighting.around(list(by_base), prepared.frame) if sighting and self.skips else None
            base = self._label(prepared, box, by_base, bool(by_expert), receive)
            if box and _reaches_inner_face(base.classes, by_base, prepared.frame, box):
                base, box = self._label(prepared, None, by_base, bool(by_expert), receive), None

        claims: list[Claim] = []
        if self.experts and sighting:
            saw_all = bool(by_base) and box is None
            overview = cache(
                lambda: (base if saw_all else self._label(prepare(self.base), None, {}, False, None)).classes
            )
            claims = sighting.confirmed(
                self.experts.claims(prepare, sighting.placements, by_expert), overview
            )
        if receive:
            for label in by_expert:
                receive(wanted[label], spread((c for c in claims if c.label == label), scan.grid.shape))
        return fuse(base, set(self.names.classes.values()) - by_base.keys() if by_base else (), claims)

    def _label(
        self,
        prepared: Prepared,
        box: Box | None,
        wanted: dict[int, str],
        soft: bool,
        receive: Receiver | None,
    ) -> Labelling:
        frame, box = prepared.frame, box or whole(prepared.frame.shape)
        slabs: Iterable[torch.Tensor] = self.base.slabs(prepared, box)
        if self.first_stage:
            slabs, box = refine(self.first_stage, self.base, prepared)
        if receive:
            slabs = list(slabs)
            totals = [slab.float().logsumexp(dim=0) for slab in slabs]
            for label, name in wanted.items():
                probability = torch.cat(
                    [slab[label] - total for slab, total in zip(slabs, totals, strict=True)]
                ).exp()
                fine, target = frame.to_scan(probability[None], box)
                receive(name, spread([Claim(label, target, fine[0].cpu().numpy())], frame.scan_shape))
        return label_scan(slabs, frame, box, soft)


def _is_confirmed(claim: Claim, classes: np.ndarray) -> bool:
    """An expert has seen its organ in every training case, and takes a look-alike for one that is absent."""
    claimed = classes[claim.box][claim.probability > 0.5]
    return bool(np.count_nonzero(claimed == claim.label) >= CONFIRMED_SHARE * claimed.size)


def _reaches_inner_face(classes: np.ndarray, labels: Iterable[int], frame: Frame, box: Box) -> bool:
    """Whether a structure may go on where the network did not look."""
    seen = frame.in_scan(box)
    return any(
        np.isin(classes[seen][(*[slice(None)] * axis, face)], list(labels)).any()
        for axis, (side, length) in enumerate(zip(box, frame.shape, strict=True))
        for face, inner in ((slice(1), side.start > 0), (slice(-1, None), side.stop < length))
        if inner
    )
