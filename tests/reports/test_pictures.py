import numpy as np
from support import ball, volume

from nnseg_ext.reports import planes, turntable

SHAPE = (20, 40, 40)
# Towards the head, the front and the patient's right.
CORNER = (16, 32, 32)


def where(picture, channel):
    pixels = np.asarray(picture).astype(int)
    rows, columns = np.nonzero(pixels[..., channel] > np.delete(pixels, channel, axis=2).max(axis=2) + 40)
    return rows / planes.PICTURE_PIXELS, columns / planes.PICTURE_PIXELS


def test_planes_are_in_radiological_view_and_true_proportions():
    labels = np.zeros(SHAPE, np.uint8)
    labels[14:18, 28:36, 28:36] = 1
    for picture in planes.three_planes(volume(np.zeros((1, *SHAPE)), (2, 1, 1)), labels, ["red"], CORNER):
        for along in where(picture, 0):
            np.testing.assert_allclose((along.min(), along.max()), (0.1, 0.3), atol=0.01)


def test_the_turntable_starts_from_the_front_and_hides_what_lies_behind():
    labels = (
        ball(SHAPE, (10, 32, 30), 6) + 2 * ball(SHAPE, (10, 8, 30), 4) + 3 * ball(SHAPE, (10, 20, 8), 4)
    ).astype(np.uint8)
    frames = turntable.render(labels, (1, 1, 1), ["red", "#00ff00", "blue"])
    assert where(frames[0], 0)[1].mean() < 0.5 < where(frames[0], 2)[1].mean()
    assert not where(frames[0], 1)[0].size and where(frames[turntable.FRAMES // 2], 1)[0].size
    assert turntable.render(0 * labels, (1, 1, 1), ["red"]) == []
