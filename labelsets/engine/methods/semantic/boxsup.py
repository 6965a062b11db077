"""BoxSup (Dai, He and Sun): at each step, every box takes one of its lowest-cost candidates as its mask."""

import torch
from torch import Tensor

from ...config import SemanticConfig
from ...data.semantic import OUTPUT_STRIDE, SemanticBatch
from ...models.ops.boxes import compute_area
from ...models.ops.sampling import hash_uniform


@torch.no_grad()
def fill_boxes(batch: SemanticBatch, log_p: Tensor, log_background: Tensor, config: SemanticConfig) -> Tensor:
    """Return the labels [B, h, w] with a candidate pasted into each box. Masks, then smaller boxes, take precedence."""
    assert batch.candidates is not None
    candidates, boxes, labels = batch.candidates, batch.targets.boxes / OUTPUT_STRIDE, batch.targets.labels
    log_ratios = _sample_log_ratios(log_p, log_background, boxes, labels, candidates.shape[-1])
    costs = compute_overlap_cost(candidates) + config.network_weight * compute_regression_cost(candidates, log_ratios)
    best = costs.topk(min(config.best, costs.shape[2]), largest=False).indices
    sampled = hash_uniform(batch.seeds, best[0].numel()).view_as(best).argmax(2, keepdim=True)
    masks = candidates.take_along_dim(best.gather(2, sampled)[..., None, None], 2)[:, :, 0]

    masks = paste_box_masks(masks, boxes, *batch.labels.shape[1:]) & batch.is_box_only[..., None, None]
    min_area, indices = torch.where(masks, compute_area(boxes)[..., None, None], torch.inf).min(1)
    is_filled = (batch.labels == log_p.shape[1] - 1) & min_area.isfinite()
    return torch.where(is_filled, labels.gather(1, indices.flatten(1)).view_as(indices), batch.labels)


def compute_overlap_cost(candidates: Tensor) -> Tensor:
    """The overlapping objective [B, G, K]: 1 minus the IoU of the box and the candidate's bounding box within it."""

    def measure_extent(projection: Tensor) -> Tensor:
        return ((projection.cumsum(-1) > 0) & (projection.flip(-1).cumsum(-1) > 0).flip(-1)).float().mean(-1)

    return 1 - measure_extent(candidates.amax(-1)) * measure_extent(candidates.amax(-2))


def compute_regression_cost(candidates: Tensor, log_ratios: Tensor) -> Tensor:
    """The regression objective [B, G, K]: the model's mean loss in the box, minus that of an empty candidate."""
    return -(candidates.flatten(3).float() @ log_ratios.flatten(2)[..., None])[..., 0] / log_ratios[0, 0].numel()


def _sample_log_ratios(log_p: Tensor, log_background: Tensor, boxes: Tensor, labels: Tensor, size: int) -> Tensor:
    """Return the log-probability ratio of each box's class to the background, on a grid [B, G, S, S] in the box."""
    (height, width), fractions = log_p.shape[2:], (torch.arange(size, device=boxes.device) + 0.5) / size
    x, y = (torch.lerp(boxes[..., axis, None], boxes[..., axis + 2, None], fractions).long() for axis in (0, 1))
    x, y = x.clamp(0, width - 1)[:, :, None, :], y.clamp(0, height - 1)[:, :, :, None]
    batch_indices = torch.arange(len(boxes), device=boxes.device)[:, None, None, None]
    return log_p[batch_indices, labels[..., None, None], y, x] - log_background[batch_indices, y, x]


def paste_box_masks(masks: Tensor, boxes: Tensor, height: int, width: int) -> Tensor:
    """Resample `masks` [B, G, S, S], which span `boxes`, to the full output [B, G, height, width]."""

    def compute_indices(axis: int, length: int) -> tuple[Tensor, Tensor]:
        start, end, size = boxes[..., axis, None], boxes[..., axis + 2, None], masks.shape[-1]
        fractions = (torch.arange(length, device=boxes.device) + 0.5 - start) / (end - start).clamp(min=1e-3)
        return (fractions * size).long().clamp(0, size - 1), (fractions >= 0) & (fractions < 1)

    (x, is_x_inside), (y, is_y_inside) = compute_indices(0, width), compute_indices(1, height)
    resampled = masks.take_along_dim(y[..., None], 2).take_along_dim(x[:, :, None], 3)
    return resampled.bool() & is_y_inside[..., None] & is_x_inside[:, :, None]
