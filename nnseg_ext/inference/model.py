"""A trained model: a base network, and the experts that replace it on their organs."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from nnseg_ext.atlas.atlas import Atlas, Placement
from nnseg_ext.atlas.organs import find_organs
from nnseg_ext.data.frozen import Strict
from nnseg_ext.data.names import Names
from nnseg_ext.data.volumes import Volume
from nnseg_ext.evaluation.overlap import count_overlaps
from nnseg_ext.geometry.components import class_boxes, keep_largest_components
from nnseg_ext.geometry.frame import Frame
from nnseg_ext.geometry.grid import Box, bounding_box, grown
from nnseg_ext.geometry.resampling import CPU
from nnseg_ext.inference.labelling import Claim, Labelling, Receiver, fuse, spread
from nnseg_ext.inference.segmenter import Segmenter, on_device_or_host
from nnseg_ext.inference.typical import Typical
from nnseg_ext.planning.preprocessing import Prepared, Preprocessor

# The base network looks this many of the locator's voxels beyond what that saw.
SKIP_MARGIN = 4
# Where the locator missed an organ, the base network must find it in this share of its expert's claim.
CONFIRMED_SHARE = 0.1

Result = TypeVar("Result")


class Labeller(Protocol):
    """What labels every structure that has no expert."""

    @property
    def preprocessor(self) -> Preprocessor: ...

    @property
    def device(self) -> torch.device: ...

    def prepare(self, scan: Volume, home: torch.device = CPU) -> Prepared: ...

    def labelling(
        self,
        prepared: Prepared,
        box: Box | None,
        wanted: dict[int, str],
        soft: bool,
        receive: Receiver | None,
    ) -> Labelling:
        """On the scan's grid. It need not look beyond `box`, and `receive` gets the `wanted` structures."""
        ...


@dataclass
class Evidence:
    """Filled in while a scan is segmented, with what tells how far the result can be trusted."""

    probability: np.ndarray | None = None
    """Of each voxel's structure, on the scan's grid."""
    agreement: dict[int, float] = field(default_factory=dict)
    """By class, the Dice of the result and the locator's."""
    kept: dict[int, float] = field(default_factory=dict)
    """By class, the share that the largest-component rule left."""


class Predictor(Protocol):
    @property
    def typical(self) -> Mapping[str, Typical]: ...

    @property
    def names(self) -> Names: ...

    @property
    def hounsfield(self) -> Sequence[bool]:
        """For each channel, whether all training scans were in Hounsfield units."""
        ...

    @property
    def orient(self) -> Callable[[str], None] | None:
        """Takes the orientation that the training scans were stored in, if the model does not record it."""
        ...

    def segment(
        self,
        scan: Volume,
        structures: Sequence[str] | None = None,
        receive: Receiver | None = None,
        evidence: Evidence | None = None,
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
    checks_locator: bool = False
    """Whether the base places the atlas anew in a scan where the locator or an expert misses an organ."""


@dataclass(frozen=True, eq=False)
class Localization:
    """What the locator saw in a scan."""

    classes: np.ndarray
    frame: Frame
    placements: dict[int, Placement]

    def agreement(self, classes: np.ndarray, ignore: int) -> dict[int, float]:
        """Its Dice with classes on the scan's grid."""
        frame = self.frame
        nearest = [
            ((first + step * np.arange(length)) / mm).astype(int)
            for first, step, length, mm in zip(
                frame.origin, frame.spacing, frame.shape, frame.scan_spacing, strict=True
            )
        ]
        overlaps = count_overlaps(classes[np.ix_(*nearest)], self.classes, ignore)
        return {label: own.dice for label, own in overlaps.items() if own.reference or own.predicted}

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


@dataclass
class ScanCache:
    """What has been worked out for one scan, so that networks and models which share it do so once."""

    scan: Volume
    home: torch.device = CPU
    reused: bool = False
    """Whether several models will ask, so that their networks' results are worth their memory."""
    _kept: dict[object, Any] = field(default_factory=dict)

    def on(self, home: torch.device) -> "ScanCache":
        if home != self.home:
            self.home, self._kept = home, {}
        return self

    def kept(self, key: object, compute: Callable[[], Result]) -> Result:
        if key not in self._kept:
            self._kept[key] = compute()
        return self._kept[key]

    def shared(self, key: object, compute: Callable[[], Result]) -> Result:
        """The caller may change what it gets."""
        return deepcopy(self.kept(key, compute)) if self.reused else compute()

    def prepared(self, network: Labeller) -> Prepared:
        own = network.preprocessor.configuration
        grid = own.spacing, own.normalization_schemes, own.use_mask_for_norm
        return self.kept(grid, lambda: network.prepare(self.scan, self.home))


@dataclass(frozen=True, eq=False)
class Experts:
    locator: Segmenter
    atlas: Atlas
    networks: dict[int, Segmenter]
    """By class. Each is on the device only while it works."""

    def locate(self, cache: ScanCache) -> Localization:
        def compute() -> Localization:
            prepared = cache.prepared(self.locator)
            classes = self.locator.classes(prepared)
            return Localization(classes, prepared.frame, self.placed_by(classes, prepared.frame))

        return cache.kept(self.locator, compute)

    def placed_by(self, classes: np.ndarray, frame: Frame) -> dict[int, Placement]:
        return self.atlas.place(find_organs(classes, frame, list(self.atlas.maps)))

    def claims(
        self, cache: ScanCache, labels: Sequence[int], placements: Mapping[int, Placement] | None = None
    ) -> Iterator[Claim]:
        """By default where the locator places them. An organ that was not placed makes no claim."""
        placements = self.locate(cache).placements if placements is None else placements
        for label in filter(placements.__contains__, labels):
            key = self.networks[label], placements[label].centre.tobytes(), placements[label].uncertainty
            if claim := cache.shared(key, functools.partial(self._claim, cache, label, placements[label])):
                yield claim

    def _claim(self, cache: ScanCache, label: int, placement: Placement) -> Claim | None:
        expert = self.networks[label]
        try:
            expert.window.move(expert.device)
            return expert.claim(cache.prepared(expert), label, self.atlas.maps[label], placement)
        finally:
            expert.window.move(CPU)


@dataclass(frozen=True, eq=False)
class Model:
    names: Names
    hounsfield: Sequence[bool]
    base: Labeller
    experts: Experts | None = None
    largest_component: list[str] = field(default_factory=list)
    skips: bool = False
    typical: Mapping[str, Typical] = field(default_factory=dict)
    checks_locator: bool = False
    orient = None

    def segment(
        self,
        scan: Volume,
        structures: Sequence[str] | None = None,
        receive: Receiver | None = None,
        evidence: Evidence | None = None,
        cache: ScanCache | None = None,
    ) -> np.ndarray:
        """Only the networks that `structures` needs are run."""
        wanted = {self.names.classes[name]: name for name in structures or self.names.structures}
        own = cache or ScanCache(scan)
        found = on_device_or_host(
            self.base.device, lambda home: self._segment(own.on(home), wanted, receive, bool(evidence))
        )
        kept = keep_largest_components(
            found.classes, map(self.names.classes.__getitem__, self.largest_component)
        )
        if evidence:
            evidence.probability, evidence.kept = found.probability, kept
            if self.experts:
                evidence.agreement = self.experts.locate(own).agreement(found.classes, self.names.ignore)
        return found.classes

    def _segment(
        self, cache: ScanCache, wanted: dict[int, str], receive: Receiver | None, soft: bool
    ) -> Labelling:
        experts, shape = self.experts, cache.scan.grid.shape
        by_expert = [label for label in wanted if experts and label in experts.networks]
        by_base = {label: name for label, name in wanted.items() if label not in by_expert}
        soft = soft or bool(by_expert) or cache.reused

        def labelled(box: Box | None, receive: Receiver | None = receive) -> Labelling:
            work = functools.partial(
                self.base.labelling, cache.prepared(self.base), box, by_base, soft, receive
            )
            return cache.shared((id(self.base), str(box)), work)

        base, box = Labelling.empty(shape, soft), None
        if by_base:
            frame = cache.prepared(self.base).frame
            box = experts.locate(cache).around(list(by_base), frame) if experts and self.skips else None
            base = labelled(box)
            if box and _reaches_inner_face(base.classes, by_base, frame, box):
                base, box = labelled(None), None

        @functools.cache
        def overview() -> np.ndarray:
            """The base's classes over the whole scan."""
            return (base if by_base and box is None else labelled(None, None)).classes

        claims = self._claims(experts, cache, by_expert, overview) if experts and by_expert else []
        if receive:
            for label in by_expert:
                receive(wanted[label], spread((c for c in claims if c.label == label), shape))
        fuse(base, set(self.names.classes.values()) - by_base.keys() if by_base else (), claims)
        return base

    def _claims(
        self, experts: Experts, cache: ScanCache, labels: list[int], overview: Callable[[], np.ndarray]
    ) -> list[Claim]:
        def within(placements: Mapping[int, Placement]) -> list[Claim]:
            return [
                claim
                for claim in experts.claims(cache, labels, placements)
                if not placements[claim.label].uncertainty or _is_confirmed(claim, overview())
            ]

        located = experts.locate(cache).placements
        if not self.checks_locator:
            return within(located)
        # One organ that the locator puts in the wrong place misplaces its neighbours too.
        is_sure = all(label in located and not located[label].uncertainty for label in experts.atlas.maps)
        if is_sure and len(claims := within(located)) == len(labels):
            return claims
        return within(experts.placed_by(overview(), Frame.of(cache.scan.grid)))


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
