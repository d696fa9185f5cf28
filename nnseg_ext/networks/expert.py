"""A network for one organ, made from a network for all."""

from collections.abc import Mapping

import torch
from torch import nn

HEAD = ".seg_layers."


class ExpertNetwork(nn.Module):
    """Gives two logits: everything else, and the organ.

    The first pools all the other rows of the body's head. So a body with the generalist's weights starts
    with exactly the generalist's probability for the organ. With two rows it is a plain two-class head.
    """

    def __init__(self, body: nn.Module, row: int) -> None:
        super().__init__()
        self.body = body
        self.row = row

    def forward(self, patches: torch.Tensor) -> torch.Tensor | list[torch.Tensor]:
        logits = self.body(patches)
        return [self._pool(each) for each in logits] if isinstance(logits, list) else self._pool(logits)

    def _pool(self, logits: torch.Tensor) -> torch.Tensor:
        others = torch.cat([logits[:, : self.row], logits[:, self.row + 1 :]], dim=1)
        return torch.stack([others.float().logsumexp(dim=1), logits[:, self.row].float()], dim=1)

    def start_from(self, generalist: Mapping[str, torch.Tensor], with_head: bool) -> None:
        fresh = {} if with_head else {k: v for k, v in self.body.state_dict().items() if HEAD in f".{k}"}
        self.body.load_state_dict({**generalist, **fresh})
