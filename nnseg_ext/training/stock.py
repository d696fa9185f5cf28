"""Stock nnU-Net as a method, for comparisons."""

import math
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from nnseg_ext.data.files import staged
from nnseg_ext.inference.checkpoints import LATEST
from nnseg_ext.planning.start import start_file
from nnseg_ext.training.planned import PlannedTrainer


class StockTrainer(PlannedTrainer):
    """nnU-Net's own loop, loss, optimiser and augmentation, for the length that the plans give."""

    def initialize(self) -> None:
        torch.manual_seed(self.pipeline.seed)
        self.num_val_iterations_per_epoch = max(self.num_iterations_per_epoch // 50, 1)
        super().initialize()
        if self.recipe.start:
            network: Any = getattr(self.network, "module", self.network)
            weights = load_file(start_file(self.context.preprocessed, self.recipe.start))
            getattr(network, "_orig_mod", network).load_state_dict(weights)

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self) -> tuple[Any, ...]:
        """Where the plans spare sided structures a mirroring, it spares them wide turns too."""
        turns, flat, patch, _ = super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        self.inference_allowed_mirroring_axes = self.recipe.mirror_axes
        most = min(turns[1], math.radians(self.recipe.max_rotation))
        sided = len(self.recipe.mirror_axes) < len(patch)
        return (-most, most) if sided else turns, flat, patch, self.recipe.mirror_axes

    def get_tr_and_val_datasets(self) -> tuple[Any, Any]:
        """nnU-Net validates in every epoch, so with no patient held out it gets the training cases."""
        training, validation = super().get_tr_and_val_datasets()
        return training, validation if self.do_split()[1] else training

    def save_checkpoint(self, filename: str) -> None:
        if self.local_rank == 0 and not self.disable_checkpointing:
            with staged(Path(filename)) as draft:
                super().save_checkpoint(str(draft))

    def on_epoch_end(self) -> None:
        """Without nnU-Net's plot, whose seconds would count against it in short epochs."""
        self.logger.log("epoch_end_timestamps", time.time(), self.current_epoch)
        self.print_to_log_file(f"Epoch {self.current_epoch + 1} of {self.num_epochs}")
        self.save_checkpoint(str(Path(self.output_folder) / LATEST))
        self.current_epoch += 1
