"""Undrawn voxels are never taught as background, and whole labels get no question."""

from pathlib import Path

import numpy as np
import pytest

from nnseg_ext.data.case_table import CaseNote
from nnseg_ext.data.gaps import find_gap
from nnseg_ext.data.labels import Labels
from nnseg_ext.data.layers import laid_over
from nnseg_ext.data.names import Names
from nnseg_ext.data.phantoms import NAMES, make_phantom
from nnseg_ext.data.sparse import annotated_layers, drawn_slices, mark_unannotated
from nnseg_ext.data.volumes import Volume
from nnseg_ext.errors import InputError

_, PHANTOM = make_phantom(0)
CLASSES = NAMES.encode(PHANTOM.voxels, "phantom")
Z, Y, X = np.indices(CLASSES.shape)
SPLEEN = np.equal(CLASSES, NAMES.classes["spleen"])
MIDDLE = np.argwhere(SPLEEN).mean(axis=0).astype(int)
DRAWN = {
    "one coronal slice": np.equal(Y, MIDDLE[1]),
    "sagittal slices": X % 6 == 0,
    "axial and coronal slices": (Z % 8 == 0) | (Y % 8 == 0),
    "slices of each structure's own": (Z + 2 * SPLEEN) % 4 == 0,
    "one slice for each": np.where(SPLEEN, np.equal(Z, MIDDLE[0]), np.equal(Z, MIDDLE[0] + 2)),
    "every third slice beside whole ones": ~SPLEEN | (Z % 3 == 0),
    "one slice beside whole ones": ~SPLEEN | np.equal(Z, MIDDLE[0]),
    "one slice forgotten": ~SPLEEN | np.not_equal(Z, MIDDLE[0]),
}


def marked(classes, sparse, listed=None):
    mark_unannotated(
        labels := Labels(Volume(classes.copy(), PHANTOM.grid)), NAMES, Path("a.nii"), sparse, listed
    )
    return labels.volume.voxels


@pytest.mark.parametrize("sparse", [None, True])
@pytest.mark.parametrize("how", DRAWN)
def test_labels_that_are_not_on_common_axial_slices_get_a_question(how, sparse):
    with pytest.raises(InputError, match=r"a\.nii: .*\?"):
        marked(CLASSES * DRAWN[how], sparse)


@pytest.mark.parametrize("how", DRAWN)
def test_with_sparse_each_structure_is_decided_on_its_own_slices_and_nothing_false_is_taught(how):
    labels = Labels(Volume(CLASSES * DRAWN[how], PHANTOM.grid))
    annotation, notices = laid_over(annotated_layers(labels, NAMES, Path("a.nii"), True), NAMES)
    assert "on the slices that it is drawn on" in notices[0]
    for label in np.unique(labels.volume.voxels)[1:]:
        decided = annotation.decided(label)
        assert np.array_equal((annotation.codes == label)[decided], np.equal(CLASSES, label)[decided])
    assert np.count_nonzero(annotation.decided(NAMES.classes["spleen"]) & (CLASSES == 0)) > 1000


@pytest.mark.parametrize("how", DRAWN)
def test_each_answer_is_taken(how):
    drawn, ignored = CLASSES * DRAWN[how], np.where(DRAWN[how], CLASSES, NAMES.ignore).astype(np.uint8)
    assert np.array_equal(marked(drawn, False), drawn) and np.array_equal(marked(drawn, True, "all"), drawn)
    assert np.array_equal(marked(ignored, None), ignored)


def assert_no_question(classes, grid, ignore):
    for every in (1, 2, 3, 4, 6, 10, 20):
        kept = classes * (np.arange(len(classes)) % every == every // 2)[:, None, None]
        kept[~drawn_slices(kept, ignore)] = ignore
        assert find_gap(Labels(Volume(kept, grid)), ignore) is None
    assert find_gap(Labels(Volume(classes, grid)), ignore) is None


@pytest.mark.parametrize("spacing", [4, 8, 12])
def test_phantoms_on_common_axial_slices_get_none(spacing):
    for seed in range(3):
        _, labels = make_phantom(seed, spacing)
        assert_no_question(NAMES.encode(labels.voxels, "phantom"), labels.grid, NAMES.ignore)


@pytest.mark.parametrize("cohort", ["abdomen", "abdomen_mr", "heart", "hippocampus", "neck"])
def test_patients_on_common_axial_slices_get_none(real_data, cohort):
    names, files = (
        Names.parse({f"n{value}": value for value in range(1, 20)}),
        sorted(real_data.glob(f"{cohort}/labels/*.gz")),
    )
    assert files
    for file in files[:20]:
        labels = names.read_labels(file)
        assert_no_question(labels.voxels, labels.grid, names.ignore)


def test_an_overlapped_structure_is_judged_whole_and_gets_back_what_an_unannotated_one_took():
    names, classes = Names.parse(["outer", "inner"]), np.zeros(CLASSES.shape, np.uint8)
    box = (slice(10, 22), slice(10, 40), slice(10, 40))
    classes[box], classes[11:21, 10:40, 10:40] = 1, 2
    assert find_gap(Labels(Volume(classes, PHANTOM.grid)), names.ignore)
    labels = Labels(Volume(classes, PHANTOM.grid), overlapped={1: (box, classes[box] > 0)})
    assert find_gap(labels, names.ignore) is None
    assert (labels.with_note(CaseNote(not_annotated=["inner"]), names, Path()).volume.voxels[box] == 1).all()
