"""Match anchors or RoIs to targets, and sample those that contribute to the loss."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...data.batch import IGNORE, OBJECT, Targets
from .boxes import MAX_BOX_PAIRS, compute_area, compute_intersection, compute_iou


@dataclass
class Matches:
    iou: Tensor  # [B, N] the highest IoU with an object
    target_indices: Tensor  # [B, N] that object's index
    is_best: Tensor  # [B, N] whether the box has the highest IoU with some object
    is_ignored: Tensor  # [B, N] whether most of the box is inside an ignore region


@dataclass
class Sample:
    indices: Tensor  # [B, K] positives first
    is_positive: Tensor  # [B, K]
    is_valid: Tensor  # [B, K] false where an image had too few candidates


def match_boxes(boxes: Tensor, targets: Targets) -> Matches:
    """Match `boxes` [B, N, 4] to `targets`, a few images at a time."""
    chunk_size = max(1, MAX_BOX_PAIRS // (boxes.shape[1] * targets.boxes.shape[1]))
    chunks = map(_match_chunk, *(column.split(chunk_size) for column in (boxes, targets.boxes, targets.roles)))
    return Matches(*(torch.cat(column) for column in zip(*chunks, strict=True)))


def _match_chunk(boxes: Tensor, target_boxes: Tensor, roles: Tensor) -> tuple[Tensor, ...]:
    intersection = compute_intersection(target_boxes, boxes)  # [B, G, N]
    iou = compute_iou(target_boxes, boxes, intersection).mul_((roles == OBJECT)[..., None])
    is_ignored = intersection.mul_((roles == IGNORE)[..., None]).amax(1) > 0.5 * compute_area(boxes)
    is_best = (iou - iou.amax(2, keepdim=True).clamp(min=1e-6)).amax(1) >= 0
    return *iou.max(1), is_best, is_ignored


def sample_boxes(
    positives: Sequence[tuple[Tensor, float]], is_negative: Tensor, box_count: int, seeds: Tensor
) -> Sample:
    """Sample `box_count` boxes per image: each mask [B, N] in `positives` up to its fraction, then negatives."""
    box_count, random_keys = min(box_count, is_negative.shape[1]), hash_uniform(seeds, is_negative.shape[1])
    priority = random_keys * is_negative
    for group, (is_positive, fraction) in enumerate(positives):
        keys, indices = (random_keys * is_positive).topk(max(1, int(box_count * fraction)), sorted=False)
        priority.scatter_reduce_(1, indices, (keys + len(positives) - group) * (keys > 0), "amax")
    priority, indices = priority.topk(box_count)
    return Sample(indices, priority > 1, priority > 0)


def hash_uniform(seeds: Tensor, length: int) -> Tensor:
    """Return numbers [B, length] in (0, 1), hashed from each image's seed, so independent of its batch and rank."""
    state = (seeds[:, None] + torch.arange(length, device=seeds.device)) * 6364136223846793005
    state = (state ^ (state >> 31)) * 2685821657736338717
    return (((state >> 36) & (2**22 - 1)).float() + 0.5) / 2**22
