"""How large each structure is in the training patients, and where it lies among the others."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from nnseg_ext.data.frozen import Strict
from nnseg_ext.geometry.components import class_boxes

# A few patients show too little variety, so they are joined by this many made-up ones. Those differ by this
# much in log volume, and lie this share of a structure's size from its place.
PRIOR_CASES, PRIOR_LOG_VOLUME, PRIOR_SHIFT = 2, 0.35, 0.5
# With fewer structures, none can be told to be the one that is out of place.
MIN_LANDMARKS = 3


@dataclass(frozen=True, eq=False)
class Extent:
    """One structure in one scan."""

    millilitres: float
    centre: np.ndarray
    """(z, y, x) in mm."""


class Typical(Strict):
    log_volume: float
    log_volume_deviation: float
    centre: tuple[float, float, float]
    centre_deviation: float

    def volume_score(self, extent: Extent) -> float:
        """In standard deviations."""
        return float(np.log(extent.millilitres) - self.log_volume) / self.log_volume_deviation


def extents(classes: np.ndarray, spacing: Sequence[float]) -> dict[int, Extent]:
    found = {}
    for label, box in class_boxes(classes).items():
        mask = classes[box] == label
        centre = np.add(ndimage.center_of_mass(mask), [side.start for side in box]) * spacing
        found[label] = Extent(float(mask.sum() * np.prod(spacing)) / 1000, centre)
    return found


def typical_of(cases: Sequence[Mapping[str, Extent]]) -> dict[str, Typical]:
    names = list(dict.fromkeys(name for case in cases for name in case))
    if not names:
        return {}
    nowhere = np.full(3, np.nan)
    centres = np.array([[case[name].centre if name in case else nowhere for name in names] for case in cases])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN slice")  # A case that shows no structure.
        # Patients lie differently on the table, so each is moved onto the others.
        for _ in range(3):
            centres -= np.nanmedian(centres - np.nanmean(centres, axis=0), axis=1, keepdims=True)

    def deviation(values: np.ndarray, prior: float) -> float:
        squares = ((values - values.mean(axis=0)) ** 2).sum() + PRIOR_CASES * prior**2
        return round(float(np.sqrt(squares / (len(values) - 1 + PRIOR_CASES))), 3)

    typical = {}
    for name, own in zip(names, centres.swapaxes(0, 1), strict=True):
        own, volumes = own[~np.isnan(own[:, 0])], np.log([c[name].millilitres for c in cases if name in c])
        edge = 10 * np.exp(volumes.mean() / 3)
        typical[name] = Typical(
            log_volume=round(volumes.mean(), 3),
            log_volume_deviation=deviation(volumes, PRIOR_LOG_VOLUME),
            centre=own.mean(axis=0).round(1).tolist(),
            centre_deviation=deviation(own, PRIOR_SHIFT * edge),
        )
    return typical


def place_scores(typical: Mapping[str, Typical], found: Mapping[str, Extent]) -> dict[str, float]:
    """How far each structure is from where the others put it, in standard deviations."""
    shifts = {name: own.centre - typical[name].centre for name, own in found.items() if name in typical}
    if len(shifts) < MIN_LANDMARKS:
        return {}
    common = np.median(list(shifts.values()), axis=0)
    return {
        name: float(np.linalg.norm(own - common)) / typical[name].centre_deviation
        for name, own in shifts.items()
    }
