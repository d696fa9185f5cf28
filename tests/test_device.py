"""On the best device that is present, against the CPU in float32. `make gpu` runs these."""

import numpy as np
import pytest
import torch
from support import CPU, make_trainer, stored, volume

from nnseg_ext.data.phantoms import NAMES
from nnseg_ext.data.volumes import read_scan
from nnseg_ext.evaluation.overlap import count_overlaps
from nnseg_ext.inference.folder import open_model
from nnseg_ext.inference.predict import predict
from nnseg_ext.inference.segmenter import Options
from nnseg_ext.networks.devices import choose_device
from nnseg_ext.training import pool


def test_it_learns_and_its_fast_prediction_agrees_with_the_exact_one(learned, labelled_cohort, tmp_path):
    (fast,) = predict(learned, labelled_cohort.test_images, tmp_path / "fast")
    (exact,) = predict(learned, labelled_cohort.test_images, tmp_path / "exact", exact=True, device="cpu")
    assert np.sum(stored(fast) != stored(exact)) < 0.01 * np.count_nonzero(stored(exact))
    maps = (NAMES.read_labels(file).voxels for file in (labelled_cohort.test_labels / fast.name, fast))
    assert count_overlaps(*maps, NAMES.ignore)[NAMES.classes["liver"]].dice > 0.8


def test_leaving_out_the_air_keeps_the_organs(learned, labelled_cohort):
    with open_model(learned) as model:
        segmenter = model.trained.segmenter("3d_iso", Options(choose_device()))
    tight = read_scan([next(labelled_cohort.test_images.iterdir())])
    wide = np.pad(tight.voxels, ((0, 0), (0, 0), (20, 20), (20, 20)), constant_values=-1000)
    prepared = segmenter.prepare(scan := volume(wide, tight.grid.spacing))
    assert prepared.image[0][prepared.patient_box()].numel() < prepared.image.numel() / 2
    expected, found = segmenter.label(tight).classes, segmenter.label(scan).classes
    assert np.sum(found[:, 20:-20, 20:-20] != expected) < 0.3 * np.count_nonzero(expected)
    assert np.count_nonzero(found) == np.count_nonzero(found[:, 20:-20, 20:-20])


def test_a_checkpoint_goes_on_without_the_device(copy, tmp_path):
    trainer = make_trainer(copy, "3d_iso", device=choose_device())
    trainer.initialize()
    trainer.step(trainer.training_patches(), 0)
    trainer.save_checkpoint(str(tmp_path / "checkpoint.pth"))
    (resumed := make_trainer(copy, "3d_iso")).restore(tmp_path / "checkpoint.pth")
    before = next(resumed.network.parameters()).clone()
    assert torch.equal(before, next(trainer.network.parameters()).cpu())
    assert resumed.step(resumed.training_patches(), 1).isfinite()
    assert not torch.equal(before, next(resumed.network.parameters()))


@pytest.mark.skipif(choose_device() == CPU, reason="there is no other device")
@pytest.mark.parametrize("room", [0, 2**30], ids=["streamed", "held"])
def test_its_patches_are_the_cpus(copy, monkeypatch, room):
    monkeypatch.setattr(pool, "_room", lambda *_: room)
    trainer, batches = make_trainer(copy, "3d_iso"), []
    trainer.recipe = trainer.recipe.model_copy(update={"augment": False})  # Each device draws its own noise.
    for trainer.device in (CPU, choose_device()):
        patches = trainer.training_patches()
        batches.append([patches.batch(step) for step in range(4)])
        assert bool(patches.labelled._held) == bool(room)
    for expected, found in zip(*batches, strict=True):
        assert found.images.device.type == trainer.device.type
        torch.testing.assert_close(found.images.cpu(), expected.images, atol=1e-2, rtol=0)
        assert (found.labels.cpu() == expected.labels).float().mean() > 0.999
