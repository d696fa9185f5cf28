import math

import numpy as np
import pytest
import torch
from support import CPU, TINY, ball, make_trainer, planned
from torch import nn
from torch.nn import functional

from nnseg_ext.inference.segmenter import Segmenter
from nnseg_ext.networks import devices
from nnseg_ext.planning.preprocessing import Prepared
from nnseg_ext.stages.refiner import candidates
from nnseg_ext.training.comparators import CrossTeaching, EntropyMin, MeanTeacher
from nnseg_ext.training.losses import segmentation_loss
from nnseg_ext.training.methods import Batch

CLASSES = 3
WEIGHT_HALF_WAY = 0.1 * math.exp(-5 / 4)


@pytest.fixture
def batch(monkeypatch):
    monkeypatch.setattr(devices, "low_precision", lambda device: None)
    torch.manual_seed(0)
    return Batch(torch.randn(3, 1, 6, 6, 6), torch.randint(CLASSES, (3, 6, 6, 6)), 1, progress=0.5)


def network():
    return nn.Conv3d(1, CLASSES, 3, padding=1)


def supervised(logits, batch):
    return segmentation_loss(logits[:1], batch.labels[:1], 0.3)


def test_entropy_minimisation(batch):
    logits = network()(batch.images)
    entropy = torch.distributions.Categorical(logits=logits[1:].movedim(1, -1)).entropy().mean() / math.log(
        CLASSES
    )
    found = EntropyMin(0.3, 0.1).loss(lambda images: logits, batch)
    torch.testing.assert_close(found, supervised(logits, batch) + WEIGHT_HALF_WAY * entropy)


def test_mean_teacher_compares_softmaxes_under_clipped_noise(batch):
    student, teacher, seen = network(), network(), []
    teacher.register_forward_hook(lambda module, inputs, output: seen.extend([inputs[0], output]))
    found, logits = MeanTeacher(0.3, 100, student, teacher, 1000).loss(student, batch), student(batch.images)
    distance = functional.mse_loss(logits[1:].softmax(dim=1), seen[1].softmax(dim=1))
    torch.testing.assert_close(found, supervised(logits, batch) + 1000 * WEIGHT_HALF_WAY * distance)
    noise = seen[0] - batch.images[1:]
    assert noise.abs().max().item() == pytest.approx(0.2, abs=1e-5) and 0.085 < noise.std() < 0.105


def test_the_mean_teachers_weights_are_the_moving_average(batch):
    student, teacher, expected = network(), network(), 0
    method = MeanTeacher(0.3, 0.1, student, teacher, 150)
    for step in range(150):
        method.loss(student, Batch(batch.images, batch.labels, 1, progress=step / 150))
        student.bias.data.fill_(step)
        method.after_step()
        expected = step / 2 if step < 100 else 0.99 * expected + 0.01 * step
        assert teacher.bias[0].item() == pytest.approx(expected, rel=1e-4)


def dice_loss(logits, labels):
    found, drawn = logits.softmax(dim=1), functional.one_hot(labels, CLASSES).movedim(-1, 1)
    axes = (0, 2, 3, 4)
    return 1 - (2 * (found * drawn).sum(axes) / (found + drawn).sum(axes))[1:].mean()


@pytest.mark.parametrize(("cross_ce_weight", "term"), [(1, functional.cross_entropy), (0, dice_loss)])
def test_each_of_two_networks_learns_the_others_argmax(batch, cross_ce_weight, term):
    first, second = network(), network()
    a, b = first(batch.images), second(batch.images)
    crossed = term(a[1:], b[1:].argmax(dim=1)) + term(b[1:], a[1:].argmax(dim=1))
    found = CrossTeaching(0.3, 0.1, second, cross_ce_weight).loss(first, batch)
    torch.testing.assert_close(found, supervised(a, batch) + supervised(b, batch) + WEIGHT_HALF_WAY * crossed)


def test_both_networks_of_a_pair_start_apart_and_learn(copy):
    trainer = make_trainer(copy, "3d_iso", "nnUNetTrainerBidirectional")
    trainer.initialize()
    before = [next(each.parameters()).clone() for each in trainer.networks]
    trainer.run_training()
    assert not torch.equal(*before)
    assert not any(
        torch.equal(next(each.parameters()), old) for each, old in zip(trainer.networks, before, strict=True)
    )


def test_an_expert_without_transfer_owes_nothing_to_the_generalist(tmp_path, labelled_cohort):
    fold = planned(tmp_path, labelled_cohort.sources, [*TINY, "expert.start=random"])
    for stage in ("3d_locator", "expert_liver"):
        make_trainer(fold, stage).run_training()
    assert fold.networks["expert_liver"].is_current() and not fold.networks["3d_iso"].is_current()


def test_the_refiner_starts_from_the_generalist_and_sees_only_its_candidates(
    tmp_path, labelled_cohort, monkeypatch
):
    fold = planned(tmp_path, labelled_cohort.sources, [*TINY, "refine=true", "atlas=false"])
    make_trainer(fold, "3d_iso").run_training()
    trainer, name = make_trainer(fold, "3d_refine"), fold.split.train[0]
    trainer.initialize()
    trainer.stage.start_weights(trainer.network)
    torch.testing.assert_close(dict(trainer.network.state_dict()), dict(fold.networks["3d_iso"].weights()))

    case = trainer.store.load(name)
    monkeypatch.setattr(Segmenter, "classes", lambda _, prepared: ball(prepared.frame.shape, (5, 5, 5), 0))
    assert candidates(fold.networks["3d_iso"].segmenter(CPU), Prepared(None, case.frame)).sum() == 7**3
    seen = trainer.training_patches().labelled.case(name).labels[0].numpy() != trainer.store.ignore
    expected = case.labels[0] > 0
    expected[2:9, 2:9, 2:9] = True
    assert np.array_equal(seen, expected)
