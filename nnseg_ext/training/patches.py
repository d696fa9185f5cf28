"""Batches of patches. Each is a function of the seed and the step, so a resumed run sees the same ones."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np
import torch

from nnseg_ext.data.annotation import CODES
from nnseg_ext.geometry.grid import Box
from nnseg_ext.planning.case_store import StoredCase
from nnseg_ext.planning.plans import Recipe
from nnseg_ext.planning.recipes import is_flat
from nnseg_ext.training import augment, distort
from nnseg_ext.training.methods import Batch
from nnseg_ext.training.pool import Crop, Pool

# How far a patch's middle strays from the voxel that it was drawn for, as a share of its edge.
JITTER = 0.25

Transform = Callable[[torch.Tensor, torch.Tensor, np.random.Generator], tuple[torch.Tensor, torch.Tensor]]
"""From a patch and its labels to new ones."""


def _on_image(change: Callable[[torch.Tensor, np.random.Generator], torch.Tensor]) -> Transform:
    return lambda image, labels, random: (change(image, random), labels)


@dataclass(frozen=True)
class Focus:
    """Keeps an expert's patches around its organ, and its labels to two classes."""

    label: int
    region: Callable[[str], Box | None]


@dataclass(frozen=True)
class Draw:
    """One patch, read but not yet augmented."""

    image: Crop
    labels: Crop
    size: list[int]
    matrix: np.ndarray | None
    deformation: np.ndarray | None
    undecided: np.ndarray
    is_true: bool
    """Whether its labels are a person's."""
    random: np.random.Generator


@cache
def _reader() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1)


@dataclass(frozen=True)
class Patches:
    labelled: Pool
    others: Pool | None
    """Cases with pseudo-labels, or with none, for up to half of each batch."""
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

    def beside(self, cases: Sequence[str], load: Callable[[str], StoredCase]) -> "Patches":
        return replace(self, others=Pool(cases, load, self.device))

    def focused(self, label: int, region: Callable[[str], Box | None]) -> "Patches":
        return replace(self, focus=Focus(label, region))

    def batch(self, step: int) -> Batch:
        """This process's part of the batch."""
        draws = self._ahead.pop(step).result() if step in self._ahead else self._draws(step)
        self._ahead.clear()
        if any(pool.streams for pool in (self.labelled, self.others) if pool):
            self._ahead[step + 1] = _reader().submit(self._draws, step + 1)
        patches, tables = list(map(self._augment, draws)), [draw.undecided for draw in draws]
        images, labels = map(torch.stack, zip(*patches, strict=True))
        if self.halo:
            labels = labels[(slice(None), *[slice(self.halo, -self.halo)] * 3)]
        undrawn = self._undrawn(labels, tables)
        if undrawn is not None:
            labels = labels * (labels <= self.ignore)
        if self.focus:
            labels = torch.where(labels == self.ignore, 2, (labels == self.focus.label).to(labels.dtype))
        return Batch(images, labels, sum(draw.is_true for draw in draws), undrawn, step / self.recipe.steps)

    @cached_property
    def _ahead(self) -> dict[int, Future[list[Draw]]]:
        """By step. Cases that are not held are read while the step before runs."""
        return {}

    def _draws(self, step: int) -> list[Draw]:
        # A share that is no whole number of patches is met on average.
        others = self.batch_size * self.recipe.unlabelled_share if self.others else 0
        if self.recipe.unlabelled_share < 0.5:
            others = math.floor(others * (step + 1)) - math.floor(others * step)
        true_slots = self.batch_size - min(int(others), self.batch_size // 2)
        return [
            self._draw(
                self.others if self.others and slot >= true_slots else self.labelled,
                np.random.default_rng([self.seed, step, slot]),
            )
            for slot in range(self.rank, self.batch_size, self.processes)
        ]

    def _undrawn(self, codes: torch.Tensor, tables: list[np.ndarray]) -> torch.Tensor | None:
        """None where every voxel is either decided for all classes or ignored."""
        if not any(table[:1].any() or len(table) > self.ignore + 1 for table in tables):
            return None
        classes = [0, self.focus.label] if self.focus else slice(None)
        padded = np.stack([np.pad(table[:, classes], ((0, CODES - len(table)), (0, 0))) for table in tables])
        undecided = augment.to_device(padded, self.device).bool()
        return torch.stack([own[each.long()] for own, each in zip(undecided, codes, strict=True)]).movedim(
            -1, 1
        )

    @cached_property
    def _transforms(self) -> list[Transform]:
        """Those after the spatial one, in order."""
        recipe, is_volume = self.recipe, len(self.patch) == 3 and not self.halo
        listed: list[tuple[object, Transform]] = [
            (recipe.distort, _on_image(distort.shade)),
            (recipe.distort, _on_image(distort.remap_intensities)),
            (recipe.distort, lambda x, y, random: (distort.shift_structures(x, y, self.ignore, random), y)),
            (recipe.augment, _on_image(augment.vary_intensities)),
            (recipe.distort and is_volume, lambda x, y, random: distort.shorten(x, y, self.ignore, random)),
            (recipe.cutout, _on_image(augment.cut_out)),
            (recipe.mirror_axes, partial(augment.mirror, recipe.mirror_axes)),
        ]
        return [transform for wanted, transform in listed if wanted]

    def _draw(self, pool: Pool, random: np.random.Generator) -> Draw:
        name = pool.names[int(random.integers(len(pool.names)))]
        case, recipe = pool.case(name), self.recipe
        middle = self._middle(self._voxel(name, case, random), case.frame.shape, random)
        turned = 2 if is_flat(self.patch) else len(self.patch)
        matrix = (
            augment.random_warp(random, len(self.patch), turned, recipe.max_rotation)
            if recipe.augment
            else None
        )
        deformation = None
        if recipe.distort and random.random() < distort.ODDS:
            matrix, deformation = distort.random_shape(
                random, len(self.patch), turned, matrix, recipe.distort == "strong"
            )
        size = (
            self.patch if matrix is None else (np.ceil(np.abs(matrix) @ self.patch).astype(int) + 2).tolist()
        )
        edges = [1, *size][-3:]
        corner = (middle - np.array(edges) // 2).tolist()
        image, labels = (Crop.read(source, corner, edges) for source in (case.image, case.labels))
        undecided = pool.undecided.get(name, np.zeros((0, self.ignore), bool))
        return Draw(image, labels, size, matrix, deformation, undecided, pool is self.labelled, random)

    def _augment(self, draw: Draw) -> tuple[torch.Tensor, torch.Tensor]:
        image = draw.image.on(self.device, 0).reshape(-1, *draw.size)
        labels = draw.labels.on(self.device, self.ignore).to(torch.uint8).reshape(draw.size)
        if draw.matrix is not None:
            image, labels = augment.warp(image, labels, draw.matrix, self.patch, draw.deformation)
        for transform in self._transforms:
            image, labels = transform(image, labels, draw.random)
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
