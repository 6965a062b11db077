"""The loss for each image's supervision level. Each function takes log-probabilities [B, C + 1, h, w]."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.semantic import SemanticBatch, SemanticCollator, SemanticDataset
from ...models.base import Model
from ...models.ops.crf import sum_neighbors
from ..base import TrainingContext, TrainingHook
from .boxsup import fill_boxes
from .candidates import generate_candidates
from .objectness import compute_objectness_prior
from .refinement import compute_output_affinities, compute_ramp_weight, compute_refinement_losses


class SemanticCriterion(TrainingHook[Model]):
    supports_cuda_graphs = True
    collator: SemanticCollator
    dataset: SemanticDataset

    def __init__(self, context: TrainingContext[Model]) -> None:
        super().__init__(context)
        self.config, self.is_marginal = context.config.semantic, context.config.method == "marginal"
        self.has_weak_labels = not self.dataset.is_densely_labeled.all()
        self.has_tags = bool(self.dataset.source.images.incomplete.any_per_row().any())
        self.ramp_weight = torch.zeros((), device=self.device)  # a tensor, so that a CUDA graph reads its updates

    def initialize_state(self) -> None:
        """Compute the candidates and the prior. Checkpoints store them, as the backbone that gave the prior changes."""
        if self.dataset.is_box_only.any():
            self.collator = replace(self.collator, candidates=generate_candidates(self.dataset, self.config.boxes))
        if self.has_weak_labels and self.config.prior:
            rows = np.flatnonzero(~self.dataset.is_densely_labeled)
            prior = compute_objectness_prior(self.context.runner, self.context.model.backbone, rows)
            self.collator = replace(self.collator, objectness=prior)

    def before_step(self, step: int) -> None:
        self.ramp_weight.fill_(compute_ramp_weight(step / self.context.sampler.step_count))

    def __call__(self, batch: SemanticBatch, logits: Tensor) -> dict[str, Tensor]:
        config, log_p, is_weak = self.config, logits.log_softmax(1), ~batch.is_densely_labeled
        annotated = batch.annotated | (not self.is_marginal)  # the baseline treats every class as annotated
        log_background = marginalize_classes(log_p, ~batch.annotated) if self.is_marginal else log_p[:, -1]
        labels = batch.labels if batch.candidates is None else fill_boxes(batch, log_p, log_background, config)
        log_labels, weights = gather_labels(log_p, log_background, labels), batch.weights
        losses: dict[str, Tensor] = {}
        if config.refine_boxes and batch.candidates is not None:
            confidence, losses = compute_refinement_losses(batch, log_p, log_labels, annotated, self.ramp_weight)
            weights = weights * confidence
        losses["pixel_loss"] = -(log_labels * weights).sum((1, 2))
        if self.has_weak_labels or self.has_tags:
            absent, is_tagged = ~batch.present & annotated, is_weak | (batch.present & ~batch.annotated).any(1)
            losses["image_loss"] = compute_image_level_loss(log_p, batch.valid_mask, batch.present, absent) * is_tagged
            if config.exclusion:
                loss = compute_exclusion_loss(log_p, batch.valid_mask, absent)
                losses["exclusion_loss"] = config.exclusion * loss * is_weak
        if batch.objectness is not None:
            loss = compute_objectness_loss(log_p, batch.valid_mask, batch.objectness)
            losses["objectness_loss"] = config.prior * loss * is_weak
        if config.affinity and (self.has_weak_labels or batch.candidates is not None):
            loss = compute_affinity_loss(log_p, batch.images, batch.valid_mask)
            losses["affinity_loss"] = config.affinity * loss * (is_weak | batch.is_box_only.any(1))
        return {name: (loss * batch.is_readable).mean() for name, loss in losses.items()}

    def state_dict(self) -> dict[str, Tensor]:
        tables = {"candidates": self.collator.candidates, "objectness": self.collator.objectness}
        return {name: torch.from_numpy(table) for name, table in tables.items() if table is not None}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        candidates, objectness = (
            state[name].numpy() if name in state else None for name in ("candidates", "objectness")
        )
        self.collator = replace(self.collator, candidates=candidates, objectness=objectness)


def marginalize_classes(log_p: Tensor, classes: Tensor) -> Tensor:
    """Return the log-probability [B, h, w] of the background or any of each image's `classes` [B, C]."""
    return log_p.masked_fill(~F.pad(classes, (0, 1), value=True)[..., None, None], -torch.inf).logsumexp(1)


def gather_labels(log_p: Tensor, log_background: Tensor, labels: Tensor) -> Tensor:
    """Return the log-probability [B, h, w] of each output pixel's label."""
    return torch.where(labels == log_p.shape[1] - 1, log_background, log_p.gather(1, labels[:, None])[:, 0])


def compute_image_level_loss(log_p: Tensor, valid_mask: Tensor, present: Tensor, absent: Tensor) -> Tensor:
    """Each present class, and the background, must be probable at some pixel, and each absent class at none."""
    maximum = log_p.masked_fill(~valid_mask[:, None], -100).flatten(2).max(2).values
    present, absent = F.pad(present, (0, 1), value=True), F.pad(absent, (0, 1))
    present_loss, absent_loss = -maximum * present, -torch.log(1 + 1e-6 - maximum.exp()) * absent
    return present_loss.sum(1) / present.sum(1) + absent_loss.sum(1) / absent.sum(1).clamp(min=1)


def compute_objectness_loss(log_p: Tensor, valid_mask: Tensor, prior: Tensor) -> Tensor:
    """Return the cross-entropy between the probability of any object and the `prior` [B, h, w]."""
    return -_compute_masked_mean(prior * log_p[:, :-1].logsumexp(1) + (1 - prior) * log_p[:, -1], valid_mask)


def compute_exclusion_loss(log_p: Tensor, valid_mask: Tensor, absent: Tensor) -> Tensor:
    """Penalize absent classes at every pixel. The image-level loss does so only at each one's maximum."""
    return -_compute_masked_mean(marginalize_classes(log_p, ~absent), valid_mask)


def compute_affinity_loss(log_p: Tensor, images: Tensor, valid_mask: Tensor) -> Tensor:
    """The gated CRF loss: the probability that two neighbors of similar color get different classes."""
    affinities, weights = compute_output_affinities(images), valid_mask[:, None].float()
    probabilities = (log_p.exp() * weights).contiguous()
    # The loss is quadratic and symmetric, so one factor is detached and the gradient doubled.
    agreement = (probabilities * sum_neighbors(probabilities.detach(), affinities)).sum((1, 2, 3))
    maximum = (weights * sum_neighbors(weights, affinities)).sum((1, 2, 3))
    return (maximum - 2 * agreement + agreement.detach()) / (2 * len(affinities) * valid_mask.sum((1, 2)).clamp(min=1))


def _compute_masked_mean(values: Tensor, valid_mask: Tensor) -> Tensor:
    return (values * valid_mask).sum((1, 2)) / valid_mask.sum((1, 2)).clamp(min=1)
