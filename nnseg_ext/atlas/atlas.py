"""One probability map for each organ, centred on the organ, and the way to place it on a patient.

An organ's map goes where the locator saw that organ. If the locator missed it, or saw something of the
wrong size or in the wrong place, it goes where the other organs say it should be (after Okada et al., 2015).
"""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors.numpy
from scipy import ndimage

from nnseg_ext.atlas.organs import Organ, look_up
from nnseg_ext.data.files import Readable, require_version, staged
from nnseg_ext.geometry.frame import Frame
from nnseg_ext.geometry.grid import Box, bounding_box, whole

FORMAT_VERSION = 1
# What the locator saw is no organ if its volume is outside these multiples of the usual one,
PLAUSIBLE_VOLUME = (0.1, 5.0)
# or if it is further than this many deviations from where its neighbours put it.
PLAUSIBLE_DEVIATIONS = 3.0


@dataclass(frozen=True, eq=False)
class Region:
    """The part of a frame where an organ may be."""

    box: Box
    mask: np.ndarray


@dataclass(frozen=True)
class Placement:
    centre: np.ndarray
    uncertainty: float = 0.0
    """Millimetres to add to the margin, where the centre comes from the neighbours."""


@dataclass(frozen=True, eq=False)
class OrganMap:
    probability: np.ndarray
    """(z, y, x) on a grid whose middle voxel is the organ's centre."""
    spacing: float
    margin: float
    """Millimetres beyond the non-zero probabilities that an unseen organ may reach."""
    volume: float

    def on_frame(
        self, frame: Frame, centre: np.ndarray, values: np.ndarray | None = None, box: Box | None = None
    ) -> np.ndarray:
        """The probabilities, or other values on a grid with the same middle, over a frame or a box of it."""
        values = self.probability if values is None else values
        positions = [
            frame.origin[axis] + frame.spacing[axis] * np.arange(side.start, side.stop)
            for axis, side in enumerate(box or whole(frame.shape))
        ]
        return look_up(
            values,
            [(positions[axis] - centre[axis]) / self.spacing + values.shape[axis] // 2 for axis in range(3)],
        )

    def region(self, frame: Frame, placement: Placement, growth: float = 0) -> Region | None:
        """None if all of it is out of view."""
        reach = (self.margin + placement.uncertainty + growth) / self.spacing
        allowed = ndimage.distance_transform_edt(np.pad(self.probability, int(reach) + 1) == 0) <= reach
        mask = self.on_frame(frame, placement.centre, allowed)
        box = bounding_box(mask)
        return None if box is None else Region(box, mask[box])


@dataclass(frozen=True, eq=False)
class Layout:
    """Where the organs lie from one another. Both arrays are indexed by [from class, to class]."""

    offsets: np.ndarray
    """The mean (z, y, x) step between two centres."""
    deviations: np.ndarray
    """The root mean square error of that step. Infinite for organs never seen together."""

    def predict(self, label: int, centres: dict[int, np.ndarray]) -> Placement | None:
        """Where the other organs put this one. Closer relations count for more."""
        others = [other for other in centres if other != label and np.isfinite(self.deviations[other, label])]
        if not others:
            return None
        votes = np.array([centres[other] + self.offsets[other, label] for other in others])
        deviations = self.deviations[others, label]
        # One organ found in the wrong place must not drag the others after it.
        dissent = np.linalg.norm(votes - np.median(votes, axis=0), axis=1) / deviations
        weights = (dissent <= max(PLAUSIBLE_DEVIATIONS, dissent.min())) / deviations**2
        return Placement(
            np.average(votes, axis=0, weights=weights), float(np.average(deviations, weights=weights))
        )


@dataclass(frozen=True, eq=False)
class Atlas:
    maps: dict[int, OrganMap]
    layout: Layout
    intensities: dict[int, np.ndarray] = field(default_factory=dict)
    """Each organ's mean and deviation, which only the classical method has."""

    def place(self, seen: dict[int, Organ]) -> dict[int, Placement]:
        """A centre for each organ that can be placed, from the organs that a label map shows."""
        low, high = PLAUSIBLE_VOLUME
        centres = {
            label: organ.centre
            for label, organ in seen.items()
            if label in self.maps and low <= organ.volume / self.maps[label].volume <= high
        }
        placements = {}
        for label in self.maps:
            expected = self.layout.predict(label, centres)
            if label in centres and not _contradicts(expected, centres, label):
                placements[label] = Placement(centres[label])
            elif expected is not None:
                placements[label] = expected
        return placements

    def coverage(
        self, placements: dict[int, Placement], frame: Frame, classes: np.ndarray
    ) -> dict[int, float]:
        """For each organ in a label map on `frame`, the share that lies in its region before any growth."""
        shares = {}
        for label, organ_map in self.maps.items():
            if voxels := np.count_nonzero(classes == label):
                region = organ_map.region(frame, placements[label]) if label in placements else None
                inside = np.count_nonzero(region.mask & (classes[region.box] == label)) if region else 0
                shares[label] = float(inside / voxels)
        return shares

    def save(self, file: Path) -> None:
        arrays = {"format_version": np.array(FORMAT_VERSION), **vars(self.layout)}
        for label, organ in self.maps.items():
            arrays[f"probability.{label}"] = organ.probability
            arrays[f"spacing_margin_volume.{label}"] = np.array([organ.spacing, organ.margin, organ.volume])
        arrays |= {f"intensities.{label}": values for label, values in self.intensities.items()}
        with staged(file) as draft:
            draft.write_bytes(safetensors.numpy.save(arrays))

    @classmethod
    def load(cls, file: Readable) -> "Atlas":
        arrays = safetensors.numpy.load(file.read_bytes())
        require_version(int(arrays["format_version"]), FORMAT_VERSION, str(file))
        labels = sorted(int(key.split(".")[1]) for key in arrays if key.startswith("probability."))
        maps = {
            label: OrganMap(
                arrays[f"probability.{label}"], *arrays[f"spacing_margin_volume.{label}"].tolist()
            )
            for label in labels
        }
        intensities = {label: arrays[key] for label in labels if (key := f"intensities.{label}") in arrays}
        return cls(maps, Layout(arrays["offsets"], arrays["deviations"]), intensities)


def _contradicts(expected: Placement | None, centres: dict[int, np.ndarray], label: int) -> bool:
    """It takes two neighbours to outvote an organ's own estimate."""
    if expected is None or len(centres) < 3:
        return False
    return bool(
        np.linalg.norm(centres[label] - expected.centre) > PLAUSIBLE_DEVIATIONS * expected.uncertainty
    )
