from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import ndimage
from support import CPU, ball, volume
from torch import nn

from nnseg_ext.atlas.atlas import OrganMap, Placement
from nnseg_ext.data.names import Names
from nnseg_ext.geometry.frame import Frame
from nnseg_ext.geometry.grid import whole
from nnseg_ext.inference.labelling import Claim, Labelling, fuse, label_scan
from nnseg_ext.inference.model import Localization, Model
from nnseg_ext.inference.segmenter import Segmenter
from nnseg_ext.inference.window import SlidingWindow
from nnseg_ext.planning.preprocessing import Prepared

SHAPE = (30, 30, 30)


@pytest.mark.parametrize("scan", [(70, 45, 50), (9, 45, 20), (20, 24, 28)])
def test_slabs_give_the_argmax_of_the_whole_interpolation(scan):
    own = (20, 24, 28)
    smooth = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(5, *own)), (0, 2, 2, 2))
    logits = torch.from_numpy(smooth).float()
    logits[0] += 0.08
    expected = nn.functional.interpolate(logits[None], scan, mode="trilinear")[0].argmax(dim=0).numpy()
    assert len(np.unique(expected)) == 5
    assert (
        np.mean(
            label_scan(logits.split(7, dim=1), Frame(scan, (1, 1, 1), whole(scan), own)).classes == expected
        )
        > 0.9995
    )


def test_the_higher_probability_wins_in_any_order():
    box = whole((1, 1, 5))
    rows = {1: [0.6, 0.9, 0.7, 0.4, 0.9], 2: [0.7, 0.95, 0.7, 0.3, 0.2], 3: [0, 0, 0.6, 0.45, 0.8]}
    claims = [Claim(label, box, np.array([[row]], np.float32)) for label, row in rows.items()]
    for order in permutations(claims):
        base = Labelling(np.array([[[4, 4, 0, 1, 0]]], np.uint8), np.full((1, 1, 5), 0.8, np.float32))
        assert fuse(base, rows, order).tolist() == [[[4, 2, 1, 0, 1]]]


def test_bowel_keeps_both_pieces_and_a_kidney_loses_its_speck():
    expected = ball(SHAPE, (8, 8, 8), 4) + 2 * (ball(SHAPE, (20, 8, 8), 3) | ball(SHAPE, (20, 20, 20), 4))
    found = expected.astype(np.uint8)
    found[2, 25, 25] = 1
    logits = nn.functional.one_hot(torch.from_numpy(found).long()).movedim(-1, 0)
    base = giving(logits)
    model = Model(Names.parse({"kidney": 1, "bowel": 2}), [False], base, largest_component=["kidney"])
    assert np.array_equal(model.segment(volume(np.zeros((1, *SHAPE)))), expected)
    assert np.array_equal(model.segment(volume(np.zeros((1, *SHAPE))), ["bowel"]), expected * (expected == 2))


@pytest.mark.parametrize(("doubt", "seen_by_base", "kept"), [(0, 0, True), (9, 0, False), (9, 1, True)])
def test_a_claim_that_the_locator_missed_needs_the_base_networks_support(doubt, seen_by_base, kept):
    organ = ball(SHAPE, (8, 8, 8), 4)
    core = torch.from_numpy(seen_by_base * ball(SHAPE, (8, 8, 8), 3)).long()
    logits = nn.functional.one_hot(core, 2).movedim(-1, 0)
    base = giving(logits)
    experts = SimpleNamespace(
        networks={1: None},
        locate=lambda cache: Localization(None, None, {1: Placement(np.full(3, 8), doubt)}),
        claims=lambda *_: [Claim(1, whole(SHAPE), organ.astype(np.float32))],
    )
    model = Model(Names.parse({"stomach": 1}), [False], base, experts)
    assert np.array_equal(model.segment(volume(np.zeros((1, *SHAPE)))), organ & kept)


def giving(logits):
    """A base network with these logits for any scan."""
    preprocessor = SimpleNamespace(
        configuration=SimpleNamespace(spacing=(1, 1, 1), normalization_schemes=(), use_mask_for_norm=()),
        prepare=lambda scan, home: Prepared(logits, Frame(SHAPE, (1, 1, 1), whole(SHAPE), SHAPE)),
    )
    return Segmenter(preprocessor, SimpleNamespace(device=CPU, slabs=lambda image, box: [image]))


class Threshold(nn.Module):
    """Calls every positive voxel the organ, and may lose a rim as an unpadded network does."""

    def __init__(self, halo=0):
        super().__init__()
        self.halo = halo

    def forward(self, tiles):
        return nn.functional.pad(torch.cat([-tiles, tiles], dim=1), [-self.halo] * 6)


def window(halo=0):
    return SlidingWindow([Threshold(halo)], [12, 12, 12], CPU, halo, mirror_axes=(0,), exact=True)


@pytest.mark.parametrize("halo", [0, 3])
@pytest.mark.parametrize("box", [whole(SHAPE), (slice(27, 30), slice(0, 2), slice(5, 29))])
def test_tiles_land_where_they_came_from(halo, box):
    image = torch.randn(1, *SHAPE).sign()
    torch.testing.assert_close(window(halo).logits(image, box)[1].float(), image[0][box], atol=0.01, rtol=0)


@pytest.mark.parametrize("radius", [3, 8])
def test_an_expert_stays_in_its_region_which_grows_when_touched(radius):
    organ, elsewhere = ball(SHAPE, (12, 12, 12), radius), ball(SHAPE, (26, 26, 26), 3)
    image = torch.from_numpy(np.where(organ | elsewhere, 5, -5)).float()[None]
    prepared = Prepared(image, Frame(SHAPE, (1, 1, 1), whole(SHAPE), SHAPE))
    organ_map = OrganMap(ball((7, 7, 7), (3, 3, 3), 3).astype(np.float32), spacing=1, margin=2, volume=100)
    claim = Segmenter.claim(
        SimpleNamespace(window=window()), prepared, 1, organ_map, Placement(np.full(3, 12.5))
    )
    assert np.array_equal(fuse(Labelling.empty(SHAPE), (), [claim]), organ)
    assert (claim.probability.size < 15**3) == (radius == 3)


@pytest.mark.parametrize("on_map", [True, False])
def test_a_piece_in_the_margin_counts_only_if_none_is_on_the_map(on_map):
    organ, neighbour = ball(SHAPE, (8, 8, 8), 3), ball(SHAPE, (15, 15, 15), 4)
    image = torch.from_numpy(np.where((organ & on_map) | neighbour, 5, -5)).float()[None]
    prepared = Prepared(image, Frame(SHAPE, (1, 1, 1), whole(SHAPE), SHAPE))
    organ_map = OrganMap(ball((7, 7, 7), (3, 3, 3), 3).astype(np.float32), spacing=1, margin=13, volume=100)
    claim = Segmenter.claim(
        SimpleNamespace(window=window()), prepared, 1, organ_map, Placement(np.full(3, 8.5))
    )
    assert np.array_equal(fuse(Labelling.empty(SHAPE), (), [claim]), organ if on_map else neighbour)
