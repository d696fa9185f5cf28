"""Batches of patches. Each is a function of the seed and the step, so a resumed run sees the same ones."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import crop_and_pad_nd

from nnseg_ext.data.grid import Box
from nnseg_ext.planning.plans import Recipe
from nnseg_ext.planning.store import StoredCase, in_memory
from nnseg_ext.training import augment
from nnseg_ext.training.methods import Batch

CACHE_BYTES = 2 * 2**30
# How far a patch's middle strays from the voxel that it was drawn for, as a share of its edge.
JITTER = 0.25


@dataclass
class Pool:
    """Cases to draw from. They stay in memory as far as they fit; the rest are read patch by patch."""

    names: Sequence[str]
    load: Callable[[str], StoredCase]
    not_annotated: Mapping[str, list[int]] = field(default_factory=dict)
    _cached: dict[str, StoredCase] = field(default_factory=dict)
    _bytes: int = 0

    def case(self, name: str) -> StoredCase:
        if name not in self._cached:
            case = self.load(name)
            size = 4 * math.prod(case.image.shape) + math.prod(case.labels.shape)
            if self._bytes + size > CACHE_BYTES:
                return case
            self._cached[name], self._bytes = in_memory(case), self._bytes + size
        return self._cached[name]


@dataclass(frozen=True)
class Focus:
    """Keeps an expert's patches around its organ, and its labels to two classes."""

    label: int
    region: Callable[[str], Box | None]


@dataclass(frozen=True)
class Patches:
    labelled: Pool
    pseudo_labelled: Pool | None
    patch: list[int]
    halo: int
    batch_size: int
    ignore: int
    recipe: Recipe
    seed: int
    device: torch.device
    focus: Focus | None = None
    rank: int = 0
    processes: int = 1

    def batch(self, step: int) -> Batch:
        """This process's part of the batch."""
        true_slots = math.ceil(self.batch_size / 2) if self.pseudo_labelled else self.batch_size
        slots = range(self.rank, self.batch_size, self.processes)
        patches, undrawn = [], np.zeros((len(slots), self.ignore), bool)
        for row, slot in zip(undrawn, slots, strict=True):
            pool = self.pseudo_labelled if self.pseudo_labelled and slot >= true_slots else self.labelled
            random = np.random.default_rng([self.seed, step, slot])
            name = pool.names[int(random.integers(len(pool.names)))]
            patches.append(self._draw(pool, name, random))
            row[pool.not_annotated.get(name, [])] = True
        images, labels = map(torch.stack, zip(*patches, strict=True))
        if self.halo:
            labels = labels[(slice(None), *[slice(self.halo, -self.halo)] * 3)]
        if self.focus:
            labels = torch.where(labels == self.ignore, 2, (labels == self.focus.label).to(labels.dtype))
            undrawn = undrawn[:, [0, self.focus.label]]
        hidden = torch.from_numpy(undrawn).to(self.device) if undrawn.any() else None
        return Batch(images, labels, sum(slot < true_slots for slot in slots), hidden)

    def _draw(self, pool: Pool, name: str, random: np.random.Generator) -> tuple[torch.Tensor, torch.Tensor]:
        case, recipe = pool.case(name), self.recipe
        middle = self._middle(self._voxel(name, case, random), case.frame.shape, random)
        matrix = augment.random_warp(random, len(self.patch)) if recipe.augment else None
        size = self.patch if matrix is None else np.ceil(np.abs(matrix) @ self.patch).astype(int) + 2
        image, labels = self._crop(case, middle, list(size))
        if matrix is not None:
            image, labels = augment.warp(image, labels, matrix, self.patch)
        if recipe.augment:
            image = augment.vary_intensities(image, random)
        if recipe.cutout:
            image = augment.cut_out(image, random)
        flips = [axis for axis in recipe.mirror_axes if random.random() < 0.5]
        return image.flip([axis + 1 for axis in flips]), labels.flip(flips)

    def _voxel(self, name: str, case: StoredCase, random: np.random.Generator) -> np.ndarray:
        """An annotated voxel: of a structure, each as often as any other, or anywhere."""
        structures = [k for k in case.structures if self.focus is None or k == self.focus.label]
        candidates = case.annotated
        if structures and random.random() < self.recipe.foreground_share:
            candidates = case.structures[structures[random.integers(len(structures))]]
        elif self.focus and (box := self.focus.region(name)):
            inside = (candidates >= [side.start for side in box]) & (candidates < [side.stop for side in box])
            candidates = candidates[inside.all(axis=1)] if inside.all(axis=1).any() else candidates
        return candidates[random.integers(len(candidates))]

    def _middle(self, voxel: np.ndarray, shape: Sequence[int], random: np.random.Generator) -> np.ndarray:
        """Near the voxel, with the predicted part of the patch inside the scan as it is in prediction."""
        edges = np.array([1, *(edge - 2 * self.halo for edge in self.patch)][-3:])
        middle = voxel + np.rint(edges * random.uniform(-JITTER, JITTER, 3)).astype(int)
        inside = np.clip(middle, edges // 2, np.subtract(shape, edges) + edges // 2)
        return np.where(edges <= shape, inside, np.array(shape) // 2)

    def _crop(
        self, case: StoredCase, middle: np.ndarray, size: list[int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        edges = [1, *size][-3:]
        bounds = [
            [int(at - edge // 2), int(at - edge // 2 + edge)] for at, edge in zip(middle, edges, strict=True)
        ]
        image = torch.from_numpy(crop_and_pad_nd(case.image, bounds, 0)).contiguous()
        labels = torch.from_numpy(crop_and_pad_nd(case.labels, bounds, self.ignore)).to(torch.uint8)
        return image.reshape(-1, *size).to(self.device), labels.reshape(size).to(self.device)
