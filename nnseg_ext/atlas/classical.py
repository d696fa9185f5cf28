"""Segmentation with no network, after S-CSL-UI (Okada et al., 2015).

The largest organ is found first. Each later one is the organ that those found so far place best, and its
atlas is sought near that place. Its intensities are then estimated from the scan itself.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import ndimage, signal, stats

from nnseg_ext.atlas.atlas import Atlas, OrganMap, Placement
from nnseg_ext.geometry.components import largest_component
from nnseg_ext.geometry.frame import Frame
from nnseg_ext.geometry.grid import Box

BINS, ROUNDS = 48, 3
# In voxels: against noise in the scan, and in place of the source's graph cut.
IMAGE_SMOOTHING, ODDS_SMOOTHING = 0.3, 0.6
# A few patients' masks are too sharp a prior. This is the blur, as a share of the calibrated margin.
PRIOR_BLUR = 0.1
# Contrast agent brightens an organ more in some patients. In deviations of its usual intensity.
ENHANCEMENTS, LIKENESS = (-0.8, 0, 0.8, 1.6, 2.4), 0.55
MIN_DENSITY, MIN_MATCH = 1e-3, 0.02


@dataclass(frozen=True)
class Outline:
    label: int
    box: Box
    probability: np.ndarray


def segment_organs(image: np.ndarray, frame: Frame, atlas: Atlas) -> Iterator[Outline]:
    """`image` is (z, y, x), normalised as the atlas's training cases were."""
    image = ndimage.gaussian_filter(image, IMAGE_SMOOTHING)
    free, waiting = np.ones(image.shape, bool), set(atlas.maps)
    centres: dict[int, np.ndarray] = {}
    while waiting:
        expected = {label: place for label in waiting if (place := atlas.layout.predict(label, centres))}
        if expected:
            label = min(
                expected, key=lambda label: (expected[label].uncertainty / _size(atlas.maps[label]), label)
            )
        else:
            label = max(waiting, key=lambda label: atlas.maps[label].volume)
        waiting.remove(label)
        mean, deviation = atlas.intensities[label]
        unlike = np.where(free, (image - mean) / deviation, np.inf)
        centre = _best_match(unlike, frame, atlas.maps[label], expected.get(label))
        if (found := _outline(label, image, free, frame, atlas.maps[label], centre)) is None:
            continue
        if (mask := largest_component(found.probability > 0.5)).any():
            free[found.box] &= ~mask
            middle = np.add(ndimage.center_of_mass(mask), [side.start for side in found.box])
            centres[label] = frame.origin + frame.spacing * middle
            yield found


def _size(organ: OrganMap) -> float:
    return float(np.cbrt(organ.volume))


def _best_match(unlike: np.ndarray, frame: Frame, organ: OrganMap, expected: Placement | None) -> np.ndarray:
    """Where the map holds the most voxels of one organ-like intensity, and its surroundings the fewest."""
    halves = np.ceil((np.array(organ.probability.shape) // 2 + 2) * organ.spacing / frame.spacing).astype(int)
    shape = tuple((2 * halves + 1).tolist())
    own = Frame(shape, tuple(frame.spacing), tuple(map(slice, (0, 0, 0), shape)), shape)
    inner = organ.on_frame(own, own.origin + own.spacing * halves)
    outer = np.maximum(ndimage.maximum_filter(inner, 5) - inner, 0)
    template = np.flip(inner / max(inner.sum(), 1e-6) - outer / max(outer.sum(), 1e-6))
    matches = [
        signal.fftconvolve(np.exp(-0.5 * ((unlike - shift) / LIKENESS) ** 2), template, "same")
        for shift in ENHANCEMENTS
    ]
    score = np.log(np.maximum(np.max(matches, axis=0), MIN_MATCH))
    if expected:
        for axis, along in enumerate(np.indices(frame.shape, sparse=True)):
            away = frame.origin[axis] + frame.spacing[axis] * along - expected.centre[axis]
            score -= 0.5 * (away / expected.uncertainty) ** 2
    return frame.origin + frame.spacing * np.unravel_index(score.argmax(), score.shape)


def _outline(
    label: int, image: np.ndarray, free: np.ndarray, frame: Frame, organ: OrganMap, centre: np.ndarray
) -> Outline | None:
    """Bayes' rule, with the organ's and its surroundings' intensities estimated in turn with its outline."""
    if (region := organ.region(frame, Placement(centre))) is None:
        return None
    values, allowed = image[region.box], region.mask & free[region.box]
    prior = ndimage.gaussian_filter(
        organ.on_frame(frame, centre)[region.box], PRIOR_BLUR * organ.margin / frame.spacing
    )
    prior = np.clip(prior, 0.01, 0.95)
    edges = np.linspace(values.min(), values.max() + 1e-6, BINS + 1)
    bins, belief = np.digitize(values, edges[1:-1]), allowed * prior**3
    for _ in range(ROUNDS):
        if not belief.any():
            return None
        quartiles = np.quantile(values, (0.25, 0.5, 0.75), weights=belief, method="inverted_cdf")
        deviation = max((quartiles[2] - quartiles[0]) / 1.35, edges[1] - edges[0])
        own = np.diff(stats.norm.cdf(edges, quartiles[1], deviation))
        others = np.bincount(bins.ravel(), (1 - belief).ravel(), BINS)
        ratio = np.log((own + MIN_DENSITY) / (others / max(others.sum(), 1) + MIN_DENSITY))
        odds = ndimage.gaussian_filter(ratio[bins], ODDS_SMOOTHING) + np.log(prior / (1 - prior))
        belief = allowed / (1 + np.exp(-odds))
    return Outline(label, region.box, belief.astype(np.float32))
