import math

import pytest
import torch
from nnunetv2.training.loss.compound_losses import DC_and_CE_loss
from torch import nn

from nnseg_ext.training.losses import segmentation_loss
from nnseg_ext.training.methods import Batch, Method, PseudoLabelled

CLASSES = IGNORE = 4


def example(patches=2, with_ignored=False):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(patches, CLASSES, 4, 6, 8, generator=generator, requires_grad=True)
    return logits, torch.randint(CLASSES + with_ignored, (patches, 4, 6, 8), generator=generator)


def dice_loss(logits, labels):
    probabilities = logits.softmax(dim=1)
    scores = [
        2 * probabilities[:, k][labels == k].sum() / (probabilities[:, k].sum() + (labels == k).sum())
        for k in range(1, CLASSES)
    ]
    return 1 - sum(scores) / len(scores)


def supervised_loss(logits, labels):
    return 0.3 * nn.functional.cross_entropy(logits, labels) + 0.7 * dice_loss(logits, labels)


def test_supervised_loss_is_equations_3_and_4():
    logits, labels = example()
    loss = Method(0.3).loss(lambda images: images, Batch(logits, labels, 2))
    torch.testing.assert_close(loss, supervised_loss(logits, labels))


def test_student_loss_is_equation_6():
    logits, labels = example(patches=3)
    loss = PseudoLabelled(0.3, 0.1, 1, 0).loss(lambda images: images, Batch(logits, labels, 2))
    torch.testing.assert_close(
        loss, supervised_loss(logits[:2], labels[:2]) + dice_loss(logits[2:], labels[2:])
    )


@pytest.mark.parametrize(("progress", "taught", "own"), [(0, 1, 0.1 * math.exp(-5)), (1, 0, 0.1)])
def test_pseudo_labels_hand_over_to_entropy_minimisation(progress, taught, own):
    logits, labels = example(patches=3)
    loss = PseudoLabelled(0.3, 0.1, 1, 1).loss(
        lambda images: images, Batch(logits, labels, 2, None, progress)
    )
    entropy = torch.distributions.Categorical(logits=logits[2].movedim(0, -1)).entropy().mean()
    unsupervised = taught * dice_loss(logits[2:], labels[2:]) + own * entropy / math.log(CLASSES)
    torch.testing.assert_close(loss, supervised_loss(logits[:2], labels[:2]) + unsupervised)


def test_cross_entropy_on_pseudo_labels_pushes_back_a_structure_that_they_lack():
    def push(pseudo_ce_weight):
        logits, labels = torch.zeros(2, CLASSES, 8, 8, requires_grad=True), torch.zeros(2, 8, 8)
        method = PseudoLabelled(0.3, 0.1, 1, 0, pseudo_ce_weight)
        method.loss(lambda images: images, Batch(logits, labels, 1)).backward()
        return logits.grad[1, 1].sum()

    assert push(0) < 1e-6 and push(0.3) > 0.05


def test_loss_with_ignored_voxels_is_nnunets():
    logits, labels = example(with_ignored=True)
    dice = {"batch_dice": True, "smooth": 1e-5, "do_bg": False, "ddp": False}
    theirs = DC_and_CE_loss(dice, {}, weight_ce=0.3, weight_dice=0.7, ignore_label=IGNORE)
    # nnU-Net leaves out the constant of 1 - Dice.
    torch.testing.assert_close(segmentation_loss(logits, labels, 0.3), theirs(logits, labels[:, None]) + 0.7)


@pytest.mark.parametrize(("method", "labelled"), [(Method(0.3), 2), (PseudoLabelled(0.3, 0.1, 1, 0), 1)])
def test_ignored_voxels_give_no_gradient(method, labelled):
    logits, labels = example(with_ignored=True)
    method.loss(lambda images: images, Batch(logits, labels, labelled)).backward()
    assert torch.equal(logits.grad.abs().sum(dim=1) == 0, labels == IGNORE)


def test_a_structure_that_was_not_annotated_may_be_predicted_for_free():
    logits, labels = example()
    labels[0][labels[0] == 2] = 0
    undrawn, swapped = torch.tensor([[False, False, True, False], [False] * 4]), logits.detach().clone()
    undrawn = undrawn.view(2, 4, *[1] * (logits.ndim - 2)).expand(logits.shape)
    swapped[0] = swapped[0][[2, 1, 0, 3]]

    def loss(values, undrawn):
        return Method(0.3).loss(lambda images: [images], Batch(values, labels, 2, undrawn))

    torch.testing.assert_close(loss(swapped, undrawn), loss(logits, undrawn))
    assert not torch.isclose(loss(swapped, None), loss(logits, None))
    torch.testing.assert_close(loss(logits, undrawn & False), loss(logits, None))


def test_a_patch_with_nothing_annotated_gives_no_loss():
    logits, labels = example()
    loss = segmentation_loss(logits, torch.full_like(labels, IGNORE), 0.3)
    loss.backward()
    assert loss == 0 and not logits.grad.any()


def test_the_loss_stays_exact_on_a_full_size_patch():
    logits, labels = torch.zeros(1, CLASSES, 128, 128, 128), torch.ones(1, 128, 128, 128, dtype=torch.long)
    logits[:, 1] = 3
    assert segmentation_loss(logits, labels, 0.3).item() == pytest.approx(
        supervised_loss(logits.double(), labels).item(), abs=1e-3
    )


def test_each_coarser_scale_counts_half():
    logits, labels = example()
    coarse = logits[..., ::2, ::2]
    expected = (supervised_loss(logits, labels) + supervised_loss(coarse, labels[..., 1::2, 1::2]) / 2) / 1.5
    torch.testing.assert_close(segmentation_loss([logits, coarse], labels, 0.3), expected)
