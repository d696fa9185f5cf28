"""The one training loop. A stage supplies its cases, its starting weights and its method."""

import logging
import math
import shutil
import time
import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from safetensors.torch import load_file
from torch import distributed, nn

from nnseg_ext.data.files import staged, write_json
from nnseg_ext.errors import InputError, without_traceback
from nnseg_ext.evaluation.overlap import count_overlaps
from nnseg_ext.inference.checkpoints import BEST, FINAL, LATEST, read_checkpoint, write_checkpoint
from nnseg_ext.inference.segmenter import Options, Segmenter
from nnseg_ext.networks.build import build_network
from nnseg_ext.networks.configuration import Configuration
from nnseg_ext.networks.speed import for_training
from nnseg_ext.planning.case_store import CaseStore
from nnseg_ext.planning.start import start_file
from nnseg_ext.progress import track
from nnseg_ext.training import validation
from nnseg_ext.training.losses import hide_in_background, segmentation_loss
from nnseg_ext.training.methods import Batch
from nnseg_ext.training.optimizers import load_optimizer
from nnseg_ext.training.patches import Patches
from nnseg_ext.training.planned import PlannedTrainer
from nnseg_ext.training.pool import Pool
from nnseg_ext.training.stopping import stop_requests
from nnseg_ext.training.update import Update

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 120.0
# A compiled network must train this long to win back the time that compiling took.
COMPILE_SECONDS = 900
STEPS_PER_VALIDATION_BATCH = 10
# Asking the other processes waits for the device.
STEPS_PER_STOP_VOTE = 10


@dataclass
class Epoch:
    """The one that is under way."""

    losses: list[torch.Tensor] = field(default_factory=list)
    started: float = field(default_factory=time.time)


class StageTrainer(PlannedTrainer):
    _best_ema: float | None

    @cached_property
    def store(self) -> CaseStore:
        return self.context.store(self.configuration_name)

    def training_patches(self) -> Patches:
        return self.stage.training_patches(self)

    def patches(self, cases: list[str]) -> Patches:
        configuration = self.context.plans.configurations[self.configuration_name]
        undecided = {case: self.context.dataset.undecided(case) for case in cases}
        return Patches(
            labelled=Pool(cases, self.store.load, self.device, undecided),
            others=None,
            patch=list(configuration.patch_size),
            halo=configuration.halo,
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
        settings = Configuration.model_validate(configuration_manager.configuration)
        return build_network(settings, num_input_channels, num_output_channels, enable_deep_supervision)

    def initialize(self) -> None:
        torch.manual_seed(self.pipeline.seed)
        self.epoch = Epoch()
        if self._compiles:
            # Each stage's network counts against one limit of compilations, past which none is compiled.
            torch.compiler.reset()
            torch.compiler.set_stance("default")
        self.bare_network = self.new_network()
        self.network = self.distributed(self.bare_network)
        self.method = resolve_name(self.stage.method.loss).of(self)
        self.networks = nn.ModuleList(filter(None, [self.network, self.method.companion()]))
        self.update = Update(list(self.networks), self.method, self.recipe, self.device)
        self.optimizer, self.grad_scaler = self.update.optimizer, self.update.scaler
        self.was_initialized = True

    def save_checkpoint(self, filename: str) -> None:
        """As nnU-Net's, and also what it takes to go on in the middle of an epoch."""
        if self.local_rank > 0 or self.disable_checkpointing:
            return
        companion = self.method.companion()
        checkpoint = {
            "network_weights": self.bare_network.state_dict(),
            "optimizer_state": self.optimizer.state_dict(),
            "grad_scaler_state": self.grad_scaler.state_dict(),
            "logging": self.logger.get_checkpoint(),
            "_best_ema": self._best_ema,
            "current_epoch": self.current_epoch,
            "init_args": self.my_init_kwargs,
            "trainer_name": type(self).__name__,
            "inference_allowed_mirroring_axes": self.recipe.mirror_axes or None,
            "companion_weights": companion and _bare(companion).state_dict(),
            "epoch_losses": self.epoch.losses,
            "epoch_seconds": time.time() - self.epoch.started,
        }
        write_checkpoint(Path(filename), checkpoint)

    def restore(self, file: Path) -> None:
        if not self.was_initialized:
            self.initialize()
        checkpoint = read_checkpoint(file)
        self.bare_network.load_state_dict(checkpoint["network_weights"])
        if companion := self.method.companion():
            _bare(companion).load_state_dict(checkpoint["companion_weights"])
        load_optimizer(self.optimizer, checkpoint["optimizer_state"])
        if checkpoint["grad_scaler_state"]:
            self.grad_scaler.load_state_dict(checkpoint["grad_scaler_state"])
        self.logger.load_checkpoint(checkpoint["logging"])
        self._best_ema, self.current_epoch = checkpoint["_best_ema"], checkpoint["current_epoch"]
        losses = [loss.to(self.device) for loss in checkpoint["epoch_losses"]]
        self.epoch = Epoch(losses, time.time() - checkpoint["epoch_seconds"])

    def run_epochs(self) -> None:
        patches, held_out = self.training_patches(), self._validation_patches()
        if not self.was_initialized:
            self.initialize()
            for network in self.networks:
                if start := self.stage.start:
                    _bare(network).load_state_dict(load_file(start_file(self.context.preprocessed, start)))
                else:
                    self.stage.start_weights(_bare(network))
        self._describe_run()
        first = self.current_epoch * self.recipe.steps_per_epoch + len(self.epoch.losses)
        saved = time.monotonic()
        with stop_requests() as signals:
            for step in track(range(first, self.recipe.steps), self.configuration_name):
                if not self.epoch.losses and self._out_of_patience():
                    self.print_to_log_file(
                        f"Stopping: no better validation Dice in {self.recipe.patience} epochs."
                    )
                    break
                self.epoch.losses.append(self.step(patches, step))
                if len(self.epoch.losses) == self.recipe.steps_per_epoch:
                    self._end_epoch(held_out)
                stopping = self._agree_to_stop(signals, step)
                if stopping or time.monotonic() - saved > CHECKPOINT_SECONDS:
                    self._check_finite()
                    self._save_progress(LATEST, plot=not stopping)
                    saved = time.monotonic()
                if stopping:
                    log.warning(f"Saved {self.configuration_name} at step {step + 1} of {self.recipe.steps}.")
                    return
            self._finish(keep_best=bool(self.recipe.patience and held_out))

    @without_traceback()
    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        cases, folder = self.do_split()[1], Path(self.output_folder) / "validation"
        if not cases:
            self.print_to_log_file("No validation: there are too few labelled patients to spare one.")
            return
        weights = {key: value.to("cpu", copy=True) for key, value in self.bare_network.state_dict().items()}
        segmenter = Segmenter.planned(
            self.context.plans, self.configuration_name, [weights], Options(self.device)
        )
        dataset = self.context.dataset
        for case in track(cases[self.local_rank :: self.processes], "Validation"):
            scan, _ = dataset.read(dataset.cases[case])
            classes, probabilities = self.stage.predict(segmenter, scan, save_probabilities)
            validation.write_case(self.context, folder, case, classes, scan.grid)
            if probabilities is not None:
                validation.write_probabilities(self.context, folder, case, probabilities)
        self.wait_for_all()
        if self.local_rank == 0:
            dice = validation.write_summary(self.context, folder, cases, self.stage.validated_classes())
            self.print_to_log_file(f"Mean Validation Dice: {dice:.4f}")

    # The loop.

    @cached_property
    def _compiles(self) -> bool:
        return self._do_i_compile() and self.recipe.expected_seconds > COMPILE_SECONDS

    def new_network(self) -> Any:
        channels, settings = (
            len(self.pipeline.hounsfield),
            self.context.plans.configurations[self.configuration_name],
        )
        network = build_network(settings, channels, self.store.ignore, self.recipe.deep_supervision)
        return for_training(network, self.device)

    def distributed(self, network: nn.Module) -> nn.Module:
        """A network that learns, compiled where that pays, and kept in step with the other processes."""
        cuda = self.device.type == "cuda"
        if self.is_ddp and cuda:
            network = nn.SyncBatchNorm.convert_sync_batchnorm(network)
        if self._compiles:
            network.compile()
        if not self.is_ddp:
            return network
        return nn.parallel.DistributedDataParallel(network, device_ids=[self.local_rank] if cuda else None)

    def step(self, patches: Patches, step: int) -> torch.Tensor:
        # Like the patches, dropout and noise follow the step, so a resumed run draws the same.
        self._generator().manual_seed(self.pipeline.seed + 1 + step * self.processes + self.local_rank)
        return self.update(patches.batch(step), step)

    def _generator(self) -> torch.Generator:
        cuda = self.device.type == "cuda"
        return torch.cuda.default_generators[self.device.index] if cuda else torch.default_generator

    def _agree_to_stop(self, signals: list[int], step: int) -> bool:
        """All processes stop at the same step, or the others would wait for ever."""
        if not self.is_ddp:
            return bool(signals)
        if step % STEPS_PER_STOP_VOTE:
            return False
        vote = torch.tensor(max(signals, default=0), device=self.device)
        distributed.all_reduce(vote, distributed.ReduceOp.MAX)
        if vote:
            signals.append(int(vote))
        return bool(vote)

    def _check_finite(self, loss: float = 0) -> None:
        """Weights that have diverged are never saved."""
        sums = [weight.sum() for weight in self.networks.state_dict().values()]
        if not math.isfinite(loss + torch.stack(sums).sum().item()):
            raise InputError(
                f"{self.configuration_name}: the weights have diverged in epoch {self.current_epoch + 1}. "
                "Plan again with a lower learning_rate or with optimizer=adamw for this stage."
            )

    def _end_epoch(self, held_out: Patches | None) -> None:
        # A batch that overflows float16 is skipped by the gradient scaler, and does no harm.
        losses = torch.stack(self.epoch.losses)
        epoch, loss = self.current_epoch, losses[losses.isfinite()].mean().item()
        self._check_finite(loss)
        self.logger.log("epoch_start_timestamps", self.epoch.started, epoch)
        self.logger.log("train_losses", loss, epoch)
        self.logger.log("lrs", self.optimizer.param_groups[0]["lr"], epoch)
        if held_out:
            self.network.eval()
            count = math.ceil(self.recipe.steps_per_epoch / STEPS_PER_VALIDATION_BATCH)
            with np.errstate(invalid="ignore"), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Mean of empty slice")  # An organ that no patch shows.
                self.on_validation_epoch_end([self._validate(held_out.batch(step)) for step in range(count)])
            self.network.train()
        else:
            for key in ("val_losses", "mean_fg_dice", "dice_per_class_or_region"):
                self.logger.log(key, math.nan, epoch)
        self.logger.log("epoch_end_timestamps", time.time(), epoch)
        dice, smoothed = (self.logger.get_value(key, -1) for key in ("mean_fg_dice", "ema_fg_dice"))
        scored = f", validation patch Dice {dice:.4f}" if held_out else ""
        self.print_to_log_file(f"Epoch {epoch + 1} of {self.num_epochs}: loss {loss:.4f}{scored}")
        self.current_epoch, self.epoch = epoch + 1, Epoch()
        # `nnseg train` reads the best checkpoint only where it stops early.
        wanted = self.recipe.patience or not self.quiet
        if held_out and wanted and (self._best_ema is None or smoothed > self._best_ema):
            self._best_ema = float(smoothed)
            self.save_checkpoint(str(Path(self.output_folder) / BEST))

    def _validation_patches(self) -> Patches | None:
        """The same plain patches in every epoch, so that epochs can be compared."""
        if not self.context.split.validation or (patches := self.stage.validation_patches(self)) is None:
            return None
        plain = {"augment": False, "distort": False, "cutout": False, "mirror_axes": ()}
        return replace(patches, recipe=self.recipe.model_copy(update=plain))

    @torch.no_grad()
    def _validate(self, batch: Batch) -> dict[str, Any]:
        logits = hide_in_background(self.update.forward(batch.images), batch.undrawn)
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
            with staged(base / "dataset_fingerprint.json") as draft:
                shutil.copy(self.context.preprocessed / "dataset_fingerprint.json", draft)

    def _save_progress(self, name: str, plot: bool = True) -> None:
        self.save_checkpoint(str(Path(self.output_folder) / name))
        if plot and self.current_epoch and self.local_rank == 0 and not self.quiet:
            self.logger.plot_progress_png(self.output_folder)

    def _finish(self, keep_best: bool) -> None:
        folder = Path(self.output_folder)
        self.wait_for_all()
        if keep_best and not self.disable_checkpointing:
            self.bare_network.load_state_dict(read_checkpoint(folder / BEST)["network_weights"])
        if self._best_ema is None and not self.quiet:
            # For --val_best: with no validation, the last is the best.
            self.save_checkpoint(str(folder / BEST))
        self._save_progress(FINAL)
        if self.local_rank == 0:
            (folder / LATEST).unlink(missing_ok=True)
        self.wait_for_all()
        self.print_to_log_file("Training done.")


def _bare(network: nn.Module) -> nn.Module:
    return network.module if isinstance(network, nn.parallel.DistributedDataParallel) else network
