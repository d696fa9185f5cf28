from dataclasses import replace

import numpy as np
import pytest

from nnseg_ext.atlas.atlas import Atlas
from nnseg_ext.atlas.build import AtlasCase, build_atlas
from nnseg_ext.atlas.organs import find_organs
from nnseg_ext.data.phantoms import NAMES, make_phantom
from nnseg_ext.geometry.frame import Frame

ORGANS = [label for name, label in NAMES.classes.items() if name != "bowel"]
KIDNEY = NAMES.classes["kidney_left"]


def patient(seed):
    _, labels = make_phantom(seed, spacing=6)
    classes, frame = NAMES.encode(labels.voxels, "phantom"), Frame.of(labels.grid)
    return classes, frame, find_organs(classes, frame, ORGANS)


@pytest.fixture(scope="module")
def examples():
    return [AtlasCase(organs, organs, trusted=True) for *_, organs in map(patient, range(5))]


@pytest.fixture(scope="module")
def atlas(examples):
    return build_atlas(examples, spacing=6, slack=6)


def test_regions_hold_unseen_organs_and_little_else(atlas):
    classes, frame, organs = patient(20)
    placements = atlas.place(organs)
    assert min(atlas.coverage(placements, frame, classes).values()) > 0.995
    assert atlas.maps[KIDNEY].region(frame, placements[KIDNEY]).mask.sum() < 5 * np.sum(classes == KIDNEY)


def test_probability_is_the_share_of_patients(atlas):
    kidney = atlas.maps[KIDNEY]
    assert np.allclose(np.unique(kidney.probability), np.arange(6) / 5)
    assert kidney.probability.sum() * kidney.spacing**3 == pytest.approx(kidney.volume, rel=0.2)


def test_the_atlas_follows_the_anatomy_into_a_longer_scan(atlas):
    classes, frame, _ = patient(20)
    longer = np.pad(classes, ((80, 5), (0, 0), (9, 0)))
    frame = Frame(longer.shape, frame.scan_spacing, tuple(slice(0, n) for n in longer.shape), longer.shape)
    assert (
        min(atlas.coverage(atlas.place(find_organs(longer, frame, ORGANS)), frame, longer).values()) > 0.995
    )


@pytest.mark.parametrize("fault", ["missing", "elsewhere", "a speck"])
def test_neighbours_place_an_organ_that_the_locator_got_wrong(atlas, fault):
    classes, frame, organs = patient(21)
    kidney = organs.pop(KIDNEY)
    if fault == "elsewhere":
        organs[KIDNEY] = replace(kidney, origin=kidney.origin + np.array([0, 0, 130]))
    if fault == "a speck":
        organs[KIDNEY] = replace(kidney, mask=np.ones((1, 1, 1), bool))
    placements = atlas.place(organs)
    assert np.linalg.norm(placements[KIDNEY].centre - kidney.centre) < 20
    assert [label for label, placement in placements.items() if placement.uncertainty] == [KIDNEY]
    assert atlas.coverage(placements, frame, classes)[KIDNEY] > 0.995


def test_an_organ_out_of_view_has_no_region_and_an_empty_scan_no_placement(atlas):
    _, frame, organs = patient(20)
    far = replace(atlas.place(organs)[KIDNEY], centre=np.array([-500, 100, 100]))
    assert atlas.maps[KIDNEY].region(frame, far) is None
    assert atlas.place({}) == {}


def test_the_margin_grows_with_the_locators_error(examples, atlas):
    shift = np.array([0, 18, 0])
    off = [
        replace(e, located={k: replace(o, origin=o.origin + shift) for k, o in e.organs.items()})
        for e in examples
    ]
    assert build_atlas(off, spacing=6, slack=6).maps[KIDNEY].margin >= atlas.maps[KIDNEY].margin + 10


def test_a_wild_pseudo_label_gets_no_vote(examples, atlas):
    wild = replace(examples[0].organs[KIDNEY], mask=np.ones((30, 30, 30), bool))
    voted = build_atlas([*examples, AtlasCase({KIDNEY: wild}, {}, trusted=False)], spacing=6, slack=6)
    assert np.array_equal(voted.maps[KIDNEY].probability, atlas.maps[KIDNEY].probability)


def test_pseudo_labels_alone_get_a_wider_margin(examples, atlas):
    guessed = [replace(each, trusted=False) for each in examples]
    alone, helped = (
        build_atlas(voters, spacing=6, slack=6).maps[KIDNEY].margin
        for voters in (guessed, [examples[0], *guessed[1:]])
    )
    assert alone > helped == atlas.maps[KIDNEY].margin


def test_one_case_is_enough(examples):
    classes, frame, organs = patient(20)
    single = build_atlas(examples[:1], spacing=6, slack=6)
    assert min(single.coverage(single.place(organs), frame, classes).values()) > 0.99


def test_it_is_the_same_after_saving(atlas, tmp_path):
    atlas.save(tmp_path / "atlas.safetensors")
    loaded = Atlas.load(tmp_path / "atlas.safetensors")
    assert np.array_equal(loaded.layout.offsets, atlas.layout.offsets)
    assert np.array_equal(loaded.layout.deviations, atlas.layout.deviations)
    for label, organ in atlas.maps.items():
        assert np.array_equal(loaded.maps[label].probability, organ.probability)
        assert (loaded.maps[label].margin, loaded.maps[label].spacing) == (organ.margin, organ.spacing)
