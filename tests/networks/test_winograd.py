import pytest
import torch
from torch import nn

from nnseg_ext.networks import winograd
from nnseg_ext.networks.winograd import WinogradConv


@pytest.mark.parametrize("depth", [1, 3, 4, 7, 12, 17])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
def test_it_gives_torchs_result_and_gradients(depth, bias, layout, monkeypatch):
    monkeypatch.setattr(winograd, "MIN_PRODUCTS", 0)
    torch.manual_seed(depth)
    layer = nn.Conv3d(24, 16, 3, padding=1, bias=bias).to(memory_format=layout)
    features = torch.randn(2, 24, depth, 9, 11).to(memory_format=layout).requires_grad_()
    gradient, results = torch.randn(2, 16, depth, 9, 11), []
    for own in (layer, WinogradConv(layer)):
        result = own(features)
        results.append([result, *torch.autograd.grad(result, [features, *own.parameters()], gradient)])
    assert "Backward0" not in type(results[1][0].grad_fn).__name__
    for expected, found in zip(*results, strict=True):
        assert torch.dist(found, expected) < 2e-5 * expected.norm()


@pytest.mark.parametrize(
    "other",
    [
        {"stride": 2},
        {"padding": 0},
        {"dilation": 2},
        {"groups": 2},
        {"padding_mode": "reflect"},
        {"kernel_size": (1, 3, 3)},
    ],
)
def test_it_replaces_no_other_convolution(other):
    usual = {"in_channels": 32, "out_channels": 32, "kernel_size": 3, "padding": 1}
    assert WinogradConv.can_replace(nn.Conv3d(**usual))
    assert not WinogradConv.can_replace(nn.Conv3d(**usual | other))
