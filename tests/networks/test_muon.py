import copy
import io

import pytest
import timm.optim
import torch
from torch import nn

from nnseg_ext.networks import muon
from nnseg_ext.networks.muon import Muon, orthogonalised


def convolution():
    torch.manual_seed(0)
    return nn.Conv3d(4, 8, 3)


def optimizer_of(layer):
    groups = [{"params": [layer.weight], "orthogonal": True}, {"params": [layer.bias]}]
    return Muon(groups, lr=0.01, weight_decay=0.05, fused=True)


def train(layer, optimizer, steps):
    for step in steps:
        for weight in layer.parameters():
            weight.grad = torch.randn(weight.shape, generator=torch.Generator().manual_seed(step))
        optimizer.step()


@pytest.mark.parametrize("shape", [(8, 108), (108, 8)])
def test_a_matrix_keeps_its_directions_and_loses_their_lengths(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    lengths = left.T @ orthogonalised([left * torch.logspace(0, -2, 8) @ right])[0] @ right.T
    torch.testing.assert_close(lengths, torch.eye(8), atol=0.35, rtol=0)


def test_it_moves_kernels_as_timms_muon_does_and_the_rest_as_adamw():
    ours, theirs, plain = convolution(), convolution(), convolution()
    train(ours, optimizer_of(ours), range(3))
    train(
        theirs,
        timm.optim.Muon([theirs.weight], 0.01, 0.05, nesterov=True, ns_coefficients="original"),
        range(3),
    )
    train(plain, torch.optim.AdamW([plain.bias], 0.01, weight_decay=0.05), range(3))
    moved = (theirs.weight - convolution().weight).norm()
    assert (ours.weight - theirs.weight).norm() < 0.05 * moved
    torch.testing.assert_close(ours.bias, plain.bias)


def test_a_saved_state_goes_on_alike():
    layer, file = convolution(), io.BytesIO()
    train(layer, optimizer := optimizer_of(layer), range(2))
    torch.save(optimizer.state_dict(), file)
    resumed = optimizer_of(twin := copy.deepcopy(layer))
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    train(layer, optimizer, [2])
    train(twin, resumed, [2])
    assert torch.equal(layer.weight, twin.weight)


def test_a_gradient_that_overflowed_leaves_the_kernel_finite():
    layer = convolution()
    layer.weight.grad = torch.full_like(layer.weight, torch.inf)
    optimizer_of(layer).step()
    assert layer.weight.isfinite().all()


@pytest.mark.parametrize("rank", [1, 3, 64])
def test_the_rounds_on_gram_matrices_equal_those_on_the_matrices(rank):
    torch.manual_seed(0)
    given = [scale * torch.randn(64, rank) @ torch.randn(rank, 864) for scale in (1e-7, 1)]
    for matrix, found in zip(given, orthogonalised(given), strict=True):
        expected = matrix.double() / matrix.norm()
        for _ in range(muon.ROUNDS):
            gram, (linear, cubic, quintic) = expected @ expected.T, muon.POLYNOMIAL
            expected = linear * expected + (cubic * gram + quintic * gram @ gram) @ expected
        assert torch.dist(found, expected) < 0.01 * expected.norm()
