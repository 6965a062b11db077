"""Let the model correct the candidate masks in boxes, which are often wrong."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.semantic import OUTPUT_STRIDE, SemanticBatch
from ...models.ops.boxes import gather_per_image
from ...models.ops.crf import Affinities, compute_affinities, run_mean_field
from .boxsup import paste_box_masks

RAMP_START, RAMP_END = 0.1, 0.3  # the fractions of training between which the model's weight rises from 0 to 1
GCE_EXPONENT = 0.7  # the q of generalized cross-entropy
PROJECTION_WEIGHT = 0.2
DILATIONS, CRF_ITERATIONS = (1, 2, 4), 2  # in output pixels


def compute_ramp_weight(progress: float) -> float:
    return min(1, max(0, (progress - RAMP_START) / (RAMP_END - RAMP_START)))


def compute_output_affinities(images: Tensor) -> Affinities:
    """Return the affinities between the mean colors of the output pixels."""
    return compute_affinities(F.avg_pool2d(images.permute(0, 3, 1, 2).float(), OUTPUT_STRIDE).contiguous(), DILATIONS)


def compute_refinement_losses(
    batch: SemanticBatch, log_p: Tensor, log_labels: Tensor, annotated: Tensor, ramp_weight: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return a confidence weight for each label whose log-probability is in `log_labels` [B, h, w], and the losses."""
    targets, is_box_only = batch.targets, batch.is_box_only[..., None, None]
    box_masks = paste_box_masks(torch.ones_like(is_box_only), targets.boxes / OUTPUT_STRIDE, *log_p.shape[2:])
    box_masks &= is_box_only
    is_estimated = box_masks.any(1) & (batch.labels == log_p.shape[1] - 1)
    soft_labels = predict_soft_labels(log_p, batch.images, box_masks, targets.labels, annotated)
    losses = {
        "self_loss": -ramp_weight * ((soft_labels * log_p).sum(1) * batch.weights * is_estimated).sum((1, 2)),
        # Without this loss, down-weighting the candidate masks greatly reduces accuracy.
        "projection_loss": PROJECTION_WEIGHT * compute_projection_loss(log_p, box_masks, targets.labels),
    }
    return torch.where(is_estimated, (GCE_EXPONENT * ramp_weight * log_labels.detach()).exp(), 1), losses


@torch.no_grad()
def predict_soft_labels(log_p: Tensor, images: Tensor, box_masks: Tensor, labels: Tensor, annotated: Tensor) -> Tensor:
    """Return the model's probabilities [B, C + 1, h, w] after a CRF, with each class in C⁺ restricted to its boxes."""
    one_hot = labels[..., None] == torch.arange(log_p.shape[1], device=log_p.device)
    is_allowed = torch.einsum("bgc,bghw->bchw", one_hot.float(), box_masks.float()) > 0
    is_allowed |= F.pad(~annotated, (0, 1), value=True)[..., None, None]
    logits = log_p.masked_fill(~is_allowed, -1e4).contiguous()
    return run_mean_field(logits, compute_output_affinities(images), CRF_ITERATIONS)


def compute_projection_loss(log_p: Tensor, box_masks: Tensor, labels: Tensor) -> Tensor:
    """Each box in `box_masks` [B, G, h, w] is tight, so its class must be probable in each of its rows and columns."""
    log_boxes = gather_per_image(log_p, labels).masked_fill(~box_masks, -100)

    def compute_axis_loss(axis: int) -> Tensor:
        crosses_box = box_masks.any(axis)
        return -(log_boxes.amax(axis) * crosses_box).sum(2) / crosses_box.sum(2).clamp(min=1)

    return (compute_axis_loss(2) + compute_axis_loss(3)).sum(1) / box_masks.flatten(2).any(2).sum(1).clamp(min=1)
