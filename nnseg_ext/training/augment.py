"""Augmentation of one patch, on whichever device holds it. The odds and ranges are nnU-Net's."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch.nn import functional

CUTOUT_EDGE = (0.1, 0.4)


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
    bend: np.ndarray | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Sample a patch from the middle of a (channel, ...) image and its (...) labels.

    `bend` is (axis, ...): shifts at a few points across the patch, as shares of half the image.
    """
    knots = (2,) * len(patch) if bend is None else bend.shape[1:]
    offsets = np.meshgrid(
        *(np.linspace(1 - edge, edge - 1, n) for edge, n in zip(patch, knots, strict=True)), indexing="ij"
    )
    # grid_sample counts from -1 to 1, and names the axes in reverse.
    points = np.tensordot(matrix / np.array(labels.shape)[:, None], offsets, 1) + (
        0 if bend is None else bend
    )
    grid = enlarge(to_device(points[::-1].copy(), image.device), patch).movedim(0, -1)[None]
    return (
        functional.grid_sample(image[None], grid, "bilinear", "border", align_corners=False)[0],
        functional.grid_sample(labels[None, None].float(), grid, "nearest", "border", False)[0, 0].to(labels),
    )


def vary_intensities(image: torch.Tensor, random: np.random.Generator) -> torch.Tensor:
    odds = (0.1, 0.2, 0.15, 0.15, 0.25, 0.1, 0.3)
    noisy, blurred, brighter, contrasted, coarse, inverse_gamma, gamma = random.random(len(odds)) < odds
    deviation, channels = random.uniform(0, 0.1), []
    for channel in image:
        if noisy:
            generator = torch.Generator(channel.device).manual_seed(int(random.integers(2**63)))
            channel = channel + torch.empty_like(channel).normal_(0, deviation, generator=generator)
        if blurred and random.random() < 0.5:
            channel = blur(channel, random.uniform(0.5, 1, channel.ndim))
        if brighter:
            channel = channel * _around_one(random, 0.75, 1.25)
        if contrasted:
            stretched = (channel - channel.mean()) * _around_one(random, 0.75, 1.25) + channel.mean()
            channel = stretched.clamp(channel.min(), channel.max())
        if coarse and random.random() < 0.5:
            channel = _coarsen(channel, random.uniform(0.5, 1))
        if inverse_gamma:
            channel = -_gamma(-channel, _around_one(random, 0.7, 1.5))
        if gamma:
            channel = _gamma(channel, _around_one(random, 0.7, 1.5))
        channels.append(channel)
    return torch.stack(channels)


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


def _around_one(random: np.random.Generator, low: float, high: float) -> float:
    return random.uniform(low, 1) if random.random() < 0.5 else random.uniform(1, high)


def blur(channel: torch.Tensor, sigmas: np.ndarray) -> torch.Tensor:
    for axis, sigma in enumerate(sigmas):
        positions = torch.arange(channel.shape[axis], device=channel.device)
        weights = (-((positions[:, None] - positions) ** 2) / (2 * float(sigma) ** 2)).softmax(dim=0)
        # The far tails are denormal numbers, which slow a processor's matrix product a hundredfold.
        channel = (channel.movedim(axis, -1) @ functional.threshold(weights, 1e-6, 0)).movedim(-1, axis)
    return channel


def _coarsen(channel: torch.Tensor, scale: float) -> torch.Tensor:
    small = [max(round(length * scale), 1) for length in channel.shape]
    coarse = functional.interpolate(channel[None, None], small, mode="nearest-exact")
    return functional.interpolate(
        coarse, channel.shape, mode="bilinear" if channel.ndim == 2 else "trilinear"
    )[0, 0]


def _gamma(channel: torch.Tensor, exponent: float) -> torch.Tensor:
    """Keeps the mean and the deviation."""
    low, high = channel.aminmax()
    curved = ((channel - low) / (high - low).clamp(min=1e-7)) ** exponent
    return (curved - curved.mean()) / curved.std().clamp(min=1e-7) * channel.std() + channel.mean()
