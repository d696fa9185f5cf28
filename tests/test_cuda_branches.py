"""The code that only a GPU reaches, on the stand-in."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from cuda_stand_in import CUDA, stand_in
from support import CPU, ModelledHardware, make_trainer, planned, stored

from nnseg_ext.errors import InputError, MemoryShortError
from nnseg_ext.inference.predict import predict
from nnseg_ext.inference.window import SlidingWindow
from nnseg_ext.networks import devices
from nnseg_ext.training import pool
from nnseg_ext.training.timing import LocalHardware


def started(fold, configuration, device=CUDA, **recipe):
    trainer = make_trainer(fold, configuration, device=device)
    trainer.recipe = trainer.recipe.model_copy(update=recipe)
    trainer.initialize()
    return trainer, trainer.training_patches()


def test_the_stand_in_is_as_strict_as_a_gpu():
    with stand_in() as gpu:
        own = torch.ones(3, device=CUDA) * 2
        with pytest.raises(RuntimeError, match="same device"):
            own + torch.ones(3)
        with pytest.raises(TypeError, match="numpy"):
            own[1:].numpy()
        assert own.device == CUDA and own.cpu().numpy().sum() == own.sum().item() and gpu.waits == 2


@pytest.mark.parametrize("configuration", ["2d", "3d_iso", "expert_liver"])
@pytest.mark.parametrize("room", [0, 2**30], ids=["streamed", "held"])
def test_a_step_stays_on_the_device_and_never_waits_for_it(copy, monkeypatch, configuration, room):
    monkeypatch.setattr(pool, "_room", lambda *_: room)
    with stand_in() as gpu:
        trainer, patches = started(copy, configuration)
        trainer.step(patches, 0)
        batch, waits = patches.batch(1), gpu.waits
        trainer.step(only(batch), 1)
        assert gpu.waits == waits and gpu.operations > 100
        assert batch.images.device == CUDA and patches.labelled.streams == (not room)


def only(batch):
    return type("Fixed", (), {"batch": staticmethod(lambda _: batch)})


@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
def test_a_first_step_that_overflows_moves_nothing_and_training_goes_on(copy, optimizer):
    with stand_in():
        trainer, patches = started(copy, "3d_iso", optimizer=optimizer)
        before, batch = [own.clone() for own in trainer.network.parameters()], patches.batch(0)
        trainer.epoch.losses.append(trainer.step(only(replace(batch, images=batch.images * 1e9)), 0))
        assert not trainer.epoch.losses[0].isfinite()
        assert all(map(torch.equal, before, trainer.network.parameters()))
        trainer.grad_scaler.update(16.0)
        trainer.epoch.losses.append(trainer.step(patches, 1))
        trainer._end_epoch(None)
        assert math.isfinite(trainer.logger.get_value("train_losses", -1))
        assert not all(map(torch.equal, before, trainer.network.parameters()))


def test_a_checkpoint_from_a_processor_goes_on_with_its_state_in_the_weights_layout(copy):
    with stand_in():
        trainer = make_trainer(copy, "3d_iso", device=CUDA)
        trainer.load_checkpoint(str(copy.networks["3d_iso"].checkpoint()))
        states = [
            (w, own) for w, state in trainer.optimizer.state.items() for own in state.values() if own.ndim > 1
        ]
        assert states and all(own.stride() == w.stride() and own.device == CUDA for w, own in states)


def test_prediction_agrees_with_the_processors_and_holds_one_expert_at_a_time(
    learned, labelled_cohort, tmp_path, monkeypatch
):
    (exact,) = predict(learned, labelled_cohort.test_images, tmp_path / "cpu", exact=True, device="cpu")
    windows, held, run = set(), [], SlidingWindow._run

    def watched(window, tiles, flip):
        windows.add(window)
        held.append(sum(next(each.networks[0].parameters()).device == CUDA for each in windows))
        return run(window, tiles, flip)

    monkeypatch.setattr(SlidingWindow, "_run", watched)
    with stand_in():
        (found,) = predict(
            learned, labelled_cohort.test_images, tmp_path / "cuda", ["liver", "kidney_left"], device="cuda"
        )
    expected = stored(exact) * np.isin(stored(exact), (3, 6))
    assert np.sum(stored(found) != expected) < 0.02 * np.count_nonzero(expected)
    assert len(windows) == 3 and max(held) == 2


def test_exact_prediction_uses_no_tf32():
    seen = []
    window = SlidingWindow(
        [lambda x: seen.append(torch.backends.cudnn.allow_tf32) or x], (8, 8, 8), CPU, exact=True
    )
    window.logits(torch.zeros(2, 8, 8, 8), (slice(0, 8),) * 3)
    assert seen == [False] and torch.backends.cudnn.allow_tf32


def test_the_trial_takes_real_steps_on_either_device(tiny):
    small = tiny.plans.configurations["3d_iso"]
    with stand_in() as gpu:
        hardware = LocalHardware(CUDA)
        assert hardware.speed(small, 1, 10, marginal=True).step > 0 and gpu.operations > 1000
    assert (hardware.name, hardware.memory_gb) == ("a stand-in, float16", 8)
    own = LocalHardware(CPU)
    assert own.speed(small, 1, 10) is own.speed(small, 1, 10) and not own.is_gpu
    with pytest.raises(MemoryShortError, match="smaller patch"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalHardware, "_try", lambda *_: torch.empty(2**60, dtype=torch.uint8))
        own.speed(small, 1, 11)


def test_a_size_that_does_not_fit_leaves_the_one_before(tmp_path, labelled_cohort):
    class Small(ModelledHardware):
        def speed(self, configuration, *arguments):
            if configuration.width > 8:
                raise MemoryShortError("too large")
            return super().speed(configuration, *arguments)

    fold = planned(tmp_path, labelled_cohort.sources, ["spacing=10", "atlas=false"], hardware=Small())
    assert fold.plans.configurations["3d_iso"].width == 8


def test_a_gpu_that_torch_cannot_use_gets_a_clear_error_and_an_apple_one_is_passed_over(monkeypatch):
    monkeypatch.setattr(devices, "_fault", lambda _: "no kernel image")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert devices.choose_device() == CPU
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(InputError, match=r"no kernel image.*--device cpu"):
        devices.choose_device()
