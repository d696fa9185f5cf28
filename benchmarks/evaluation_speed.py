"""Time Dice, NSD, HD95 and ASSD beside `surface-distance` and MONAI.

    python benchmarks/evaluation_speed.py LABELS PREDICTIONS NAMES

"noisy" is the smallest prediction with one voxel in a thousand given a random class; "ragged" has the voxels
around every outline shuffled. Each tool runs in this process, on label maps already in memory. MONAI
takes minutes on those two, and is left out there.
"""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import surface_distance
import torch
import typer
from monai import metrics
from scipy import ndimage

from nnseg_ext.data.labels import Labels
from nnseg_ext.data.names import Names
from nnseg_ext.data.volumes import Volume, image_files
from nnseg_ext.evaluation.scores import score_case
from nnseg_ext.evaluation.tolerances import tolerances
from nnseg_ext.geometry.grid import bounding_box

Tool = Callable[[Volume, np.ndarray, Names], object]


def ours(truth: Volume, guess: np.ndarray, names: Names) -> object:
    return score_case(Labels(truth), Labels(Volume(guess, truth.grid)), names, tolerances(names, {}))


def deepmind(truth: Volume, guess: np.ndarray, names: Names) -> object:
    scores = []
    for name, tolerance in tolerances(names, {}).items():
        masks = truth.voxels == names.classes[name], guess == names.classes[name]
        if masks[0].any() and masks[1].any():
            distances = surface_distance.compute_surface_distances(*masks, truth.grid.spacing)
            scores += [
                surface_distance.compute_dice_coefficient(*masks),
                surface_distance.compute_surface_dice_at_tolerance(distances, tolerance),
                surface_distance.compute_robust_hausdorff(distances, 95),
                surface_distance.compute_average_surface_distance(distances),
            ]
    return scores


def monai(truth: Volume, guess: np.ndarray, names: Names) -> object:
    scores, spacing = [], truth.grid.spacing
    for name, tolerance in tolerances(names, {}).items():
        found, drawn = (
            torch.from_numpy(each == names.classes[name])[None, None] for each in (guess, truth.voxels)
        )
        if found.any() and drawn.any():
            scores += [
                metrics.compute_dice(found, drawn),
                metrics.compute_surface_dice(
                    found, drawn, [tolerance], True, spacing=spacing, use_subvoxels=True
                ),
                metrics.compute_hausdorff_distance(found, drawn, True, percentile=95, spacing=spacing),
                metrics.compute_average_surface_distance(found, drawn, True, symmetric=True, spacing=spacing),
            ]
    return scores


def spoiled(guess: np.ndarray, classes: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    noisy, ragged = guess.copy(), guess.copy()
    noisy.ravel()[random.integers(guess.size, size=guess.size // 1000)] = random.integers(
        classes, size=guess.size // 1000
    )
    box = bounding_box(guess > 0)
    jitter = np.indices(guess[box].shape, np.float32) + random.uniform(-2, 2, (3, *guess[box].shape))
    ragged[box] = ndimage.map_coordinates(guess[box], jitter, order=0)
    return {"noisy": noisy, "ragged": ragged}


def main(labels: Path, predictions: Path, names: Path) -> None:
    structures, predicted = Names.read(names), image_files(predictions)

    def compare(title: str, truth: Volume, guess: np.ndarray, *peers: Tool) -> None:
        seconds = []
        for tool in (ours, *peers):
            started = time.perf_counter()
            tool(truth, guess, structures)
            seconds.append(time.perf_counter() - started)
        ratio = min(seconds[1:]) / seconds[0]
        print(title, f"{ratio:.1f}x", *(f"{each:.2f} s" for each in seconds), sep=" | ", flush=True)

    print("input | faster peer / nnseg | nnseg | surface-distance | MONAI")
    truths = {case: structures.read_labels(file) for case, file in image_files(labels).items()}
    for case, truth in sorted(truths.items(), key=lambda item: -item[1].voxels.size):
        guess = structures.read_labels(predicted[case], on=truth.grid).voxels
        compare(case, truth, guess, deepmind, monai)
    for title, variant in spoiled(guess, structures.ignore).items():
        compare(title, truth, variant, deepmind)


if __name__ == "__main__":
    typer.run(main)
