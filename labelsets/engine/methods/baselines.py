"""The thesis' three baselines, and the marginal loss."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.batch import Batch
from ..models.base import Assignment
from .base import Method


class Baseline(Method):
    """Baseline 1: one softmax, in which unlabeled objects are background. With all labels it is the upper bound."""

    supports_cuda_graphs = True


class Marginal(Method):
    """An unlabeled region is background or any of the missing classes."""

    supports_cuda_graphs = True

    def compute_class_loss(self, batch: Batch, assignment: Assignment, logits: Tensor) -> Tensor:
        cross_entropy = super().compute_class_loss(batch, assignment, logits)
        return torch.where(assignment.is_background, compute_marginal_loss(logits, batch.annotated), cross_entropy)


class Mhc(Marginal):
    """Baseline 3 (Algorithm 6), multi-head classification: a classifier and a regressor for each label set.

    A head has no logits for other classes, so the marginal loss equals cross-entropy unless an image's C⁺ is smaller
    than its label set.
    """

    head_per_label_set = True


class Separate(Mhc):
    """Baseline 2: a single-head model for each label set. `Detector` merges their detections."""

    model_per_label_set = True


def compute_marginal_loss(logits: Tensor, annotated: Tensor) -> Tensor:
    """Return −log(p_background + Σ p over C⁻), for `logits` [B, R, C + 1] and C⁺ [B, C]."""
    return logits.logsumexp(-1) - logits.masked_fill(F.pad(annotated, (0, 1))[:, None], -torch.inf).logsumexp(-1)
