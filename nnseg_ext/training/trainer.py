"""The one training loop. A stage supplies its cases, its starting weights and its method."""

import math
import shutil
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import distributed, nn

from nnseg_ext.data.files import staged, write_json
from nnseg_ext.data.grid import whole
from nnseg_ext.data.volumes import Volume
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.errors import InputError, without_traceback
from nnseg_ext.evaluation.overlap import count_overlaps
from nnseg_ext.inference.checkpoints import BEST, FINAL, LATEST, read_checkpoint
from nnseg_ext.inference.labelling import label_scan
from nnseg_ext.inference.segmenter import Options, Segmenter
from nnseg_ext.networks.build import build_network, start_at_priors
from nnseg_ext.networks.devices import mixed_precision
from nnseg_ext.planning.plans import Plans
from nnseg_ext.planning.splits import FoldName
from nnseg_ext.progress import track
from nnseg_ext.training import validation
from nnseg_ext.training.fold import Fold
from nnseg_ext.training.losses import Logits, segmentation_loss
from nnseg_ext.training.methods import Batch, Method, Supervised
from nnseg_ext.training.optimizers import make_optimizer, set_learning_rates
from nnseg_ext.training.patches import Patches, Pool

CHECKPOINT_SECONDS = 120
MAX_GRADIENT_NORM = 12
STEPS_PER_VALIDATION_BATCH = 10


class StageTrainer(nnUNetTrainer):
    """As it stands, it trains on true labels from random weights."""

    configurations = ""
    """The start of the names of the configurations that this trainer is for."""
    quiet = False
    """Log to the file only."""
    finished = False
    _best_ema: float | None
    current_epoch: int

    # nnU-Net reads this signature, so it must stay as the base class has it.
    @without_traceback()
    def __init__(
        self,
        plans: dict[str, Any],
        configuration: str,
        fold: FoldName,
        dataset_json: dict[str, Any],
        device: torch.device = torch.device("cuda"),  # noqa: B008
    ) -> None:
        self.context = Fold(Workspace.from_environment(), Plans.parse(plans, plans["plans_name"]), fold)
        self.check_configuration(configuration)
        made_from = self.context.signature(configuration)
        super().__init__(plans, configuration, fold, dataset_json, device)
        self.my_init_kwargs["made_from"] = made_from
        self.pipeline = self.context.plans.pipeline
        self.recipe = self.context.plans.recipe(configuration)
        self.store = self.context.store(configuration)
        self.num_epochs = self.recipe.epochs
        self.num_iterations_per_epoch = self.recipe.steps_per_epoch
        self.num_val_iterations_per_epoch = math.ceil(
            self.recipe.steps_per_epoch / STEPS_PER_VALIDATION_BATCH
        )
        self.initial_lr = self.recipe.learning_rate
        self.enable_deep_supervision = self.recipe.deep_supervision
        self.inference_allowed_mirroring_axes = self.recipe.mirror_axes or None
        self.grad_scaler = torch.amp.GradScaler("cuda", enabled=self.device.type == "cuda")
        self.processes = distributed.get_world_size() if self.is_ddp else 1

    # What a stage may override.

    def check_configuration(self, name: str) -> None:
        fitting = [
            n for n in self.context.plans.content["configurations"] if n.startswith(self.configurations)
        ]
        if name not in fitting:
            cure = (
                f"Use {' or '.join(fitting)}."
                if fitting
                else "The planner left that stage out; see its reasons."
            )
            raise InputError(f"{type(self).__name__} cannot train the configuration {name}. {cure}")

    def start_weights(self) -> None:
        """Not called when a checkpoint or -pretrained_weights gave the weights."""
        start_at_priors(self.bare_network, torch.tensor(self.pipeline.class_shares))

    def training_patches(self) -> Patches:
        return self.patches(self.context.split.train)

    def method(self, patches: Patches) -> Method:
        return Supervised(self.recipe.ce_weight)

    def validated_classes(self) -> list[int]:
        return list(range(1, self.store.ignore))

    def predict(
        self, segmenter: Segmenter, scan: Volume, soft: bool
    ) -> tuple[np.ndarray, torch.Tensor | None]:
        """A scan's classes and, if `soft`, the probabilities behind them."""
        prepared = segmenter.prepare(scan)
        frame, logits = prepared.frame, segmenter.logits(prepared)
        probabilities = None
        if soft:
            fine, box = frame.to_scan(logits, whole(frame.shape))
            probabilities = torch.zeros(len(logits), *frame.scan_shape)
            probabilities[0] = 1
            probabilities[(slice(None), *box)] = fine.softmax(dim=0)
        return label_scan(logits, frame).classes, probabilities

    def patches(self, cases: list[str]) -> Patches:
        configuration = self.configuration_manager
        return Patches(
            labelled=Pool(
                cases, self.store.load, {case: self.context.dataset.not_annotated(case) for case in cases}
            ),
            pseudo_labelled=None,
            patch=configuration.patch_size,
            halo=configuration.configuration.get("halo", 0),
            batch_size=configuration.batch_size,
            ignore=self.store.ignore,
            recipe=self.recipe,
            seed=self.pipeline.seed,
            device=self.device,
            rank=self.local_rank,
            processes=self.processes,
        )

    # nnU-Net's hooks.

    @staticmethod
    def build_network_architecture(
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        settings = configuration_manager.configuration
        return build_network(settings, num_input_channels, num_output_channels, enable_deep_supervision)

    def initialize(self) -> None:
        torch.manual_seed(self.pipeline.seed)
        super().initialize()

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, None]:
        return make_optimizer(self.network, self.recipe), None

    def _build_loss(self) -> None:
        """The method holds the loss."""

    def do_split(self) -> tuple[list[str], list[str]]:
        split = self.context.split
        return split.train, split.train if self.fold == "all" else split.validation

    def print_to_log_file(
        self, *args: Any, also_print_to_console: bool = True, add_timestamp: bool = True
    ) -> None:
        shown = also_print_to_console and not self.quiet
        super().print_to_log_file(*args, also_print_to_console=shown, add_timestamp=add_timestamp)

    def save_checkpoint(self, filename: str) -> None:
        if self.local_rank == 0 and not self.disable_checkpointing:
            with staged(Path(filename)) as draft:
                super().save_checkpoint(str(draft))

    @without_traceback()
    def load_checkpoint(self, file: str, /) -> None:
        self.context.check(read_checkpoint(Path(file)), self.configuration_name, Path(file))
        super().load_checkpoint(file)
        self.finished = Path(file).name == FINAL

    @without_traceback()
    def run_training(self) -> None:
        # Saving a finished stage again would outdate all that was made from it.
        if self.finished:
            return
        patches = self.training_patches()
        if not self.was_initialized:
            self.initialize()
            self.start_weights()
        self._describe_run()
        method, held_out = self.method(patches), self._validation_patches()
        saved = time.monotonic()
        for _ in track(range(self.current_epoch, self.num_epochs), self.configuration_name):
            if self._out_of_patience():
                self.print_to_log_file(
                    f"Stopping: no better validation Dice in {self.recipe.patience} epochs."
                )
                break
            self._run_epoch(method, patches, held_out)
            if time.monotonic() - saved > CHECKPOINT_SECONDS:
                self._save_progress(LATEST)
                saved = time.monotonic()
            self.current_epoch += 1
        self._finish(keep_best=bool(self.recipe.patience and held_out))

    @without_traceback()
    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        cases, folder = self.do_split()[1], Path(self.output_folder) / "validation"
        if not cases:
            self.print_to_log_file("No validation: there are too few labelled patients to spare one.")
            return
        weights = self.bare_network.state_dict()
        segmenter = Segmenter(self.context.plans, self.configuration_name, weights, Options(self.device))
        dataset = self.context.dataset
        for case in track(cases[self.local_rank :: self.processes], "Validation"):
            scan, _ = dataset.read(dataset.cases[case])
            classes, probabilities = self.predict(segmenter, scan, save_probabilities)
            validation.write_case(self.context, folder, case, classes, scan.grid)
            if probabilities is not None:
                validation.write_probabilities(self.context, folder, case, probabilities)
        self.wait_for_all()
        if self.local_rank == 0:
            dice = validation.write_summary(self.context, folder, cases, self.validated_classes())
            self.print_to_log_file(f"Mean Validation Dice: {dice:.4f}")

    # The loop.

    @property
    def bare_network(self) -> Any:
        """The network without the wrappers for distribution and compilation."""
        network = self.network.module if self.is_ddp else self.network
        return getattr(network, "_orig_mod", network)

    def wait_for_all(self) -> None:
        if self.is_ddp:
            distributed.barrier()

    def _forward(self, images: torch.Tensor) -> Logits:
        with mixed_precision(self.device):
            return self.network(images)

    def _run_epoch(self, method: Method, patches: Patches, held_out: Patches | None) -> None:
        epoch, steps = self.current_epoch, self.num_iterations_per_epoch
        self.on_epoch_start()
        torch.manual_seed(self.pipeline.seed + epoch * self.processes + self.local_rank)
        self.network.train()
        losses = [
            self._step(method, patches.batch(step), step)
            for step in range(epoch * steps, (epoch + 1) * steps)
        ]
        loss = torch.stack(losses).mean().item()
        if not math.isfinite(loss):
            raise InputError(
                f"{self.configuration_name}: the loss is {loss} in epoch {epoch}. Plan again with a lower "
                "learning_rate or with optimizer=adamw for this stage."
            )
        self.logger.log("train_losses", loss, epoch)
        self.logger.log("lrs", self.optimizer.param_groups[0]["lr"], epoch)

        if held_out:
            self.on_validation_epoch_start()
            batches = map(held_out.batch, range(self.num_val_iterations_per_epoch))
            with np.errstate(invalid="ignore"):
                self.on_validation_epoch_end([self._validate(batch) for batch in batches])
        else:
            for key in ("val_losses", "mean_fg_dice", "dice_per_class_or_region"):
                self.logger.log(key, math.nan, epoch)
        self.logger.log("epoch_end_timestamps", time.time(), epoch)
        dice, smoothed = (self.logger.get_value(key, -1) for key in ("mean_fg_dice", "ema_fg_dice"))
        scored = f", validation patch Dice {dice:.4f}" if held_out else ""
        self.print_to_log_file(f"Epoch {epoch + 1} of {self.num_epochs}: loss {loss:.4f}{scored}")
        if held_out and (self._best_ema is None or smoothed > self._best_ema):
            self._best_ema = float(smoothed)
            self.save_checkpoint(str(Path(self.output_folder) / BEST))

    def _step(self, method: Method, batch: Batch, step: int) -> torch.Tensor:
        set_learning_rates(self.optimizer, self.recipe, step)
        self.optimizer.zero_grad()
        loss = method.loss(self._forward, batch)
        self.grad_scaler.scale(loss).backward()
        self.grad_scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.network.parameters(), MAX_GRADIENT_NORM)
        self.grad_scaler.step(self.optimizer)
        self.grad_scaler.update()
        return loss.detach()

    def _validation_patches(self) -> Patches | None:
        """The same plain patches in every epoch, so that epochs can be compared."""
        if not self.context.split.validation:
            return None
        plain = {"augment": False, "cutout": False, "mirror_axes": ()}
        return replace(
            self.patches(self.context.split.validation), recipe=self.recipe.model_copy(update=plain)
        )

    @torch.no_grad()
    def _validate(self, batch: Batch) -> dict[str, Any]:
        logits = batch.logits(self._forward)
        finest = logits[0] if isinstance(logits, list) else logits
        predicted = finest.max(dim=1).indices.to(torch.uint8)
        overlaps = count_overlaps(
            batch.labels.cpu().numpy(), predicted.cpu().numpy(), finest.shape[1]
        ).values()
        both, reference, found = np.array(
            [(each.both, each.reference, each.predicted) for each in overlaps]
        ).T
        loss = segmentation_loss(logits, batch.labels, self.recipe.ce_weight).item()
        return {"loss": loss, "tp_hard": both, "fp_hard": found - both, "fn_hard": reference - both}

    def _out_of_patience(self) -> bool:
        history = self.logger.get_value("ema_fg_dice", None)
        if self.recipe.patience is None or np.isnan(history).all():
            return False
        return len(history) - 1 - int(np.nanargmax(history)) >= self.recipe.patience

    def _describe_run(self) -> None:
        """What nnUNetv2_predict needs beside the checkpoints."""
        split = self.context.split
        self.print_to_log_file(f"{len(split.train)} training and {len(split.validation)} validation cases.")
        self.print_to_log_file(self.recipe)
        if self.local_rank == 0:
            base = Path(self.output_folder_base)
            write_json(base / "plans.json", self.plans_manager.plans)
            write_json(base / "dataset.json", self.dataset_json)
            shutil.copy(Path(self.preprocessed_dataset_folder_base) / "dataset_fingerprint.json", base)

    def _save_progress(self, name: str) -> None:
        self.save_checkpoint(str(Path(self.output_folder) / name))
        if self.local_rank == 0 and not self.quiet:
            self.logger.plot_progress_png(self.output_folder)

    def _finish(self, keep_best: bool) -> None:
        folder = Path(self.output_folder)
        self.wait_for_all()
        if keep_best and not self.disable_checkpointing:
            self.bare_network.load_state_dict(read_checkpoint(folder / BEST)["network_weights"])
        # A checkpoint records the epoch after the current one.
        self.current_epoch -= 1
        self._save_progress(FINAL)
        if self._best_ema is None and not self.quiet:
            self.save_checkpoint(
                str(folder / BEST)
            )  # For --val_best: with no validation, the last is the best.
        self.current_epoch += 1
        (folder / LATEST).unlink(missing_ok=True)
        self.wait_for_all()
        self.print_to_log_file("Training done.")
