from types import SimpleNamespace

import numpy as np
import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from support import CPU
from torch import nn

from nnseg_ext.geometry.grid import whole
from nnseg_ext.inference.segmenter import on_device_or_host
from nnseg_ext.inference.window import SlidingWindow


class Counted(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network, self.tiles = network, 0

    def forward(self, tiles):
        self.tiles += len(tiles)
        return self.network(tiles)


@pytest.mark.parametrize("shape", [(31, 20, 25), (5, 9, 30)])
@pytest.mark.parametrize("patch", [[8, 12, 10], [12, 10]])
def test_logits_are_those_of_nnunets_predictor(shape, patch):
    torch.manual_seed(0)
    convolution, norm = (nn.Conv3d, nn.InstanceNorm3d) if len(patch) == 3 else (nn.Conv2d, nn.InstanceNorm2d)
    network, image = nn.Sequential(convolution(2, 3, 3, padding=1), norm(3)), torch.randn(2, *shape)
    stock = nnUNetPredictor(device=CPU, perform_everything_on_device=False, allow_tqdm=False)
    stock.network, stock.allowed_mirroring_axes = network, (0, 1)
    stock.configuration_manager = SimpleNamespace(patch_size=patch)
    stock.label_manager = SimpleNamespace(num_segmentation_heads=3)
    ours = SlidingWindow([network], patch, CPU, mirror_axes=(0, 1), exact=True).logits(image, whole(shape))
    # In the corners of a scan, nnU-Net's float16 weights are too small to hold its logits.
    assert ((ours - stock.predict_sliding_window_return_logits(image)).abs() < 0.02).float().mean() > 0.99


def test_any_callable_can_be_the_network():
    image = torch.randn(1, 20, 9, 15)
    window = SlidingWindow([lambda tiles: 2 * tiles], [8, 8, 8], CPU, exact=True)
    torch.testing.assert_close(window.logits(image, whole(image.shape[1:])), 2 * image)


def test_folds_are_averaged():
    networks, image = [nn.Conv3d(1, 2, 1) for _ in range(3)], torch.randn(1, 9, 9, 9)
    found = SlidingWindow(networks, [8, 8, 8], CPU, exact=True).logits(image, whole((9, 9, 9)))
    torch.testing.assert_close(found, sum(network(image) for network in networks).detach() / 3)


def test_slabs_come_while_the_window_is_still_near_the_scans_start():
    network = Counted(nn.Conv3d(1, 2, 1))
    # Tiles too large to go in batches, in any number format.
    slabs = SlidingWindow([network], [32, 80, 80], CPU).slabs(
        torch.zeros(1, 2000, 80, 80), whole((2000, 80, 80))
    )
    assert next(slabs).shape[1] <= 16 and network.tiles <= 2
    assert sum(slab.shape[1] for slab in slabs) >= 2000 - 16


@pytest.mark.parametrize("seed", range(12))
def test_skipping_tiles_in_empty_places_keeps_every_structure_and_its_logits(seed):
    random = np.random.default_rng(seed)
    shape, step = tuple(random.integers(20, 60, 3).tolist()), random.choice([0.25, 0.4, 0.5])
    image = torch.full((1, *shape), -5.0)
    image[(0, *random.integers(shape, size=(2, 3)).T)] = 5
    network = Counted(lambda values: torch.cat([-values, values], dim=1))
    fast = SlidingWindow([network], [8, 10, 12], CPU, step=step).logits(image, whole(shape))
    assert torch.equal(fast.argmax(dim=0), (image[0] > 0).long())
    assert ((fast[1] - fast[0])[image[0] > 0] > 8).all()
    used = network.tiles
    SlidingWindow([network], [8, 10, 12], CPU, step=step, exact=True).logits(image, whole(shape))
    assert used < network.tiles - used


@pytest.mark.parametrize(("exact", "tiles"), [(False, 2 + 7), (True, 3 * 8)])
def test_only_tiles_in_doubt_are_mirrored(exact, tiles):
    image = torch.full((1, 8, 8, 16), -5.0)
    image[0, 4, 4, 1] = 5
    network = Counted(lambda values: torch.cat([-values, values], dim=1))
    logits = SlidingWindow([network], [8, 8, 8], CPU, mirror_axes=(0, 1, 2), exact=exact).logits(
        image, whole((8, 8, 16))
    )
    assert network.tiles == tiles
    np.testing.assert_allclose(logits[1, :, :, :4], image[0, :, :, :4], atol=0.01)


def test_a_scan_that_does_not_fit_on_the_device_stays_on_the_host():
    def work(home):
        if home != CPU:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return home

    assert on_device_or_host(torch.device("cuda"), work) == CPU
