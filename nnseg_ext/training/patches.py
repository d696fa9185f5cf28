"""Batches of patches. Each is a function of the seed and the step, so a resumed run sees the same ones."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from nnseg_ext.data.grid import Box
from nnseg_ext.planning.plans import Recipe
from nnseg_ext.planning.recipes import is_flat
from nnseg_ext.planning.store import StoredCase
from nnseg_ext.training import augment, distort
from nnseg_ext.training.methods import Batch
from nnseg_ext.training.pool import Pool

# How far a patch's middle strays from the voxel that it was drawn for, as a share of its edge.
JITTER = 0.25


@dataclass(frozen=True)
class Focus:
    """Keeps an expert's patches around its organ, and its labels to two classes."""

    label: int
    region: Callable[[str], Box | None]


@dataclass(frozen=True)
class Patches:
    labelled: Pool
    others: Pool | None
    """Cases with pseudo-labels, or with none, for half of each batch."""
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
        true_slots = math.ceil(self.batch_size / 2) if self.others else self.batch_size
        slots = range(self.rank, self.batch_size, self.processes)
        patches, undrawn = [], np.zeros((len(slots), self.ignore), bool)
        for row, slot in zip(undrawn, slots, strict=True):
            pool = self.others if self.others and slot >= true_slots else self.labelled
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
        return Batch(
            images, labels, sum(slot < true_slots for slot in slots), hidden, step / self.recipe.steps
        )

    def _draw(self, pool: Pool, name: str, random: np.random.Generator) -> tuple[torch.Tensor, torch.Tensor]:
        case, recipe = pool.case(name), self.recipe
        middle = self._middle(self._voxel(name, case, random), case.frame.shape, random)
        turned = 2 if is_flat(self.patch) else len(self.patch)
        matrix = (
            augment.random_warp(random, len(self.patch), turned, recipe.max_rotation)
            if recipe.augment
            else None
        )
        bend = None
        if recipe.distort and random.random() < distort.ODDS:
            matrix, bend = distort.random_shape(
                random, len(self.patch), turned, matrix, recipe.distort == "strong"
            )
        size = (
            self.patch if matrix is None else (np.ceil(np.abs(matrix) @ self.patch).astype(int) + 2).tolist()
        )
        edges = [1, *size][-3:]
        corner = (middle - np.array(edges) // 2).tolist()
        image = pool.crop(case.image, corner, edges, 0).reshape(-1, *size)
        labels = pool.crop(case.labels, corner, edges, self.ignore).to(torch.uint8).reshape(size)
        if matrix is not None:
            image, labels = augment.warp(image, labels, matrix, self.patch, bend)
        if recipe.distort:
            image = distort.bend_intensities(distort.shade(image, random), random)
            image = distort.shift_structures(image, labels, self.ignore, random)
        if recipe.augment:
            image = augment.vary_intensities(image, random)
        if recipe.distort and len(self.patch) == 3 and not self.halo:
            image, labels = distort.shorten(image, labels, self.ignore, random)
        if recipe.cutout:
            image = augment.cut_out(image, random)
        if flips := [axis for axis in recipe.mirror_axes if random.random() < 0.5]:
            return image.flip([axis + 1 for axis in flips]), labels.flip(flips)
        return image, labels

    def _voxel(self, name: str, case: StoredCase, random: np.random.Generator) -> np.ndarray:
        """An annotated voxel: of a structure, each as often as any other, or anywhere."""
        structures = [k for k in case.structures if self.focus is None or k == self.focus.label]
        candidates = case.annotated
        if not len(candidates):
            return random.integers(case.frame.shape)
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
