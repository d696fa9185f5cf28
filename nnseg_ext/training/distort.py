"""Augmentation beyond nnU-Net's, which stands in for the patients that a small cohort lacks."""

import numpy as np
import torch

from nnseg_ext.training.augment import blur, enlarge, to_device, turning

ODDS = 0.8
# A standard deviation, in degrees.
ROTATION = 10
# The standard deviation in shares of half a patch, and the knots along an edge.
USUAL_DEFORMATION, STRONG_DEFORMATION = (0.06, 5), (0.1, 7)
# Logarithms: the most for all axes together, and for each by itself.
SCALE, STRETCH = 0.2, 0.15
# Standard deviations of the gain's logarithm: over the whole patch, and from place to place.
GAIN, SHADING, SHADING_KNOTS = 0.1, 0.15, 4
# In deviations of the normalised image: how far the curve reaches, and how far it and a structure move.
CURVE_REACH, CURVE_SHIFT = 4, 0.4
STRUCTURE_ODDS, STRUCTURE_SHIFT = 0.5, 0.6
# In voxels, for slices and for volumes. A sharp edge would give the outline away.
STRUCTURE_BLUR = {2: 1.5, 3: 0.7}
# Nothing shifts where this share of a voxel's surroundings is undecided.
UNDECIDED_SHARE = 0.25
SHORT_ODDS, SHORTEST = 0.1, 0.25


def random_shape(
    random: np.random.Generator, dimensions: int, turned: int, matrix: np.ndarray | None, strong: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Another body's proportions, unless nnU-Net's `matrix` has changed them, and an elastic deformation."""
    scales = np.exp(random.uniform(-SCALE, SCALE) + random.uniform(-STRETCH, STRETCH, turned))
    own = turning(dimensions, turned, random.normal(0, ROTATION, 3), scales)
    deviation, knots = STRONG_DEFORMATION if strong else USUAL_DEFORMATION
    return own if matrix is None else matrix, random.normal(0, deviation, (dimensions, *[knots] * dimensions))


def shade(image: torch.Tensor, random: np.random.Generator) -> torch.Tensor:
    """A gain that varies smoothly, as contrast agent brightens organs more in some patients."""
    if random.random() > ODDS:
        return image
    knots = random.normal(0, SHADING, (len(image), *[SHADING_KNOTS] * (image.ndim - 1))) + random.normal(
        0, GAIN
    )
    darkest = image.amin(dim=tuple(range(1, image.ndim)), keepdim=True)
    return darkest + (image - darkest) * enlarge(to_device(np.exp(knots), image.device), image.shape[1:])


def remap_intensities(image: torch.Tensor, random: np.random.Generator) -> torch.Tensor:
    """A random curve from old values to new ones, as tissues differ between scanners and contrast phases."""
    if random.random() > ODDS:
        return image
    shifts = to_device(random.normal(0, CURVE_SHIFT, (len(image), 2 * CURVE_REACH + 2)), image.device)
    place = image.flatten(1).clamp(-CURVE_REACH, CURVE_REACH) + CURVE_REACH
    below = place.long()
    return image + torch.lerp(shifts.gather(1, below), shifts.gather(1, below + 1), place.frac()).view(
        image.shape
    )


def shift_structures(
    image: torch.Tensor, labels: torch.Tensor, ignore: int, random: np.random.Generator
) -> torch.Tensor:
    """Brighten or darken each structure by itself, as its filling or its uptake of contrast would.

    It fades beside voxels that nobody decided, or it would paint strokes and lone slices into the image.
    """
    if random.random() > STRUCTURE_ODDS:
        return image
    shifts = random.normal(0, STRUCTURE_SHIFT, (len(image), ignore + 1))
    shifts[:, [0, ignore]] = 0
    sigmas, classes = np.full(labels.ndim, STRUCTURE_BLUR[labels.ndim]), labels.long().clamp(max=ignore)
    surrounded = (1 - blur((classes == ignore).to(image), sigmas) / UNDECIDED_SHARE).clamp(min=0)
    fields = torch.stack([blur(each[classes], sigmas) for each in to_device(shifts, image.device)])
    return image + surrounded * fields


def shorten(
    image: torch.Tensor, labels: torch.Tensor, ignore: int, random: np.random.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """Pad as nnU-Net pads a scan that is shorter than the patch, which a network else has never seen."""
    cut = int(len(labels) * random.uniform(0, 1 - SHORTEST) / 2)
    if random.random() > SHORT_ODDS or not cut:
        return image, labels
    image, labels = image.clone(), labels.clone()
    for end in (slice(cut), slice(-cut, None)):
        image[:, end], labels[end] = 0, ignore
    return image, labels
