"""The losses of Faster and Mask R-CNN, and the RoI hook through which a method drops some of them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...config import MaskConfig, ModelConfig
from ...data.batch import OBJECT, Batch
from ..base import Assignment, LossPolicy
from ..ops.boxes import compute_iou, decode_deltas, encode_deltas, gather_per_image, get_batch_indices
from ..ops.roi_align import FeaturePyramid
from ..ops.sampling import hash_uniform, match_boxes, sample_boxes
from .box_head import DELTA_WEIGHTS, BoxHead
from .mask_head import MaskHead
from .refiner import REFINER_DELTA_WEIGHTS, BoxRefiner
from .rpn import RPN, Proposals

POSITIVE_ANCHOR_IOU, NEGATIVE_ANCHOR_IOU, POSITIVE_ROI_IOU = 0.7, 0.3, 0.5
BOX_FILL_FRACTION = 0.7  # the typical fraction of its box that an object covers

_compute_bce = partial(F.binary_cross_entropy_with_logits, reduction="none")


@dataclass(kw_only=True)
class Rois(Assignment):
    """The RoIs that were sampled for training, positives first."""

    boxes: Tensor  # [B, R, 4]
    is_ground_truth: Tensor  # [B, R] positive, and not of a pseudo-label; regressing to those lowers the box accuracy
    objectness: Tensor  # [B, R]
    anchor_indices: Tensor  # [B, R] the anchor that produced the RoI, or -1 for a target's box


@dataclass
class BoxHeadOutputs:
    features: Tensor  # [B, R, D] of fc2
    logits: Tensor  # [B, R, C + 1] of each image's head
    all_logits: Tensor  # of all heads, for `box_head.compute_head_scores`
    box_head: BoxHead


class RoiLossPolicy(ABC):
    """A mixin for methods that drop the loss of some RoIs."""

    @abstractmethod
    def select_dropped_rois(self, batch: Batch, rois: Rois, outputs: BoxHeadOutputs) -> Tensor:
        """Return the RoIs [B, R] whose loss is dropped, together with that of the anchors that produced them."""


@torch.no_grad()
def sample_rois(proposals: Proposals, batch: Batch, config: ModelConfig) -> Rois:
    # The targets' boxes are candidates too, so that there are positives from the first step.
    targets, background_label = batch.targets, batch.annotated.shape[1]
    boxes = torch.cat([proposals.boxes, targets.boxes], 1)
    is_valid = torch.cat([proposals.is_valid, targets.roles == OBJECT], 1)
    matches = match_boxes(boxes, targets)
    is_positive = is_valid & (matches.iou >= POSITIVE_ROI_IOU)
    # Pseudo-labels have a separate quota, so that they do not displace ground truth, which is more informative.
    is_ground_truth = gather_per_image(targets.is_ground_truth, matches.target_indices)
    positives = [(is_positive & mask, config.positive_share) for mask in (is_ground_truth, ~is_ground_truth)]
    roi_count = min(config.sampled_rois, proposals.boxes.shape[1])
    sample = sample_boxes(positives, is_valid & ~is_positive & ~matches.is_ignored, roi_count, ~batch.seeds)
    target_indices, padding = gather_per_image(matches.target_indices, sample.indices), (0, targets.boxes.shape[1])
    return Rois(
        boxes=gather_per_image(boxes, sample.indices),
        labels=torch.where(sample.is_positive, gather_per_image(targets.labels, target_indices), background_label),
        target_indices=target_indices,
        is_positive=sample.is_positive,
        is_valid=sample.is_valid,
        is_ground_truth=sample.is_positive & gather_per_image(is_ground_truth, sample.indices),
        objectness=gather_per_image(F.pad(proposals.objectness, padding, value=1), sample.indices),
        anchor_indices=gather_per_image(F.pad(proposals.anchor_indices, padding, value=-1), sample.indices),
    )


def compute_detection_losses(
    rpn: RPN,
    refiner: BoxRefiner | None,
    box_head: BoxHead,
    pyramid: FeaturePyramid,
    batch: Batch,
    rois: Rois,
    policy: LossPolicy,
) -> dict[str, Tensor]:
    features, all_logits, deltas = box_head.forward_rois(pyramid, rois.boxes)
    logits, is_dropped = box_head.select_logits(all_logits, batch.heads), torch.zeros_like(rois.is_valid)
    if isinstance(policy, RoiLossPolicy):
        with torch.no_grad():
            is_dropped = policy.select_dropped_rois(batch, rois, BoxHeadOutputs(features, logits, all_logits, box_head))

    rows = gather_per_image(box_head.box_rows[batch.heads], rois.labels * rois.is_positive).clamp(min=0)
    deltas = deltas.take_along_dim(rows[..., None, None], 2)[:, :, 0]
    target_boxes = gather_per_image(batch.targets.boxes, rois.target_indices)
    errors = (deltas - encode_deltas(target_boxes, rois.boxes, DELTA_WEIGHTS)).abs().sum(-1)
    losses = {}
    if refiner is not None:
        boxes = decode_deltas(deltas.detach(), rois.boxes, DELTA_WEIGHTS)
        losses = compute_refiner_losses(refiner, pyramid, batch, rois, boxes)
    return {
        **losses,
        "class_loss": (policy.compute_class_loss(batch, rois, logits) * (rois.is_valid & ~is_dropped)).mean(),
        "box_loss": (errors * rois.is_ground_truth).mean(),
        "dropped_rois": is_dropped.sum(),
        **compute_rpn_losses(rpn, pyramid, batch, torch.where(is_dropped, rois.anchor_indices, -1)),
    }


def compute_refiner_losses(
    refiner: BoxRefiner, pyramid: FeaturePyramid, batch: Batch, rois: Rois, boxes: Tensor
) -> dict[str, Tensor]:
    """`boxes` [B, R, 4] are the box head's outputs for `rois`. Those of ground truth come first, and have a loss."""
    count = max(1, rois.is_positive.shape[1] // 4)
    target_indices, is_positive = rois.target_indices[:, :count], rois.is_ground_truth[:, :count]
    # The box head is more accurate on training images than on new ones, so its boxes are jittered.
    noise = 2 * hash_uniform(batch.seeds + 1, 4 * count).unflatten(1, (count, 4)) - 1
    columns = (
        decode_deltas(noise, boxes[:, :count], DELTA_WEIGHTS),
        get_batch_indices(is_positive),
        gather_per_image(batch.targets.boxes, target_indices),
        is_positive / rois.labels.numel(),
    )
    rows = is_positive.flatten() if boxes.device.type == "cpu" else slice(None)  # a GPU needs static shapes
    boxes, batch_indices, target_boxes, weights = (column.flatten(0, 1)[rows] for column in columns)
    deltas, quality = refiner.forward_rois(pyramid, boxes, batch_indices).split(4, 1)
    errors = (deltas - encode_deltas(target_boxes, boxes, REFINER_DELTA_WEIGHTS)).abs().sum(-1)
    iou = compute_iou(decode_deltas(deltas.detach(), boxes, REFINER_DELTA_WEIGHTS)[:, None], target_boxes[:, None])
    return {
        "refiner_loss": (errors * weights).sum() / 2,  # its deltas have twice the box head's scale
        "quality_loss": 2 * (_compute_bce(quality[:, 0], (2 * iou.flatten() - 1).clamp(0, 1)) * weights).sum(),
    }


def compute_rpn_losses(rpn: RPN, pyramid: FeaturePyramid, batch: Batch, ignored_anchors: Tensor) -> dict[str, Tensor]:
    """`ignored_anchors` [B, R] lists the anchors, or -1, whose loss is dropped if they are negatives."""
    anchors, targets = rpn.get_anchors(pyramid)[0], batch.targets
    matches = match_boxes(anchors.expand(len(batch.rows), -1, -1), targets)
    is_positive = (matches.iou >= POSITIVE_ANCHOR_IOU) | matches.is_best
    is_negative = (matches.iou < NEGATIVE_ANCHOR_IOU) & ~is_positive & ~matches.is_ignored
    sample = sample_boxes([(is_positive, 0.5)], is_negative, rpn.config.sampled_anchors, batch.seeds)
    is_dropped = (sample.indices[..., None] == ignored_anchors[:, None]).any(-1) & sample.is_valid & ~sample.is_positive

    outputs = rpn.forward_anchors(pyramid, sample.indices)
    gather_targets = partial(gather_per_image, indices=gather_per_image(matches.target_indices, sample.indices))
    weights = torch.where(sample.is_positive, gather_targets(targets.weights), 1)
    objectness_loss = _compute_bce(outputs[..., 0], sample.is_positive.float(), weights)
    errors = (outputs[..., 1:] - encode_deltas(gather_targets(targets.boxes), anchors[sample.indices])).abs().sum(-1)
    # The means include padding, so every rank has the same denominator and the mean over ranks is the global mean.
    return {
        "rpn_class_loss": (objectness_loss * (sample.is_valid & ~is_dropped)).mean(),
        "rpn_box_loss": (errors * sample.is_positive * gather_targets(targets.is_ground_truth)).mean(),
        "dropped_anchors": is_dropped.sum(),
    }


def compute_mask_loss(head: MaskHead, box_head: BoxHead, pyramid: FeaturePyramid, batch: Batch, rois: Rois) -> Tensor:
    assert batch.masks is not None and batch.has_mask is not None and batch.masked_fraction is not None
    config, targets, gt_count = head.config, batch.targets, batch.has_mask.shape[1]  # pseudo-labels follow these
    if config.true_boxes:
        indices = hash_uniform(batch.seeds, gt_count).argsort()  # shuffled, as a crowded image exceeds `config.rois`
        boxes, is_valid = gather_per_image(targets.boxes, indices), gather_per_image(targets.roles, indices) == OBJECT
    else:
        indices = rois.target_indices.clamp(max=gt_count - 1)
        boxes, is_valid = rois.boxes, rois.is_positive & (rois.target_indices < gt_count)
    is_valid &= gather_per_image(batch.has_mask, indices) | bool(config.from_boxes)
    selected = (~is_valid).byte().argsort(stable=True)[:, : config.rois]
    roi_counts = gather_per_image(is_valid, selected).sum(1).clamp(min=1)
    images, selected = get_batch_indices(selected).flatten(), selected.flatten()
    if selected.device.type == "cpu":  # a CPU gains more from skipping padding than from static shapes
        is_used = is_valid[images, selected]
        images, selected = images[is_used], selected[is_used]

    boxes, indices, is_valid = boxes[images, selected], indices[images, selected], is_valid[images, selected]
    logits = head.forward_rois(pyramid, boxes, images, targets.labels[images, indices], box_head)
    masks, weights = crop_targets(batch.masks[images, indices], targets.boxes[images, indices], boxes, logits.shape[-1])
    losses = compute_roi_mask_loss(logits, masks, weights, config)
    if config.from_boxes:
        box_only_losses = config.from_boxes * compute_box_only_loss(logits, masks)
        losses = torch.where(batch.has_mask[images, indices], losses, box_only_losses)
    # Gradients are averaged over ranks and micro-batches, so this is the mean over all images that have a mask loss.
    fraction = 1 if config.from_boxes else batch.masked_fraction.clamp(min=1e-6)
    return (losses * is_valid / roi_counts[images]).sum() / (len(roi_counts) * fraction)


def compute_roi_mask_loss(logits: Tensor, masks: Tensor, weights: Tensor, config: MaskConfig) -> Tensor:
    """Return each RoI's loss [N]. `weights` [N, S, S] is 0 on void pixels."""
    weights = weights if config.void == "ignore" else torch.ones_like(weights)
    losses = _compute_bce(logits, masks, weights).mean((1, 2))
    if not config.dice:
        return losses
    return losses + config.dice * _compute_dice_loss((logits.sigmoid() * weights).flatten(1), masks.flatten(1))


def compute_box_only_loss(logits: Tensor, box_masks: Tensor) -> Tensor:
    """Return each RoI's loss [N] given only its box [N, S, S]: BoxInst's projection loss, and a prior to fill it."""
    probabilities = logits.sigmoid()
    x_loss, y_loss = (_compute_dice_loss(probabilities.amax(axis), box_masks.amax(axis)) for axis in (1, 2))
    return x_loss + y_loss + _compute_bce(logits, BOX_FILL_FRACTION * box_masks).mean((1, 2)) / 2


def crop_targets(masks: Tensor, target_boxes: Tensor, rois: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Resample `masks` [N, 2, S, S], which span `target_boxes`, to `rois`. Return the targets and their weights."""
    fractions = (torch.arange(size, device=rois.device) + 0.5) / size
    points = rois[:, None, :2] + fractions[:, None] * (rois[:, None, 2:] - rois[:, None, :2])  # [N, size, 2]
    extent = (target_boxes[:, None, 2:] - target_boxes[:, None, :2]).clamp(min=1e-3)
    x, y = (2 * (points - target_boxes[:, None, :2]) / extent - 1).unbind(-1)
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), -1)
    foreground, void = F.grid_sample(masks.float(), grid, align_corners=False).unbind(1)
    return foreground, 1 - void


def _compute_dice_loss(probabilities: Tensor, targets: Tensor) -> Tensor:
    return 1 - (2 * (probabilities * targets).sum(1) + 1) / ((probabilities + targets).sum(1) + 1)
