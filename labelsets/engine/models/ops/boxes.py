"""Arithmetic on xyxy boxes with any leading dimensions, always in fp32."""

import math

import torch
from torch import Tensor

MAX_LOG_SCALE = math.log(1000 / 16)
MAX_BOX_PAIRS = 2**25  # compared at a time


def compute_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_intersection(a: Tensor, b: Tensor) -> Tensor:
    """Return the intersection areas [..., M, N] of boxes [..., M, 4] and [..., N, 4]."""
    ax1, ay1, ax2, ay2 = a.mT.contiguous()[..., None].unbind(-3)
    bx1, by1, bx2, by2 = b.mT.contiguous()[..., None, :].unbind(-3)
    width = torch.minimum(ax2, bx2).sub_(torch.maximum(ax1, bx1)).clamp_(min=0)
    return width.mul_(torch.minimum(ay2, by2).sub_(torch.maximum(ay1, by1)).clamp_(min=0))


def compute_iou(a: Tensor, b: Tensor, intersection: Tensor | None = None) -> Tensor:
    intersection = compute_intersection(a, b) if intersection is None else intersection
    union = (compute_area(a)[..., :, None] + compute_area(b)[..., None, :]).sub_(intersection)
    return intersection / union.clamp_(min=1e-9)


def clip_boxes(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clip `boxes` [B, N, 4] to images of `sizes` [B, 2]."""
    return torch.minimum(boxes.clamp(min=0), sizes.repeat(1, 2)[:, None])


def _to_center_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    size = (boxes[..., 2:] - boxes[..., :2]).clamp(min=1e-3)
    return boxes[..., :2] + size / 2, size


def encode_deltas(boxes: Tensor, references: Tensor, weights: tuple[float, float] = (1, 1)) -> Tensor:
    """Return the deltas that map `references` to `boxes`. `weights` multiply the offset and the log scale."""
    (center, size), (source_center, source_size) = _to_center_and_size(boxes), _to_center_and_size(references)
    return torch.cat([weights[0] * (center - source_center) / source_size, weights[1] * (size / source_size).log()], -1)


def decode_deltas(deltas: Tensor, references: Tensor, weights: tuple[float, float] = (1, 1)) -> Tensor:
    deltas, (source_center, source_size) = deltas.float(), _to_center_and_size(references)
    center = source_center + deltas[..., :2] / weights[0] * source_size
    half_size = source_size / 2 * (deltas[..., 2:] / weights[1]).clamp(max=MAX_LOG_SCALE).exp()
    return torch.cat([center - half_size, center + half_size], -1)


def get_batch_indices(values: Tensor) -> Tensor:
    """Return the batch index [B, N] of each entry of `values` [B, N, ...]."""
    return torch.arange(values.shape[0], device=values.device)[:, None].expand(values.shape[:2])


def gather_per_image(values: Tensor, indices: Tensor) -> Tensor:
    """Return the entries [B, K, ...] of `values` [B, N, ...] at each image's `indices` [B, K]."""
    return values[torch.arange(values.shape[0], device=values.device)[:, None], indices]
