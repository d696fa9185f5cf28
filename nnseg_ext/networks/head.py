"""The last layer of a network."""

import torch
from torch import nn


class Head(nn.Module):
    """Names it as nnU-Net does, whose -pretrained_weights then leaves it out."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.seg_layers = nn.ModuleList([layer])

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.seg_layers[0](features)
