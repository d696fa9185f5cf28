"""The page that `nnseg train` leaves beside the model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from nnseg_ext.data.colours import colours_of
from nnseg_ext.pipeline.selection import Selection
from nnseg_ext.planning.plans import FINAL_PREFIX
from nnseg_ext.reports.figures import figure_source, panels, short
from nnseg_ext.reports.page import Table, picture_source, write_page
from nnseg_ext.reports.planes import three_planes
from nnseg_ext.stages.base import View
from nnseg_ext.training.fold import Fold


def report_file(model: Path) -> Path:
    """Beside the model and not in it, as it shows scans."""
    return Path(f"{model.resolve()}.report.html")


def write_training_report(
    file: Path, folds: Sequence[Fold], selection: Selection, device: torch.device
) -> None:
    """Scores are over all folds. Curves and pictures are the first fold's."""
    fold = folds[0]
    names, parts = fold.dataset.names, selection.composition
    legend = colours_of(names.structures)
    kept = [
        (
            name,
            "its expert" if name in parts.experts else fold.stages[parts.base].role,
            "largest" if name in parts.largest_component else "all",
        )
        for name in names.structures
    ]

    def pictures(view: View) -> list[str]:
        planes = three_planes(view.scan, view.classes, list(legend.values()), view.point, view.opacity)
        return list(map(picture_source, planes))

    sections = [
        (
            own,
            Table.of(own.header, own.rows, own.text_columns),
            {view.caption: pictures(view) for view in own.views},
        )
        for stage in reversed(fold.stages.values())
        if (own := stage.report(device))
    ]
    write_page(
        file,
        "training.html",
        fold=fold,
        folds=[each.name for each in folds],
        kept=Table.of(["Structure", "Labelled by", "Components kept"], kept, text_columns=3),
        notes=selection.notes,
        scores=Table.of(["Structure", *selection.table], selection.rows()),
        decisions=Table.of(["", "Decision", "Why"], fold.plans.pipeline.decision_rows(), text_columns=3),
        curves=figure_source(_curves, fold) if fold.networks else None,
        sections=sections,
        legend=legend,
    )


def _curves(fold: Fold) -> Figure:
    stages = [stage for name, stage in fold.networks.items() if not name.startswith(FINAL_PREFIX)]
    figure, axes = panels(len(stages), columns=4, height=2.3)
    for panel, stage in zip(axes, stages, strict=True):
        history = stage.history()
        steps = stage.recipe.steps_per_epoch * np.arange(1, len(history["train_losses"]) + 1)
        panel.plot(steps, history["train_losses"], ".-", markersize=3, label="training loss")
        if fold.split.validation:
            panel.plot(steps, history["mean_fg_dice"], ".-", markersize=3, label="Dice on validation patches")
        panel.set(title=short(stage.role), xlabel="Step", ylim=(0, None))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=2, frameon=False)
    return figure
