"""Each expert's grid, and its part of the experts' time."""

import math
from dataclasses import dataclass
from statistics import median

from nnseg_ext.planning.configurations import Configuration
from nnseg_ext.planning.fingerprint import Fingerprint
from nnseg_ext.planning.plans import ISOTROPIC, PLANS_NAME
from nnseg_ext.planning.settings import ExpertSettings

# An organ that is fewer of the generalist's voxels wide gains from a finer grid. Wider ones do not.
NARROW_VOXELS = 20
ZOOM = 1.5
# In mm. Zooming in on a finer generalist gains nothing, and would slow prediction where it is slowest.
COARSE_SPACING = 2.5
# With fewer steps, an expert does not get used to the finer grid.
ZOOM_STEPS = 60
# How much longer a narrow organ's expert trains. The generalist has little left to learn of the others.
NARROW_TIME = 3
# A longer run on true labels alone could forget what the unlabelled scans taught the generalist.
TRUE_LABEL_STEPS = 1000


@dataclass(frozen=True)
class Group:
    """Experts that share a grid."""

    organs: list[str]
    zoom: float
    share: float
    """Of the experts' time, for each of them."""


def group_experts(
    labels: dict[str, int], fingerprint: Fingerprint, spacing: float, given: ExpertSettings, steps: float
) -> list[Group]:
    """`labels` has each organ's class. `spacing` is the generalist's, and `steps` is for all experts."""

    def width(label: int) -> float:
        return median(facts.shapes[label].width for facts in fingerprint.labelled if label in facts.shapes)

    narrow = [name for name, label in labels.items() if width(label) < NARROW_VOXELS * spacing]
    wide = [name for name in labels if name not in narrow]
    share = 1 / (NARROW_TIME * len(narrow) + len(wide))
    full_length = math.inf if given.steps_per_epoch == "pass" else given.epochs * given.steps_per_epoch
    pays = spacing >= COARSE_SPACING and min(NARROW_TIME * share * steps, full_length) >= ZOOM_STEPS
    if (zoom := given.zoom or (ZOOM if pays else 1)) == 1:
        return [Group(list(labels), 1, 1 / len(labels))]
    return [each for each in (Group(narrow, zoom, NARROW_TIME * share), Group(wide, 1, share)) if each.organs]


def zoomed(generalist: Configuration, zoom: float) -> Configuration:
    """What an expert's configuration adds to the generalist's, for the same patch on a finer grid."""
    if zoom == 1:
        return {}
    return {
        "data_identifier": f"{PLANS_NAME}_{ISOTROPIC}_zoomed",
        "spacing": [round(mm / zoom, 2) for mm in generalist["spacing"]],
        "median_image_size_in_voxels": [round(n * zoom) for n in generalist["median_image_size_in_voxels"]],
    }
