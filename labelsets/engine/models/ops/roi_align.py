"""A feature pyramid flattened to one row per location, and RoIAlign as a weighted sum of those rows."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.cuda_graphs import cache_constant
from .export import is_exportable

SAMPLING_RATIO = 2  # bilinear samples along each axis of a RoIAlign bin


class WeightedGather(torch.autograd.Function):
    """output[n] = Σ_k weights[n, k] · features[indices[n, k]].

    The gradient is the same operation with the pairs sorted by row. Without atomic adds, it is fast and deterministic.
    """

    @staticmethod
    def forward(ctx: Any, features: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        weights = weights.to(features.dtype)
        ctx.save_for_backward(indices, weights)
        ctx.row_count = len(features)
        return F.embedding_bag(indices, features.detach(), per_sample_weights=weights, mode="sum")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        indices, weights = ctx.saved_tensors
        rows, order = indices.flatten().sort(stable=True)
        offsets = torch.searchsorted(rows, torch.arange(ctx.row_count, device=rows.device, dtype=rows.dtype))
        outputs, weights, gradient = order // indices.shape[1], weights.flatten()[order], gradient.contiguous()
        return F.embedding_bag(outputs, gradient, offsets, per_sample_weights=weights, mode="sum"), None, None


@cache_constant
def _get_layout(shapes: tuple[torch.Size, ...], strides: tuple[int, ...], device: torch.device) -> Tensor:
    """Return each level's first row, height, width and stride. It is cached because a copy to the GPU synchronizes."""
    layout, start = [], 0
    for (batch_size, _, height, width), stride in zip(shapes, strides, strict=True):
        layout.append((start, height, width, stride))
        start += batch_size * height * width
    return torch.tensor(layout, dtype=torch.int32, device=device)


class FeaturePyramid:
    def __init__(self, levels: list[Tensor], strides: tuple[int, ...]) -> None:
        self.levels, self.strides = levels, strides
        self.flat_features = torch.cat([level.permute(0, 2, 3, 1).flatten(0, 2) for level in levels])
        self.layout = _get_layout(tuple(level.shape for level in levels), strides, self.flat_features.device)

    def roi_align(self, boxes: Tensor, batch_indices: Tensor, levels: Tensor, size: int) -> Tensor:
        """Pool `boxes` [N, 4] to [N, size, size, D], as torchvision's `roi_align(aligned=True, sampling_ratio=2)`."""
        start, height, width, stride = self.layout[levels].unbind(1)
        x1, y1, x2, y2 = (boxes / stride[:, None] - 0.5).unbind(1)
        y, y_weights = _compute_bilinear_taps(y1, y2, height, size)
        x, x_weights = _compute_bilinear_taps(x1, x2, width, size)
        rows = (start + batch_indices.int() * height * width)[:, None, None] + y * width[:, None, None]
        tap_count, output_shape = (2 * SAMPLING_RATIO) ** 2, (boxes.shape[0], size, size, self.flat_features.shape[1])
        indices = (rows[:, :, None, :, None] + x[:, None, :, None, :]).view(-1, tap_count)
        weights = (y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]).view(-1, tap_count)
        if is_exportable():
            return (weights[:, None] @ self.flat_features[indices]).view(output_shape)
        return WeightedGather.apply(self.flat_features, indices, weights).view(output_shape)

    def gather_patches(self, levels: Tensor, y: Tensor, x: Tensor) -> Tensor:
        """Return the zero-padded 3 × 3 neighborhoods [B, K, 9 · D] of locations [B, K]."""
        start, height, width, _ = self.layout[levels][..., None, None].unbind(2)
        batch_indices = torch.arange(len(y), device=y.device)[:, None, None, None]
        offsets = torch.arange(-1, 2, device=y.device)
        y, x = y[..., None, None] + offsets[:, None], x[..., None, None] + offsets
        is_valid = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        rows = (start + (batch_indices * height + y) * width + x) * is_valid
        return WeightedGather.apply(self.flat_features, rows.view(-1, 1), is_valid.view(-1, 1)).view(*levels.shape, -1)


def _compute_bilinear_taps(start: Tensor, end: Tensor, length: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return the indices [N, size, 2 · SAMPLING_RATIO] that each bin reads along one axis, and their weights."""
    fractions = (torch.arange(size * SAMPLING_RATIO, device=start.device) + 0.5) / (size * SAMPLING_RATIO)
    coordinates, max_index = start[:, None] + fractions * (end - start)[:, None], length[:, None] - 1
    sample_weights = ((coordinates >= -1) & (coordinates <= max_index + 1)) / SAMPLING_RATIO
    coordinates = torch.minimum(coordinates.nan_to_num().clamp(min=0), max_index)
    lower = coordinates.int()
    indices = torch.stack([lower, torch.minimum(lower + 1, max_index)], -1)
    weights = torch.stack([1 - (coordinates - lower), coordinates - lower], -1) * sample_weights[..., None]
    return indices.view(-1, size, 2 * SAMPLING_RATIO), weights.view(-1, size, 2 * SAMPLING_RATIO)


def assign_levels(boxes: Tensor, strides: tuple[int, ...], min_size: float) -> Tensor:
    """Return the coarsest level on which each box's scale is at least `min_size` locations, or else the finest."""
    areas = (boxes[..., 2:] - boxes[..., :2]).prod(-1)
    levels = torch.zeros_like(areas, dtype=torch.long)
    for stride in strides[1:]:
        levels += areas >= (min_size * stride) ** 2
    return levels
