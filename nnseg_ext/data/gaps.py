"""Signs that a structure was drawn on some slices only, so that its zeros do not mean "not here"."""

from dataclasses import dataclass

import numpy as np

from nnseg_ext.data.labels import Labels
from nnseg_ext.geometry.grid import PLANES, bounding_box, grown, relative

# Anatomy tapers. It does not end within a quarter of its own width, at most of its largest area.
WIDTH_PER_DISTANCE, MOST = 4, 0.6
# Tips and specks have less than this share of the area beside them, or fewer samples.
TIP_SHARE, SPECK_SAMPLES = 0.3, 6
# A slice is looked at in about this many places along each edge.
SAMPLES = 64


@dataclass(frozen=True)
class Gap:
    label: int
    plane: str


def stops_abruptly(labels: Labels) -> bool:
    """Whether the whole drawing stops as anatomy does not: at full width, or after single axial slices."""
    thickness, *in_plane = labels.volume.grid.spacing
    areas = np.array([np.count_nonzero(plane) for plane in labels.volume.voxels]) * np.prod(in_plane)
    edges = np.flatnonzero(np.diff(areas > 0, prepend=False, append=False))
    runs = list(map(slice, edges[::2], edges[1::2]))
    ends = [run.start for run in runs if run.start > 0] + [
        run.stop - 1 for run in runs if run.stop < len(areas)
    ]
    wide = (areas >= MOST * areas.max()) & (np.sqrt(areas) > WIDTH_PER_DISTANCE * thickness)
    return bool(wide[ends].any()) or sum(run.stop - run.start == 1 for run in runs) >= max(3, len(runs) / 2)


def find_gap(labels: Labels, ignore: int) -> Gap | None:
    """A structure that is missing from annotated voxels where its neighbouring slices say that it is."""
    classes, spacing = labels.volume.voxels, np.array(labels.volume.grid.spacing)
    if (box := bounding_box(classes, margin=1)) is None:
        return None
    layers = [(classes[box], set(range(1, ignore)) - labels.overlapped.keys())]
    # What others leave of a structure can be a thin shell, so such a one is judged by its whole mask.
    for label, (box, mask) in labels.overlapped.items():
        around = grown(box, 1, classes.shape)
        own = np.zeros_like(classes[around])
        own[relative(box, around)][mask] = label
        own[classes[around] == ignore] = ignore
        layers.append((own, {label}))
    for axis, plane in enumerate(PLANES):
        for layer, wanted in layers:
            if found := wanted & _Slices(layer, spacing, axis, ignore).with_gaps():
                return Gap(min(found), plane)
    return None


class _Slices:
    """Samples of the annotated slices across one axis."""

    def __init__(self, classes: np.ndarray, spacing: np.ndarray, axis: int, ignore: int) -> None:
        strides = np.maximum(np.array(classes.shape) // SAMPLES, 1)
        strides[axis] = 1
        sample = classes[:, :: strides[1], :: strides[2]].copy()
        if axis:
            sample = sample[sample.min(axis=(1, 2)) < ignore]
            strides[0] = max(len(sample) // SAMPLES, 1)
        sample = np.ascontiguousarray(np.moveaxis(sample[:: strides[0]], axis, 0))
        known = np.flatnonzero((sample < ignore).any(axis=(1, 2)))
        self.ignore, self.steps, self.shape = ignore, np.diff(known), sample.shape[1:]
        self.planes = sample[known].reshape(len(known), sample[0].size)
        drawn = np.flatnonzero((self.planes > 0) & (self.planes < ignore))
        keys = drawn // self.planes.shape[1] * ignore + self.planes.ravel()[drawn]
        self.areas = np.bincount(keys, minlength=len(known) * ignore).reshape(-1, ignore)
        # A sample's edge, in slice distances.
        self.edge = np.sqrt(np.delete(spacing * strides, axis).prod()) / spacing[axis]

    def with_gaps(self) -> set[int]:
        if len(self.planes) < 2:
            return set()
        large = (self.areas >= TIP_SHARE * self.areas.max(axis=0)) & (self.areas >= SPECK_SAMPLES)
        found = self._sheets(large) | self._drawn_apart(large)
        return found | {
            label for label in np.flatnonzero(large.any(axis=0)).tolist() if self._skips(label, large)
        }

    def _is_wide(self, areas: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return np.sqrt(areas) * self.edge > WIDTH_PER_DISTANCE * steps[:, None]

    def _sheets(self, large: np.ndarray) -> set[int]:
        """One slice thick, and wide. On a coarse grid a vessel along a slice is as thin, but is a line."""
        areas, found = self.areas[1:-1], set()
        sudden = np.maximum(self.areas[:-2], self.areas[2:]) <= TIP_SHARE * areas
        wide = self._is_wide(areas, np.minimum(self.steps[:-1], self.steps[1:]))
        for below, label in np.argwhere(large[1:-1] & sudden & wide).tolist():
            own = self.planes[below + 1] == label
            alone = own & ~np.isin(self.planes[[below, below + 2]], (label, self.ignore)).any(axis=0)
            edges = [own.reshape(self.shape).any(axis=axis).sum() for axis in (0, 1)]
            if alone.sum() >= MOST * own.sum() and min(edges) >= WIDTH_PER_DISTANCE:
                found.add(label)
        return found

    def _lacks(self, index: int, place: np.ndarray) -> bool:
        """Whether a slice is annotated in most of a place, so that a structure's absence there is a claim."""
        return bool(np.mean(self.planes[index][place] != self.ignore) >= MOST)

    def _skips(self, label: int, large: np.ndarray) -> bool:
        """Slices without it, between two that show it in the same place."""
        shown = np.flatnonzero(self.areas[:, label])
        for index in np.flatnonzero(np.diff(shown) > 1):
            first, last = shown[index : index + 2]
            if large[[first, last], label].all():
                shared = (self.planes[first] == label) & (self.planes[last] == label)
                if shared.sum() >= self.areas[[first, last], label].max() / 2 and self._lacks(
                    first + 1, shared
                ):
                    return True
        return False

    def _drawn_apart(self, large: np.ndarray) -> set[int]:
        """Wide on one drawn slice, and missing from one nearby that shares no structure with it."""
        shown, widest, found = self.areas > 0, large & (self.areas >= MOST * self.areas.max(axis=0)), set()
        apart = (
            (self.steps > 1)
            & shown[:-1].any(axis=1)
            & shown[1:].any(axis=1)
            & ~(shown[:-1] & shown[1:]).any(axis=1)
        )
        for below in np.flatnonzero(apart):
            for own, other in ((below, below + 1), (below + 1, below)):
                wide = widest[own] & self._is_wide(self.areas[[own]], self.steps[[below]])[0]
                found |= {
                    label
                    for label in np.flatnonzero(wide).tolist()
                    if self._lacks(int(other), self.planes[own] == label)
                }
        return found
