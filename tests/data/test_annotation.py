"""Against a plain model: one mask for each structure, of the voxels that were decided for it."""

from functools import reduce

import numpy as np
import pytest

from nnseg_ext.data.annotation import Annotation
from nnseg_ext.evaluation.overlap import annotated_overlaps

SHAPE, IGNORE = (5, 6, 7), 5


def drawing(random, truth, ignore=IGNORE):
    """Some structures, on slices in one plane or on scattered voxels."""
    shape = np.where(np.arange(3) == random.integers(3), SHAPE, 1) if random.random() < 0.7 else SHAPE
    seen = np.broadcast_to(random.random(shape) < 0.4, SHAPE)
    lacking = random.choice(range(1, ignore), random.integers(ignore - 1), replace=False).tolist()
    classes = np.where(seen, truth * ~np.isin(truth, lacking), ignore).astype(np.uint8)
    masks = {label: seen & (label not in lacking) for label in range(1, ignore)}
    return Annotation.of(classes, ignore, lacking), masks


@pytest.mark.parametrize("seed", range(30))
def test_any_drawings_together_decide_just_what_each_did(seed):
    random = np.random.default_rng(seed)
    truth, guess = random.integers(IGNORE, size=(2, *SHAPE), dtype=np.uint8)
    layers, masks = zip(*(drawing(random, truth) for _ in range(4)), strict=True)
    joined = reduce(lambda below, above: below.under(above)[0], layers)
    assert not layers[0].under(layers[1])[1]

    seen = {label: np.any([own[label] for own in masks], axis=0) for label in range(1, IGNORE)}
    drawn = np.any([mask & (truth == label) for label, mask in seen.items()], axis=0)
    completed, overlaps = joined.completed(guess), annotated_overlaps(joined, guess)
    assert np.array_equal(completed[drawn], truth[drawn])
    for label, mask in seen.items():
        known = mask | drawn if label not in joined.not_annotated else mask
        assert np.array_equal(joined.decided(label), known)
        assert np.array_equal((completed == label)[~drawn], ((guess == label) & ~mask)[~drawn])
        expected = [(known & each).sum() for each in (truth == label, guess == label)]
        assert [overlaps[label].reference, overlaps[label].predicted] == expected
    # nnU-Net's own trainer is never told of a background that is only decided in part.
    assert set(truth[joined.classes == 0].tolist()) <= {0, *joined.not_annotated}


def test_when_the_codes_run_out_no_voxel_gains_a_decision():
    random, ignore = np.random.default_rng(0), 251
    layers, masks = zip(*(drawing(random, np.zeros(SHAPE, int), ignore) for _ in range(8)), strict=True)
    joined = reduce(lambda below, above: below.under(above)[0], layers)
    assert len(joined.undecided) == 256
    for label in range(1, ignore):
        assert not (joined.decided(label) & ~np.any([own[label] for own in masks], axis=0)).any()
