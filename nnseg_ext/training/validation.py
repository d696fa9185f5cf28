"""The `validation` folder of a stage, laid out as nnU-Net's."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from batchgenerators.utilities.file_and_folder_operations import write_pickle
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnseg_ext.data.files import write_json
from nnseg_ext.data.volumes import write_volume
from nnseg_ext.evaluation.overlap import annotated_overlaps, mean_of_defined
from nnseg_ext.geometry.grid import Grid
from nnseg_ext.training.fold import Fold


def write_case(fold: Fold, folder: Path, case: str, classes: np.ndarray, grid: Grid) -> None:
    write_volume(folder / f"{case}{fold.dataset.ending}", classes, grid)


def write_probabilities(fold: Fold, folder: Path, case: str, probabilities: torch.Tensor) -> None:
    """nnU-Net's ensembling writes labels from these two files, through the plans' reader."""
    np.savez_compressed(folder / f"{case}.npz", probabilities=probabilities.numpy())
    reader = PlansManager(fold.plans.to_json()).image_reader_writer_class()
    _, properties = reader.read_images([str(file) for file in fold.dataset.cases[case].images[:1]])
    write_pickle(properties, str(folder / f"{case}.pkl"))


def write_summary(fold: Fold, folder: Path, cases: Sequence[str], labels: Sequence[int]) -> float:
    """Score the written cases into `summary.json`, and return their mean Dice."""
    dataset, per_case = fold.dataset, []
    scores: dict[int, list[float]] = {label: [] for label in labels}
    for case in cases:
        reference, prediction = dataset.cases[case].label, folder / f"{case}{dataset.ending}"
        guess = dataset.names.read_labels(prediction, orientation=dataset.orientation).voxels
        overlaps, metrics = annotated_overlaps(dataset.annotation(dataset.cases[case]), guess), {}
        for label in labels:
            overlap = overlaps[label]
            scores[label].append(overlap.dice)
            metrics[label] = {"Dice": overlap.dice, "n_pred": overlap.predicted, "n_ref": overlap.reference}
        per_case.append(
            {"metrics": metrics, "prediction_file": str(prediction), "reference_file": str(reference)}
        )
    means = {label: mean_of_defined(dice) for label, dice in scores.items()}
    mean = mean_of_defined(list(means.values()))
    summary = {
        "foreground_mean": {"Dice": mean},
        "mean": {label: {"Dice": dice} for label, dice in means.items()},
    }
    write_json(folder / "summary.json", summary | {"metric_per_case": per_case})
    return mean
