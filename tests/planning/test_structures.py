import numpy as np
import pytest
from support import ball, volume

from nnseg_ext.data.annotation import Annotation
from nnseg_ext.data.phantoms import NAMES, make_phantom
from nnseg_ext.planning.structures import judge, measure_shapes, mirrored_pairs


@pytest.mark.parametrize("every", [1, 4])
def test_organs_are_compact_and_the_bowel_is_not(every):
    cases = []
    for seed in range(3):
        _, labels = make_phantom(seed, spacing=6)
        classes = NAMES.encode(labels.voxels, "phantom")
        classes[np.arange(len(classes)) % every > 0] = NAMES.ignore
        cases.append(measure_shapes(Annotation.of(classes, NAMES.ignore), labels.grid))
    assert [name for name, label in NAMES.classes.items() if not judge(label, cases).compact] == ["bowel"]


def test_kidneys_are_sided_whatever_they_are_called_and_a_lesion_in_its_organ_is_not():
    labels = make_phantom(0, spacing=6)[1]
    classes, kidneys = (
        NAMES.encode(labels.voxels, "phantom"),
        [NAMES.classes[f"kidney_{side}"] for side in ("left", "right")],
    )
    classes[~np.isin(classes, [*kidneys, NAMES.classes["liver"], NAMES.classes["pancreas"]])] = 0
    assert mirrored_pairs([measure_shapes(Annotation.of(classes, NAMES.ignore), labels.grid)]) == set(kidneys)
    nested = ball((8, 40, 40), (4, 20, 19), 17).astype(np.uint8) + ball((8, 40, 40), (4, 20, 23), 10)
    assert not mirrored_pairs([measure_shapes(Annotation.of(nested, 3), volume(nested).grid)])


def test_a_lesion_that_wanders_is_not_compact():
    cases = []
    for y, x in ((12, 12), (28, 26), (14, 29)):
        classes = ball((8, 40, 40), (4, 20, 20), 17).astype(np.uint8)
        classes[ball(classes.shape, (4, y, x), 2)] = 2
        cases.append(measure_shapes(Annotation.of(classes, 3), volume(classes).grid))
    assert judge(1, cases).compact
    assert "no stable place" in judge(2, cases).reason
