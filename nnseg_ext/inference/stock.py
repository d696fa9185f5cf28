"""A model folder that nnU-Net's own trainer wrote, of one fold or several."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnseg_ext.data.dataset import user_names
from nnseg_ext.data.files import read_json
from nnseg_ext.data.grid import whole
from nnseg_ext.data.volumes import Volume
from nnseg_ext.errors import InputError
from nnseg_ext.inference.checkpoints import FINAL, read_checkpoint
from nnseg_ext.inference.model import Receiver
from nnseg_ext.inference.segmenter import Options
from nnseg_ext.inference.window import SlidingWindow
from nnseg_ext.networks.build import build_network


def finished_folds(folder: Path) -> list[Path]:
    """The final checkpoints of the numbered folds or, without any, that of fold `all`."""
    return sorted(folder.glob(f"fold_[0-9]*/{FINAL}")) or sorted(folder.glob(f"fold_all/{FINAL}"))


class StockModel:
    def __init__(self, folder: Path, options: Options) -> None:
        self.description = read_json(folder / "dataset.json")
        self.names = user_names(self.description)
        self.plans = PlansManager(read_json(folder / "plans.json"))
        self.hounsfield = [False] * len(self.description["channel_names"])
        self.windows = []
        for file in finished_folds(folder):
            checkpoint = read_checkpoint(file)
            self.configuration = self.plans.get_configuration(checkpoint["init_args"]["configuration"])
            settings = self.configuration.configuration
            if self.configuration.previous_stage_name or "expert" in settings:
                raise InputError(
                    f"{folder}: this stage cannot run alone, as it needs an earlier one's result."
                )
            network = build_network(settings, len(self.hounsfield), self.names.ignore)
            try:
                network.load_state_dict(checkpoint["network_weights"])
            except RuntimeError as error:
                raise InputError(
                    f"{file}: not the network that its plans name. Use nnUNetv2_predict."
                ) from error
            axes = (checkpoint.get("inference_allowed_mirroring_axes") or ()) if options.mirror else ()
            self.windows.append(
                SlidingWindow(
                    network,
                    settings,
                    self.names.ignore,
                    options.device,
                    mirror_axes=axes,
                    exact=options.exact,
                )
            )

    def segment(
        self, scan: Volume, structures: Sequence[str] | None = None, receive: Receiver | None = None
    ) -> np.ndarray:
        grid, voxels, spacing = scan.grid, scan.voxels, list(scan.grid.spacing)
        # The network knows the axis order of the reader that it trained with.
        reoriented = "Reorient" in self.plans.plans["image_reader_writer"]
        if not reoriented:
            voxels = grid.to_stored(voxels).T
            spacing = [spacing[axis] for axis in np.argsort(grid.stored_axes)[::-1]]
        image, _, properties = self.configuration.preprocessor_class(verbose=False).run_case_npy(
            voxels, None, {"spacing": spacing}, self.plans, self.configuration, self.description
        )
        patches = torch.from_numpy(np.ascontiguousarray(image))
        logits = sum(window.logits(patches, whole(image.shape[1:])).float() for window in self.windows)
        result = convert_predicted_logits_to_segmentation_with_correct_shape(
            logits / len(self.windows),
            self.plans,
            self.configuration,
            self.plans.get_label_manager(self.description),
            properties,
            return_probabilities=receive is not None,
            num_threads_torch=torch.get_num_threads(),
        )
        classes, probabilities = result if receive else (result, None)

        def upright(voxels: np.ndarray) -> np.ndarray:
            return voxels if reoriented else grid.from_stored(voxels.T)

        wanted = {name: self.names.classes[name] for name in structures or self.names.structures}
        if receive and probabilities is not None:
            for name, label in wanted.items():
                receive(name, upright(probabilities[label]))
        classes[~np.isin(classes, list(wanted.values()))] = 0
        return upright(classes)
