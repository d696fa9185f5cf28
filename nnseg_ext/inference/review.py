"""Which results a person should check: a doubt and flags for each structure of a scan."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from nnseg_ext.data.names import Names
from nnseg_ext.data.volumes import Volume
from nnseg_ext.geometry.components import class_boxes
from nnseg_ext.inference.model import Evidence
from nnseg_ext.inference.typical import Typical, extents, place_scores

REVIEW, REVIEW_PAGE = "review.csv", "review.html"
# Past these, a structure gets a flag: standard deviations, and Dice with the locator or share left.
UNUSUAL, LEAST_AGREEMENT, LEAST_KEPT = 3, 0.15, 0.8
# Certainty ranks results best. So size and place count little until they raise a flag, which leaves this
# share. Stray pieces and the scan's edge say nothing about what is left.
SCORE_SCALE, FLAGGED = 10, 0.8
# Voxels that are looked at in a scan, at most.
SAMPLES = 2_000_000


@dataclass(frozen=True)
class Signs:
    """Of one structure that was found."""

    certainty: float
    """Its mean probability."""
    agreement: float | None
    """Its Dice with the locator's, if the model has one."""
    kept: float
    """The share that the largest-component rule left."""
    volume: float
    place: float
    """These two are in standard deviations of the training patients."""
    cut_off: bool

    @property
    def doubt(self) -> float:
        usual = math.exp(-(self.volume**2 + self.place**2) / (2 * SCORE_SCALE**2))
        warnings = set(self.flags) & {
            "networks disagree",
            "unusually large",
            "unusually small",
            "unusual place",
        }
        return 1 - self.certainty * usual * FLAGGED ** len(warnings)

    @property
    def flags(self) -> list[str]:
        raised = {
            "networks disagree": self.agreement is not None and self.agreement < LEAST_AGREEMENT,
            "in pieces": self.kept < LEAST_KEPT,
            "unusually large": self.volume > UNUSUAL,
            "unusually small": self.volume < -UNUSUAL,
            "unusual place": self.place > UNUSUAL,
            "cut off": self.cut_off,
        }
        return [flag for flag, applies in raised.items() if applies]


def review(
    classes: Volume,
    evidence: Evidence,
    names: Names,
    volumes: Mapping[str, float],
    typical: Mapping[str, Typical],
) -> dict[str, tuple[float, list[str]]]:
    """A doubt from 0 to 1 and flags, for each structure in `volumes`."""
    signs = read_signs(classes, evidence, names, typical)
    # A speck can lie between the samples.
    return {
        name: (round(signs[name].doubt, 4), signs[name].flags)
        if name in signs
        else (1.0, ["unusually small" if millilitres else "not found"])
        for name, millilitres in volumes.items()
    }


def read_signs(
    classes: Volume, evidence: Evidence, names: Names, typical: Mapping[str, Typical]
) -> dict[str, Signs]:
    assert evidence.probability is not None
    voxels, spacing, signs = classes.voxels, np.array(classes.grid.spacing), {}
    sample = sampling(classes)
    sparse, probability = voxels[sample].copy(), evidence.probability[sample]
    by_label = extents(sparse, spacing * [side.step for side in sample])
    found = {name: by_label[label] for name, label in names.classes.items() if label in by_label}
    places, boxes = place_scores(typical, found), class_boxes(sparse)
    on_faces = {
        label for axis in range(3) for end in (0, -1) for label in np.unique(voxels.swapaxes(0, axis)[end])
    }
    for name, extent in found.items():
        label = names.classes[name]
        signs[name] = Signs(
            certainty=float(probability[boxes[label]][sparse[boxes[label]] == label].mean()),
            agreement=evidence.agreement.get(label),
            kept=evidence.kept.get(label, 1),
            volume=typical[name].volume_score(extent) if name in typical else 0,
            place=places.get(name, 0),
            cut_off=label in on_faces,
        )
    return signs


def sampling(classes: Volume) -> tuple[slice, ...]:
    """An even grid of about `SAMPLES` voxels, or all if there are fewer."""
    spacing = np.array(classes.grid.spacing)
    edge = np.cbrt(classes.voxels.size * spacing.prod() / SAMPLES)
    return tuple(slice(step // 2, None, step) for step in np.maximum(edge // spacing, 1).astype(int).tolist())
