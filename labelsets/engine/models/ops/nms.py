"""Non-maximum suppression that returns a mask, so that shapes stay static."""

import torch
from torch import Tensor
from torchvision.ops import batched_nms, nms

from .boxes import MAX_BOX_PAIRS, compute_iou, gather_per_image
from .export import is_exportable

MATRIX_ITERATIONS = 24
MAX_MATRIX_BOXES = 4096  # per image; the IoU matrix of more would take too much GPU memory


def _use_matrix_nms(boxes: Tensor) -> bool:
    return is_exportable() or (boxes.device.type != "cpu" and boxes.shape[1] <= MAX_MATRIX_BOXES)


def compute_nms_mask(boxes: Tensor, threshold: float) -> Tensor:
    """Return which of `boxes` [B, N, 4], sorted by descending score, NMS keeps."""
    if _use_matrix_nms(boxes):
        return compute_matrix_nms_mask(boxes, threshold)
    is_kept = torch.zeros(boxes.shape[:2], dtype=torch.bool, device=boxes.device)
    scores = torch.arange(boxes.shape[1], 0, -1, dtype=torch.float32, device=boxes.device)
    for index, image_boxes in enumerate(boxes):
        is_kept[index, nms(image_boxes, scores, threshold)] = True
    return is_kept


def compute_class_nms_mask(boxes: Tensor, scores: Tensor, labels: Tensor, threshold: float) -> Tensor:
    """Return which of `boxes` [B, N, 4], in any order, NMS within each class keeps. A score of 0 marks padding."""
    is_kept = torch.zeros_like(scores, dtype=torch.bool)
    if _use_matrix_nms(boxes):
        order, chunk_size = scores.argsort(descending=True), max(1, MAX_BOX_PAIRS // scores.shape[1] ** 2)
        columns = [gather_per_image(column, order) for column in (boxes, labels)]
        chunks = [columns] if is_exportable() else zip(*(column.split(chunk_size) for column in columns), strict=True)
        masks = [compute_matrix_nms_mask(chunk_boxes, threshold, chunk_labels) for chunk_boxes, chunk_labels in chunks]
        return is_kept.scatter_(1, order, torch.cat(masks)) & (scores > 0)
    for index, image_scores in enumerate(scores):
        rows = image_scores.nonzero()[:, 0]
        is_kept[index, rows[batched_nms(boxes[index, rows], image_scores[rows], labels[index, rows], threshold)]] = True
    return is_kept


def compute_matrix_nms_mask(boxes: Tensor, threshold: float, labels: Tensor | None = None) -> Tensor:
    """NMS without the host synchronization that torchvision needs to determine the length of its result.

    Greedy NMS is the fixed point of "a box is kept unless a kept box with a higher score overlaps it". Each iteration
    resolves one more link of every chain of overlaps, so the result is exact for chains up to `MATRIX_ITERATIONS`.
    """
    overlaps = compute_iou(boxes, boxes) > threshold
    if labels is not None:
        overlaps &= labels[:, :, None] == labels[:, None]
    is_fp16 = boxes.is_cuda and torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") == torch.float16
    dtype = torch.float32 if is_exportable() else torch.float16 if is_fp16 else torch.bfloat16
    suppresses = overlaps.triu_(1).to(dtype)  # otherwise autocast would convert it in every iteration
    is_kept = torch.ones_like(suppresses[:, :1])
    for _ in range(MATRIX_ITERATIONS):
        is_kept = (is_kept @ suppresses).eq_(0)
    return is_kept[:, 0].bool()
