from dataclasses import replace

import numpy as np
import pytest
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from scipy import ndimage, stats
from support import CPU

from nnseg_ext.training import augment, distort, pool
from nnseg_ext.training.patches import Focus, Patches
from nnseg_ext.training.pool import Pool


def make(fold, configuration, cases, **recipe):
    store = fold.store(configuration)
    recipe = fold.plans.recipes[configuration].model_copy(update=recipe)
    return Patches(
        Pool(cases, store.load, CPU), None, store.patch, 0, 6, store.ignore, recipe, 0, torch.device("cpu")
    )


def test_the_teacher_sees_annotated_slices_only(untrained):
    sparse = make(untrained, "2d", ["phantom02", "phantom03"])
    for step in range(10):
        assert (sparse.batch(step).labels != sparse.ignore).flatten(1).any(dim=1).all()


def test_a_batch_depends_on_the_step_alone_and_not_on_the_cache(untrained, monkeypatch):
    first = make(untrained, "3d_iso", ["phantom00", "phantom01"])
    expected = [first.batch(step) for step in range(3)]
    monkeypatch.setattr(pool, "HOST_BYTES", 0)
    again = make(untrained, "3d_iso", ["phantom00", "phantom01"]).batch(2)
    assert torch.equal(again.images, expected[2].images) and torch.equal(again.labels, expected[2].labels)
    assert not torch.equal(again.images, expected[1].images)


def test_processes_share_out_one_batch(untrained):
    joined = make(untrained, "3d_iso", ["phantom00"])
    joined = replace(joined, others=Pool(["phantom01"], joined.labelled.load, CPU))
    part = replace(joined, rank=1, processes=2).batch(0)
    assert torch.equal(part.images, joined.batch(0).images[1::2])
    assert (joined.batch(0).labelled, part.labelled) == (3, 1)


def test_an_expert_gets_two_classes_around_its_organ(untrained):
    label = untrained.dataset.names.classes["gallbladder"]
    plain = make(untrained, "3d_iso", ["phantom00"], augment=False, distort=False, foreground_share=1)
    labels = replace(plain, focus=Focus(label, lambda case: None)).batch(0).labels
    assert labels.unique().tolist() == [0, 1]
    assert (labels == 1).flatten(1).any(dim=1).all()


def test_strong_deformation_moves_the_labels_further(untrained):
    def moved(distort):
        usual, other = (make(untrained, "3d_iso", ["phantom00"], distort=each) for each in (True, distort))
        return sum((usual.batch(step).labels != other.batch(step).labels).sum() for step in range(3))

    assert moved(True) == 0 < moved("strong")
    usual, strong = (distort.random_shape(np.random.default_rng(0), 3, 3, None, each)[1] for each in (0, 1))
    assert strong.std() > 1.3 * usual.std()


def test_the_intensity_curve_is_one_continuous_function_of_the_value():
    ramp = torch.linspace(-6, 6, 1200).expand(2, 3, -1)
    bent = distort.remap_intensities(ramp, np.random.default_rng(0))
    assert torch.equal(bent[:, 0], bent[:, 2]) and not torch.equal(bent[0], bent[1])
    assert bent.diff().abs().max() < 0.05 < (bent - ramp).abs().max()


def test_only_annotated_structures_are_shifted_each_by_its_own_amount():
    labels = torch.arange(4, dtype=torch.uint8).repeat_interleave(20).expand(4, -1)
    shifted = distort.shift_structures(torch.zeros(1, 4, 80), labels, 3, np.random.default_rng(2))
    background, first, second, ignored = shifted[0, 0, 10::20].tolist()
    assert background == ignored == 0 and len({0, first, second}) == 3


@pytest.mark.parametrize("drawn", [(4, 4, slice(None)), (4,)], ids=["stroke", "slice"])
def test_no_shift_shows_where_a_person_drew(drawn):
    labels = torch.full((9, 9, 9), 2, dtype=torch.uint8)
    labels[drawn] = 1
    shifted, whole = (
        distort.shift_structures(torch.zeros(1, 9, 9, 9), each, 2, np.random.default_rng(2))
        for each in (labels, labels.clamp(max=1))
    )
    assert whole.all() and not shifted[0][drawn].any() and shifted.abs().max() < 0.03 * whole.abs().max()


@pytest.mark.parametrize("dimensions", [2, 3])
def test_warp_is_scipys_and_moves_labels_with_the_image(dimensions):
    random = np.random.default_rng(0)
    matrix = next(
        m
        for m in (augment.random_warp(random, dimensions, dimensions, 30) for _ in range(99))
        if m is not None and m[0, 1]
    )
    image, patch = random.random((30, 34, 38)[:dimensions], np.float32), [10, 12, 14][:dimensions]
    labels = (image * 5).astype(np.uint8)
    warped, moved = augment.warp(torch.from_numpy(image)[None], torch.from_numpy(labels), matrix, patch)
    offset = (np.array(image.shape) - 1) / 2 - matrix @ (np.array(patch) - 1) / 2
    np.testing.assert_allclose(
        warped[0], ndimage.affine_transform(image, matrix, offset, patch, order=1), atol=1e-4
    )
    assert np.mean(moved.numpy() == ndimage.affine_transform(labels, matrix, offset, patch, order=0)) > 0.999


def test_augmentation_keeps_a_flat_patch_finite_and_leaves_its_source_alone():
    source, random = torch.ones(2, 8, 8, 8), np.random.default_rng(0)
    results = [augment.cut_out(augment.vary_intensities(source, random), random) for _ in range(100)]
    assert torch.stack(results).isfinite().all() and (source == 1).all()
    assert 30 < sum(bool((result == 0).any()) for result in results) < 70


@pytest.mark.parametrize(("dimensions", "degrees"), [(2, 180), (3, 30)])
def test_augmentation_has_the_distribution_of_nnunets_transforms(dimensions, degrees):
    """Compares how often, and how far, both move statistics that each transform leaves a mark on."""
    random, patch, shape = np.random.default_rng(0), [16] * dimensions, (40,) * dimensions
    image = torch.from_numpy(ndimage.gaussian_filter(random.normal(size=shape), 0.8)).float()[None]
    image = image / image.std() + 1
    labels = torch.zeros(shape, dtype=torch.int16)
    # A slab, as nnU-Net interpolates labels linearly, which rounds corners off, and we take the nearest.
    labels[..., 16:24] = 1
    middle = (slice(12, 28),) * dimensions
    stock = nnUNetTrainer.get_training_transforms(
        patch, np.radians([-degrees, degrees]).tolist(), None, (), False
    )

    def theirs():
        result = stock(image=image.clone(), segmentation=labels[None].clone())
        return result["image"], result["segmentation"][0]

    def ours():
        matrix = augment.random_warp(random, dimensions, dimensions, degrees)
        cut = (
            (image[0][middle][None], labels[middle])
            if matrix is None
            else augment.warp(image, labels, matrix, patch)
        )
        return augment.vary_intensities(cut[0], random), cut[1]

    def marks(values, drawn):
        roughness, skew = values.diff().std() / values.std(), stats.skew(values.flatten())
        figures = [values.mean(), values.std(), roughness, skew, drawn.sum(), (drawn * labels[middle]).sum()]
        return np.round(figures, 2)

    torch.manual_seed(0)
    np.random.seed(0)
    samples = [np.array([marks(*draw()) for _ in range(800)]) for draw in (ours, theirs)]
    assert stats.ks_2samp(*samples).statistic.max() < 0.09
    assert (samples[0].std(axis=0) > 0).all()
