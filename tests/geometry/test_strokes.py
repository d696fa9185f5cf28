import numpy as np

from nnseg_ext.geometry.strokes import with_outer_background


def test_only_what_lies_beyond_a_ring_of_background_becomes_background():
    radius = np.hypot(*(np.indices((61, 61)) - 30))[None]
    strokes = np.where(radius < 3, 1, np.where(np.abs(radius - 15) < 0.6, 0, 2)).astype(np.uint8)
    found = with_outer_background(strokes, np.ones(3), 2)
    assert not found[radius > 17].any() and np.array_equal(found[radius < 14], strokes[radius < 14])


def test_the_open_side_of_a_short_stroke_stays_undecided():
    strokes = np.full((1, 61, 61), 2, np.uint8)
    strokes[0, 30, 28:33], strokes[0, 20, 25:36] = 1, 0
    found = with_outer_background(strokes, np.ones(3), 2)[0]
    assert not found[:20, 25:36].any() and found[26:].all()
