from itertools import product

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

from nnseg_ext.geometry.components import keep_largest_components


@pytest.mark.parametrize(("seed", "gap"), list(product(range(5), [(0, 0, 0), (1, 2, 2), (0, 3, 1)])))
def test_pieces_within_the_gap_count_as_one(seed, gap):
    classes = (np.random.default_rng(seed).random((12, 14, 16)) < 0.02).astype(np.uint8)
    voxels = np.argwhere(classes)
    _, pieces = connected_components((np.abs(voxels[:, None] - voxels) <= np.add(gap, 1)).all(axis=2))

    seeded, drawn = classes.copy(), np.zeros_like(classes)
    drawn[tuple(voxels[seed])] = 1
    keep_largest_components(seeded, [1], drawn, gap)
    assert np.array_equal(np.argwhere(seeded), voxels[pieces == pieces[seed]])

    keep_largest_components(classes, [1], gap=gap)
    kept = classes[tuple(voxels.T)] == 1
    assert classes.sum() == kept.sum() == np.bincount(pieces).max() and len(set(pieces[kept])) == 1
