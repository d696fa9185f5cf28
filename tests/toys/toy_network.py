"""A network in one file: two convolutions."""

from torch import nn

from nnseg_ext.networks.head import Head


class ToyNetwork(nn.Sequential):
    def __init__(self, input_channels, num_classes, size, width, deep_supervision=False):
        layers = (
            nn.Conv3d(input_channels, width, 3, padding=1),
            nn.ReLU(),
            Head(nn.Conv3d(width, num_classes, 1)),
        )
        super().__init__(*layers)
