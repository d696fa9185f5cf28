"""The losses of An et al. (2025), on annotated voxels only.

    supervised   = a * CE + (1 - a) * Dice     (their equations 3 and 4, with a = 0.3)
    unsupervised = Dice                        (equation 5)

Dice is nnU-Net's: 1 minus the mean, over the structures, of 2 |P G| / (|P| + |G|) across the batch.
With K outputs, the label K marks a voxel that was not annotated.
"""

import math

import torch
from torch import distributed

SMOOTHING = 1e-5
# A logit whose probability is 0, without the NaN that minus infinity would bring.
IMPOSSIBLE = -1e4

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


def mean_entropy(logits: torch.Tensor) -> torch.Tensor:
    """Over that of an even guess."""
    log_probabilities = logits.float().log_softmax(dim=1)
    return mean_over_processes(-(log_probabilities.exp() * log_probabilities).sum(dim=1)) / math.log(
        logits.shape[1]
    )


def mean_over_processes(values: torch.Tensor) -> torch.Tensor:
    total, count = _over_all_processes(torch.stack([values.sum(), values.new_full((), values.numel())]))
    return total / count.clamp(min=1)


def hide_in_background(logits: Logits, undrawn: torch.Tensor | None) -> Logits:
    """Count the classes that nobody decided at a voxel as its background, so they get no loss.

    `undrawn` is (batch, class, ...). This is the marginal loss: their probability adds to the background's.
    """
    if undrawn is None:
        return logits
    if isinstance(logits, list):
        return [_hide(scale, undrawn) for scale in logits]
    return _hide(logits, undrawn)


def _hide(logits: torch.Tensor, undrawn: torch.Tensor) -> torch.Tensor:
    structures, hidden = logits[:, 1:].float(), _thin(undrawn[:, 1:], logits.shape[2:])
    pooled = torch.cat([logits[:, :1].float(), structures.masked_fill(~hidden, IMPOSSIBLE)], dim=1)
    return torch.cat(
        [pooled.logsumexp(dim=1, keepdim=True), structures.masked_fill(hidden, IMPOSSIBLE)], dim=1
    )


def _thin(labels: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    strides = [fine // coarse for fine, coarse in zip(labels.shape[-len(shape) :], shape, strict=True)]
    kept = [slice(stride // 2, None, stride) for stride in strides]
    return labels[(*[slice(None)] * (labels.ndim - len(kept)), *kept)]


def _one_scale(logits: torch.Tensor, labels: torch.Tensor, ce_weight: float) -> torch.Tensor:
    classes = logits.shape[1]
    log_probabilities = logits.float().log_softmax(dim=1)
    labels = labels.long()
    annotated = (labels != classes).float()
    log_correct = log_probabilities.gather(1, labels.clamp(max=classes - 1)[:, None])[:, 0]
    sums = [
        _sum_by_class(log_correct.exp(), labels, classes),
        (log_probabilities.exp().flatten(2) @ annotated.flatten(1)[:, :, None]).sum(dim=(0, 2)),
        _sum_by_class(annotated, labels, classes),
        _sum_by_class(log_correct, labels, classes),
    ]
    both, predicted, reference, log_likelihood = _over_all_processes(torch.stack(sums))
    dice = 1 - ((2 * both + SMOOTHING) / (predicted + reference + SMOOTHING))[1:].mean()
    cross_entropy = -log_likelihood.sum() / reference.sum().clamp(min=1)
    return ce_weight * cross_entropy + (1 - ce_weight) * dice


def _sum_by_class(values: torch.Tensor, labels: torch.Tensor, classes: int) -> torch.Tensor:
    """Row by row first: one running float32 sum over a whole batch would lose its last voxels."""
    # The extra bin takes the ignored voxels.
    rows = values.new_zeros(*labels.shape[:-1], classes + 1).scatter_add(-1, labels, values)
    return rows.flatten(0, -2).sum(dim=0)[:classes]


def _over_all_processes(sums: torch.Tensor) -> torch.Tensor:
    """Add up across GPUs. Gradients are scaled so that their average is that of the joined batch."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return sums
    total = sums.detach().clone()
    distributed.all_reduce(total)
    return total + (sums - sums.detach()) * distributed.get_world_size()
