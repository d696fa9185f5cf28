"""The page that `nnseg train` leaves beside the model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from nnseg_ext.atlas.atlas import Atlas
from nnseg_ext.data.colours import colour
from nnseg_ext.data.volumes import Volume
from nnseg_ext.inference.checkpoints import read_checkpoint
from nnseg_ext.inference.model import Experts
from nnseg_ext.inference.segmenter import Options
from nnseg_ext.pipeline.selection import Selection
from nnseg_ext.planning.frame import Frame
from nnseg_ext.planning.plans import LOCATOR
from nnseg_ext.reports.figures import figure_source, panels, short
from nnseg_ext.reports.page import Table, picture_source, write_page
from nnseg_ext.reports.planes import busiest_point, three_planes
from nnseg_ext.training.fold import Fold
from nnseg_ext.training.pseudo_labels import PseudoLabels

DOUBTS_LISTED, DOUBTS_SHOWN = 10, 3


@dataclass(frozen=True)
class _Views:
    caption: str
    planes: list[str]
    legend: dict[str, str] = field(default_factory=dict)
    table: Table | None = None


def report_file(model: Path) -> Path:
    """Beside the model and not in it, as it shows scans."""
    return Path(f"{model.resolve()}.report.html")


def write_training_report(
    file: Path, folds: Sequence[Fold], selection: Selection, atlas: Atlas | None, options: Options
) -> None:
    """Scores are over all folds. Curves and pictures are the first fold's."""
    fold = folds[0]
    names, parts = fold.dataset.names, selection.composition
    legend = {name: colour(index) for index, name in enumerate(names.structures)}
    kept = [
        (
            name,
            "its expert" if name in parts.experts else fold.role(parts.base),
            "largest" if name in parts.largest_component else "all",
        )
        for name in names.structures
    ]
    doubt_table, doubts = _doubts(fold, legend, options) if fold.plans.pipeline.taught else (None, [])
    write_page(
        file,
        "training.html",
        fold=fold,
        folds=[each.name for each in folds],
        kept=Table.of(["Structure", "Labelled by", "Pieces kept"], kept, text_columns=3),
        notes=selection.notes,
        scores=Table.of(["Structure", *selection.table], selection.rows()),
        decisions=Table.of(["", "Decision", "Why"], fold.plans.pipeline.decision_rows(), text_columns=3),
        curves=figure_source(_curves, fold) if fold.stages else None,
        atlas=_atlas_views(fold, atlas, legend, options) if atlas and atlas.maps and fold.stages else None,
        doubt_table=doubt_table,
        doubts=doubts,
        legend=legend,
    )


def _curves(fold: Fold) -> Figure:
    figure, axes = panels(len(fold.stages), columns=4, height=2.3)
    for panel, name in zip(axes, fold.stages, strict=True):
        history = read_checkpoint(fold.checkpoint(name))["logging"]
        steps = fold.plans.recipe(name).steps_per_epoch * np.arange(1, len(history["train_losses"]) + 1)
        panel.plot(steps, history["train_losses"], ".-", markersize=3, label="training loss")
        if fold.split.validation:
            panel.plot(steps, history["mean_fg_dice"], ".-", markersize=3, label="Dice on validation patches")
        panel.set(title=short(fold.role(name)), xlabel="Step", ylim=(0, None))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=2, frameon=False)
    return figure


def _atlas_views(fold: Fold, atlas: Atlas, legend: dict[str, str], options: Options) -> _Views:
    dataset, split = fold.dataset, fold.split
    case = (split.validation or split.train)[0]
    scan, truth = dataset.read(dataset.cases[case])
    assert truth is not None
    locator = fold.segmenter(LOCATOR, Options(options.device, mirror=False))
    frame, placements = Frame.of(scan.grid), Experts(locator, atlas, {}).locate(scan).placements
    coverage = atlas.coverage(placements, frame, truth.voxels)
    labels, heat = np.zeros(frame.shape, np.uint8), np.zeros(frame.shape, np.float32)
    for label, placement in placements.items():
        probability = atlas.maps[label].on_frame(frame, placement.centre)
        labels[probability > heat] = label
        np.maximum(heat, probability, out=heat)

    organs = {name: label for name, label in dataset.names.classes.items() if label in atlas.maps}
    rows = [
        (
            name,
            "nothing"
            if label not in placements
            else "its neighbours"
            if placements[label].doubt
            else "the locator",
            f"{atlas.maps[label].margin:.0f}",
            f"{100 * coverage[label]:.1f}" if label in coverage else "-",
        )
        for name, label in organs.items()
    ]
    centres = [placement.centre for placement in placements.values()] or [frame.spacing * frame.shape / 2]
    point = np.clip(np.median(centres, axis=0) / frame.spacing, 0, np.subtract(frame.shape, 1)).astype(int)
    role = "a validation case" if split.validation else "a training case, so its coverage is optimistic"
    return _Views(
        f"{case}, {role}. Each voxel has the colour of its likeliest organ, the stronger the likelier.",
        _pictures(scan, labels, legend, point.tolist(), heat),
        {name: legend[name] for name in organs},
        Table.of(["Organ", "Placed by", "Margin (mm)", "Coverage in this scan (%)"], rows, text_columns=2),
    )


def _doubts(fold: Fold, legend: dict[str, str], options: Options) -> tuple[Table, list[_Views]]:
    dataset, pseudo_labels = fold.dataset, PseudoLabels(fold, options.device)
    doubts = {case: found for case in fold.split.pseudo_labelled if (found := pseudo_labels.doubt(case))}
    overall = {
        case: math.fsum(by_structure.values()) / len(by_structure) for case, by_structure in doubts.items()
    }
    ranked = sorted(overall, key=overall.__getitem__, reverse=True)[:DOUBTS_LISTED]
    rows = []
    views: list[_Views] = []
    for case in ranked:
        found = {name: doubt for name, doubt in doubts[case].items() if doubt < 1}
        weakest = max(found, key=found.__getitem__, default="")
        rows.append(
            (
                case,
                weakest,
                ", ".join(name for name in doubts[case] if name not in found),
                f"{overall[case]:.2f}",
            )
        )
        if len(views) < DOUBTS_SHOWN:
            scan, _ = dataset.read(dataset.cases[case])
            labels = dataset.user_names.read_labels(
                fold.pseudo_files.file(case), scan.grid, dataset.orientation
            ).voxels
            labels[labels == dataset.names.ignore] = 0
            point = busiest_point(labels == dataset.names.classes.get(weakest, -1))
            views.append(_Views(case, _pictures(scan, labels, legend, list(point))))
    return Table.of(["Case", "Least sure of", "Not found", "Doubt"], rows, text_columns=3), views


def _pictures(
    scan: Volume, labels: np.ndarray, legend: dict[str, str], point: list[int], heat: np.ndarray | None = None
) -> list[str]:
    return [picture_source(view) for view in three_planes(scan, labels, list(legend.values()), point, heat)]
