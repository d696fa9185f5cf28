"""The losses of An et al. (2025), on annotated voxels only.

    supervised   = a * CE + (1 - a) * Dice     (their equations 3 and 4, with a = 0.3)
    unsupervised = Dice                        (equation 5)

Dice is nnU-Net's: 1 minus the mean, over the structures, of 2 |P G| / (|P| + |G|) across the batch.
With K outputs, the label K marks a voxel that was not annotated.
"""

import torch
from torch import distributed

SMOOTHING = 1e-5

Logits = torch.Tensor | list[torch.Tensor]
"""(batch, class, ...), or with deep supervision one of those for each scale, finest first."""


def segmentation_loss(logits: Logits, labels: torch.Tensor, ce_weight: float) -> torch.Tensor:
    """`labels` is (batch, ...) at the finest scale. Each coarser scale counts half as much."""
    scales = logits if isinstance(logits, list) else [logits]
    weights = [0.5**level for level in range(len(scales))]
    terms = [_one_scale(scale, _thin(labels, scale.shape[2:]), ce_weight) for scale in scales]
    return torch.stack([weight * term for weight, term in zip(weights, terms, strict=True)]).sum() / sum(
        weights
    )


def _thin(labels: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    strides = [fine // coarse for fine, coarse in zip(labels.shape[1:], shape, strict=True)]
    return labels[(slice(None), *(slice(stride // 2, None, stride) for stride in strides))]


def _one_scale(logits: torch.Tensor, labels: torch.Tensor, ce_weight: float) -> torch.Tensor:
    classes = logits.shape[1]
    log_probabilities = logits.flatten(2).float().log_softmax(dim=1)
    labels = labels.flatten(1).long()
    annotated = (labels != classes).float()
    log_correct = log_probabilities.gather(1, labels.clamp(max=classes - 1)[:, None])[:, 0]

    # The extra bin takes the ignored voxels.
    bins, flat = log_correct.new_zeros(classes + 1), labels.flatten()
    sums = [
        bins.index_add(0, flat, log_correct.exp().flatten())[:classes],
        (log_probabilities.exp() @ annotated[:, :, None]).sum(dim=(0, 2)),
        torch.bincount(flat, minlength=classes + 1)[:classes].float(),
        (log_correct * annotated).sum().expand(classes),
    ]
    both, predicted, reference, log_likelihood = _over_all_processes(torch.stack(sums))
    dice = 1 - ((2 * both + SMOOTHING) / (predicted + reference + SMOOTHING))[1:].mean()
    cross_entropy = -log_likelihood[0] / reference.sum().clamp(min=1)
    return ce_weight * cross_entropy + (1 - ce_weight) * dice


def _over_all_processes(sums: torch.Tensor) -> torch.Tensor:
    """Add up across GPUs. Gradients are scaled so that their average is that of the joined batch."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return sums
    total = sums.detach().clone()
    distributed.all_reduce(total)
    return total + (sums - sums.detach()) * distributed.get_world_size()
