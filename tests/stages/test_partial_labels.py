"""Each structure on slices of its own, in planes of its own, from the user's folders to the loss."""

import nibabel as nib
import numpy as np
import pytest
from support import ON_CPU, TINY, make_trainer, planned, save, stored

from nnseg_ext.data.names import Names
from nnseg_ext.data.phantoms import NAMES, write_cohort
from nnseg_ext.data.sources import Sources
from nnseg_ext.pipeline.train import train

ORGANS = {"liver": 1, "spleen": 2}


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    """The liver on every third axial slice, and the spleen on every third coronal one."""
    folder = tmp_path_factory.mktemp("partial")
    cohort = write_cohort(folder / "data", full=3, sparse=0, unlabelled=0, test=0, spacing=8)
    for file in cohort.sources.labels.iterdir():
        case, values, affine = file.name.split(".")[0], stored(file), nib.load(file).affine
        for name, axis in (("liver", 2), ("spleen", 1)):
            unseen = np.indices(values.shape)[axis] % 3 > 0
            for title, mask in ((name, (values == NAMES.structures[name][0]) & ~unseen), ("ignore", unseen)):
                save(folder / name / case / f"{title}.nii.gz", mask.astype(np.uint8), affine)
    sources = Sources(
        cohort.sources.images,
        [folder / name for name in ORGANS],
        Names.parse(ORGANS | {"ignore": 9}),
        sparse=False,
    )
    fold = planned(folder, sources, [*TINY, "spacing=8", "compact=liver"])
    train(501, folder / "model", engine=ON_CPU, workspace=fold.workspace)
    return fold


def test_the_data_set_knows_each_structures_own_slices(drawn):
    case = drawn.dataset.cases["phantom00"]
    labels = drawn.dataset.read_labels(case)
    annotation, background = drawn.dataset.annotation(case), ~np.isin(stored(case.label), (1, 2))
    for label, axis in ((1, 2), (2, 1)):
        expected = np.indices(background.shape)[axis] % 3 == 0
        assert np.array_equal(
            labels.grid.to_stored(annotation.decided(label))[background], expected[background]
        )
    assert set(np.unique(stored(case.label))) == set(
        np.unique(drawn.store("3d_iso").load(case.name).labels[:].clip(0, 3))
    )


@pytest.mark.parametrize("stage", ["2d", "3d_iso"])
def test_a_slice_drawn_for_one_organ_teaches_its_background_and_leaves_the_other_free(drawn, stage):
    patches = make_trainer(drawn, stage).patches(drawn.split.train)
    open_sets = set()
    for batch in map(patches.batch, range(10)):
        assert batch.labels.max() <= 3
        open_sets |= set(map(tuple, batch.undrawn.movedim(1, -1)[batch.labels == 0][:, 1:].tolist()))
    assert open_sets == {(False, False), (True, False), (False, True)}


def test_pseudo_labels_never_put_an_organ_where_it_was_ruled_out(drawn):
    case = drawn.split.train[0]
    truth = drawn.dataset.annotation(drawn.dataset.cases[case])
    completed = drawn.dataset.user_names.read_labels(drawn.pseudo_labels.files.file(case)).voxels
    for label in ORGANS.values():
        assert np.array_equal(
            (completed == label)[truth.decided(label)], (truth.codes == label)[truth.decided(label)]
        )
