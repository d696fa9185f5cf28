"""What every trainer does around its loop: it knows what it is made from, and loses no earlier result."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import joblib
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import distributed

from nnseg_ext.data.files import remove_drafts
from nnseg_ext.data.locks import locked
from nnseg_ext.data.outputs import free_name
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.errors import InputError, enough_memory, without_traceback
from nnseg_ext.inference.checkpoints import BEST, FINAL, LATEST, provenance
from nnseg_ext.planning.plans import Plans
from nnseg_ext.planning.splits import FoldName
from nnseg_ext.training.fold import Fold

if TYPE_CHECKING:
    from nnseg_ext.stages.network import NetworkStage

log = logging.getLogger(__name__)


class PlannedTrainer(nnUNetTrainer):
    stage_type: ClassVar[type["NetworkStage"]]
    method_name: ClassVar[str | None] = None
    """For the generalist, which any method can train."""
    quiet = False
    """Log to the file only."""
    resumed_from: str | None = None
    """The name of the checkpoint that was loaded."""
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
        self._check_configuration(configuration)
        self.stage = self.stage_type(self.context, configuration, self.method_name)
        self.stage.check()
        origin = self.stage.provenance(uuid.uuid4().hex)
        super().__init__(plans, configuration, fold, dataset_json, device)
        if device.type != "cuda":
            self.device = device  # With several processes, nnU-Net takes CUDA for granted.
        self.my_init_kwargs["nnseg"] = origin
        self.pipeline = self.context.plans.pipeline
        self.recipe = self.stage.recipe
        self.num_epochs = self.recipe.epochs
        self.num_iterations_per_epoch = self.recipe.steps_per_epoch
        self.processes = distributed.get_world_size() if self.is_ddp else 1

    def _check_configuration(self, name: str) -> None:
        fitting = [
            n for n in self.context.plans.configurations if n.startswith(self.stage_type.configuration)
        ]
        if name not in fitting:
            cure = (
                f"Use {' or '.join(fitting)}."
                if fitting
                else "The planner left that stage out; see its reasons."
            )
            raise InputError(f"{type(self).__name__} cannot train the configuration {name}. {cure}")

    def do_split(self) -> tuple[list[str], list[str]]:
        split = self.context.split
        return split.train, split.train if self.fold == "all" else split.validation

    def print_to_log_file(
        self, *args: Any, also_print_to_console: bool = True, add_timestamp: bool = True
    ) -> None:
        shown = also_print_to_console and not self.quiet
        super().print_to_log_file(*args, also_print_to_console=shown, add_timestamp=add_timestamp)

    @without_traceback()
    def load_checkpoint(self, file: str, /) -> None:
        if changes := self.stage.changes(Path(file)):
            raise InputError(
                f"{file} is out of date, after a change to {' and '.join(changes)}. Train that stage again, "
                "without --c; the old checkpoints are kept."
            )
        self.restore(Path(file))
        self.my_init_kwargs["nnseg"], self.resumed_from = provenance(Path(file)), Path(file).name

    def restore(self, file: Path) -> None:
        super().load_checkpoint(str(file))

    @without_traceback()
    def run_training(self) -> None:
        # Saving a finished stage again would outdate all that was made from it.
        if self.resumed_from != FINAL:
            if not self.quiet:
                # nnUNetv2_train starts a thread for each of the machine's processors. In a container or a
                # cluster's job most are out of reach, and the threads then spend their time waiting.
                torch.set_num_threads(
                    min(torch.get_num_threads(), joblib.cpu_count(only_physical_cores=True))
                )
            cure = "Free some, or plan again with a smaller patch, batch or width for this stage."
            with self._own_folder(), enough_memory(self.configuration_name, cure):
                self.run_epochs()

    def run_epochs(self) -> None:
        super().run_training()

    def wait_for_all(self) -> None:
        if self.is_ddp:
            distributed.barrier()

    @contextmanager
    def _own_folder(self) -> Iterator[None]:
        folder = Path(self.output_folder)
        needed = list(self.stage.needed_networks())
        for stage in sorted(needed, key=lambda stage: stage.on_demand):
            if stage.on_demand:
                stage.work(0, 1, self.device)
            stage.checkpoint()
        if self.resumed_from is None:
            # What was trained on demand did not exist when this trainer was made.
            self.my_init_kwargs["nnseg"] = self.stage.provenance(uuid.uuid4().hex)
        with ExitStack() as stack:
            if self.local_rank == 0:
                stack.enter_context(locked(folder))
                remove_drafts(folder)
                self.context.refresh()
                kept = _set_aside(folder) if self.resumed_from is None else None
                if kept and self.stage.carries_over and not self.recipe.start:
                    log.warning(f"The earlier checkpoints are now in {kept}")
            self.wait_for_all()
            yield


def _set_aside(folder: Path) -> Path | None:
    """An old final checkpoint would pass for the end of the new training. It goes last, in case of a kill."""
    if not (old := [file for name in (BEST, LATEST, FINAL) if (file := folder / name).exists()]):
        return None
    (kept := free_name(folder / "outdated")).mkdir()
    for file in old:
        file.rename(kept / file.name)
    return kept
