"""A training step as a CUDA graph.

A step of a small network is a thousand brief kernels, and launching them one by one leaves a GPU mostly idle.
A graph records the kernels once, with their addresses and constants, and then launches them all in one call.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from nnseg_ext.training.methods import Batch

# These choose the kernels, and make the optimiser's state.
WARM_UP_STEPS = 2


@dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    batch: Batch
    loss: torch.Tensor


@dataclass
class Replay:
    step: Callable[[Batch], torch.Tensor]
    """It must take all that varies from tensors, and never wait for the device."""
    optimizer: torch.optim.Optimizer
    device: torch.device
    _taken: int = 0
    _has_room: bool = False
    _recordings: dict[object, _Recording] = field(default_factory=dict)
    """By all in a batch that the step's control flow can depend on."""

    def __call__(self, batch: Batch) -> torch.Tensor:
        self._taken += 1
        if self._taken == WARM_UP_STEPS + 1:
            # A graph keeps its memory to itself, and validation needs some too. A network that large keeps
            # the GPU busy anyway.
            self._has_room = torch.cuda.memory_reserved(self.device) < torch.cuda.mem_get_info(self.device)[0]
        if not self._has_room:
            return self.step(batch)
        if (kind := (batch.labelled, batch.undrawn is None)) not in self._recordings:
            self._recordings[kind] = self._record(batch)
        own = self._recordings[kind]
        for name, target in vars(own.batch).items():
            if isinstance(target, torch.Tensor):
                value = getattr(batch, name)
                (target.copy_ if isinstance(value, torch.Tensor) else target.fill_)(value)
        own.graph.replay()
        return own.loss.clone()

    def _record(self, batch: Batch) -> _Recording:
        copies = {name: own.clone() for name, own in vars(batch).items() if isinstance(own, torch.Tensor)}
        batch = replace(batch, **copies, progress=torch.full((), batch.progress, device=self.device))  # type: ignore[arg-type]
        # No two run at once, so they can share their memory.
        pool = next((own.graph.pool() for own in self._recordings.values()), None)
        graph = torch.cuda.CUDAGraph()
        self.optimizer.zero_grad()
        self._allow_capture(True)
        # Another thread may be reading the next patches.
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            loss = self.step(batch)
        self._allow_capture(False)
        return _Recording(graph, batch, loss)

    def _allow_capture(self, allowed: bool) -> None:
        """Only meanwhile, as a checkpoint with this flag would not go on without a GPU."""
        for group in self.optimizer.param_groups:
            group["capturable"] = allowed
