"""Augmentation of one patch, on whichever device holds it. The odds and ranges are nnU-Net's."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch.nn import functional

CUTOUT_EDGE = (0.1, 0.4)

_Transform = Callable[[torch.Tensor, np.random.Generator], torch.Tensor]


def random_warp(
    random: np.random.Generator, dimensions: int, turned: int, degrees: float
) -> np.ndarray | None:
    """A matrix from patch offsets to scan offsets, on the last `turned` axes. None is a plain crop."""
    rotate, scale = random.random(2) < 0.2
    if not (rotate or scale):
        return None
    angles = random.uniform(-degrees, degrees, 3) * rotate
    return turning(dimensions, turned, angles, random.uniform(0.7, 1.4) if scale else 1)


def turning(dimensions: int, turned: int, degrees: np.ndarray, scales: float | np.ndarray) -> np.ndarray:
    rotation = Rotation.from_euler("xyz", degrees if turned == 3 else (0, 0, degrees[2]), degrees=True)
    matrix = np.eye(dimensions)
    matrix[-turned:, -turned:] = rotation.as_matrix()[:turned, :turned] * scales
    return matrix


def to_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """Without waiting for the step that a GPU is working on."""
    return torch.tensor(values, dtype=torch.float32).to(device, non_blocking=device.type == "cuda")


def enlarge(field: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """(channel, ...) values at a few points, spread linearly over a patch."""
    for axis, length in enumerate(shape, start=1):
        points = torch.linspace(0, field.shape[axis] - 1, length, device=field.device)
        weights = (1 - (torch.arange(field.shape[axis], device=field.device)[:, None] - points).abs()).clamp(
            min=0
        )
        field = (field.movedim(axis, -1) @ weights).movedim(-1, axis)
    return field


def warp(
    image: torch.Tensor,
    labels: torch.Tensor,
    matrix: np.ndarray,
    patch: list[int],
    deformation: np.ndarray | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Sample a patch from the middle of a (channel, ...) image and its (...) labels.

    `deformation` is (axis, ...): shifts at a few points across the patch, as shares of half the image.
    """
    knots = (2,) * len(patch) if deformation is None else deformation.shape[1:]
    offsets = np.meshgrid(
        *(np.linspace(1 - edge, edge - 1, n) for edge, n in zip(patch, knots, strict=True)), indexing="ij"
    )
    # grid_sample counts from -1 to 1, and names the axes in reverse.
    points = np.tensordot(matrix / np.array(labels.shape)[:, None], offsets, 1) + (
        0 if deformation is None else deformation
    )
    grid = enlarge(to_device(points[::-1].copy(), image.device), patch).movedim(0, -1)[None]
    return (
        functional.grid_sample(image[None], grid, "bilinear", "border", align_corners=False)[0],
        functional.grid_sample(labels[None, None].float(), grid, "nearest", "border", False)[0, 0].to(labels),
    )


def vary_intensities(image: torch.Tensor, random: np.random.Generator) -> torch.Tensor:
    draws = random.random(len(_INTENSITY_TRANSFORMS) + 1)
    noise: tuple[float, _Transform] = (0.1, partial(_add_noise, deviation=random.uniform(0, 0.1)))
    chosen = [
        transform
        for (odds, transform), draw in zip((noise, *_INTENSITY_TRANSFORMS), draws, strict=True)
        if draw < odds
    ]
    return torch.stack([reduce(lambda values, apply: apply(values, random), chosen, each) for each in image])


def cut_out(image: torch.Tensor, random: np.random.Generator) -> torch.Tensor:
    """Blank one box, half of the time. Its labels stay, so the network must infer them from around it."""
    if random.random() < 0.5:
        return image
    shape = np.array(image.shape[1:])
    edges = np.ceil(shape * random.uniform(*CUTOUT_EDGE, len(shape))).astype(int)
    corner = random.integers(0, shape - edges + 1)
    image = image.clone()
    image[(slice(None), *map(slice, corner, corner + edges))] = 0
    return image


def mirror(
    axes: Sequence[int], image: torch.Tensor, labels: torch.Tensor, random: np.random.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    flips = [axis for axis in axes if random.random() < 0.5]
    return image.flip([axis + 1 for axis in flips]), labels.flip(flips)


def _around_one(random: np.random.Generator, low: float, high: float) -> float:
    return random.uniform(low, 1) if random.random() < 0.5 else random.uniform(1, high)


def blur(channel: torch.Tensor, sigmas: np.ndarray) -> torch.Tensor:
    for axis, sigma in enumerate(sigmas):
        positions = torch.arange(channel.shape[axis], device=channel.device)
        weights = (-((positions[:, None] - positions) ** 2) / (2 * float(sigma) ** 2)).softmax(dim=0)
        # The far tails are denormal numbers, which slow a processor's matrix product a hundredfold.
        channel = (channel.movedim(axis, -1) @ functional.threshold(weights, 1e-6, 0)).movedim(-1, axis)
    return channel


def _add_noise(channel: torch.Tensor, random: np.random.Generator, deviation: float) -> torch.Tensor:
    generator = torch.Generator(channel.device).manual_seed(int(random.integers(2**63)))
    return channel + torch.empty_like(channel).normal_(0, deviation, generator=generator)


def _contrast(channel: torch.Tensor, random: np.random.Generator) -> torch.Tensor:
    stretched = (channel - channel.mean()) * _around_one(random, 0.75, 1.25) + channel.mean()
    return stretched.clamp(channel.min(), channel.max())


def _low_resolution(channel: torch.Tensor, scale: float) -> torch.Tensor:
    small = [max(round(length * scale), 1) for length in channel.shape]
    coarse = functional.interpolate(channel[None, None], small, mode="nearest-exact")
    return functional.interpolate(
        coarse, channel.shape, mode="bilinear" if channel.ndim == 2 else "trilinear"
    )[0, 0]


def _gamma(channel: torch.Tensor, random: np.random.Generator) -> torch.Tensor:
    """Keeps the mean and the deviation."""
    low, high = channel.aminmax()
    curved = ((channel - low) / (high - low).clamp(min=1e-7)) ** _around_one(random, 0.7, 1.5)
    return (curved - curved.mean()) / curved.std().clamp(min=1e-7) * channel.std() + channel.mean()


# Each with its odds for a patch. Blur and low resolution then take half of its channels.
_INTENSITY_TRANSFORMS: list[tuple[float, _Transform]] = [
    (0.2, lambda x, random: blur(x, random.uniform(0.5, 1, x.ndim)) if random.random() < 0.5 else x),
    (0.15, lambda x, random: x * _around_one(random, 0.75, 1.25)),
    (0.15, _contrast),
    (0.25, lambda x, random: _low_resolution(x, random.uniform(0.5, 1)) if random.random() < 0.5 else x),
    (0.1, lambda x, random: -_gamma(-x, random)),
    (0.3, _gamma),
]
