"""A model folder that nnU-Net's own trainer wrote, of one fold or several."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnseg_ext.data.dataset import user_names
from nnseg_ext.data.files import read_json
from nnseg_ext.data.grid import Grid
from nnseg_ext.data.volumes import Volume
from nnseg_ext.errors import InputError
from nnseg_ext.inference.checkpoints import read_checkpoint
from nnseg_ext.inference.model import Model, Receiver
from nnseg_ext.inference.segmenter import Options, Segmenter
from nnseg_ext.planning.plans import REFINER


class StockModel:
    def __init__(self, folder: Path, checkpoints: Sequence[Path], options: Options) -> None:
        description, plans = (
            read_json(folder / "dataset.json"),
            PlansManager(read_json(folder / "plans.json")),
        )
        self.names = user_names(description)
        self.hounsfield = plans.plans.get("nnseg", {}).get("hounsfield") or [False] * len(
            description["channel_names"]
        )
        self.reoriented = "Reorient" in plans.plans["image_reader_writer"]
        self.axes = plans.transpose_forward
        folds = [read_checkpoint(file) for file in checkpoints]
        name = folds[0]["init_args"]["configuration"]
        configuration = plans.get_configuration(name)
        if configuration.previous_stage_name or "expert" in configuration.configuration or name == REFINER:
            raise InputError(f"{folder}: this stage cannot run alone, as it needs an earlier one's result.")
        try:
            segmenter = Segmenter.of(
                configuration.configuration,
                plans.foreground_intensity_properties_per_channel,
                self.names.ignore,
                [fold["network_weights"] for fold in folds],
                options,
                folds[0].get("inference_allowed_mirroring_axes") or (),
            )
        except InputError as error:
            raise InputError(f"{folder}: {error}") from error
        self.model = Model(self.names, self.hounsfield, segmenter)

    def segment(
        self, scan: Volume, structures: Sequence[str] | None = None, receive: Receiver | None = None
    ) -> np.ndarray:
        grid, voxels, spacing = scan.grid, scan.voxels, np.array(scan.grid.spacing)
        # The network knows the axis order of the reader that it trained with, and of its plans.
        if not self.reoriented:
            voxels, spacing = grid.to_stored(voxels).T, np.array(grid.stored_spacing[::-1])
        voxels, spacing = voxels.transpose(0, *(axis + 1 for axis in self.axes)), spacing[self.axes]

        def upright(values: np.ndarray) -> np.ndarray:
            values = values.transpose(np.argsort(self.axes))
            return values if self.reoriented else grid.from_stored(values.T)

        as_trained = Volume(voxels, Grid(np.diag([*spacing[::-1], 1]), voxels.shape[:0:-1]))
        turned = (lambda name, values: receive(name, upright(values))) if receive else None
        return upright(self.model.segment(as_trained, structures, turned))
