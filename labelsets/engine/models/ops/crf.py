"""A local CRF: nearby pixels of similar color probably have the same class."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))
COLOR_SIGMA = 20.0  # of 255
CRF_DILATIONS, CRF_ITERATIONS, CRF_WEIGHT = (1, 2, 4, 8, 12), 5, 4.0

type Affinities = list[tuple[Any, Any, Tensor]]  # for each offset: two shifted slices and their affinity [B, 1, ., .]


def compute_affinities(colors: Tensor, dilations: Sequence[int]) -> Affinities:
    """Compare each pixel of `colors` [B, 3, h, w] with its neighbors at each of `dilations`."""

    def get_slice(offset: int) -> slice:
        return slice(offset, None) if offset >= 0 else slice(offset)

    affinities: Affinities = []
    for dilation in dilations:
        for dy, dx in DIRECTIONS:
            source = (..., get_slice(-dy * dilation), get_slice(-dx * dilation))
            neighbor = (..., get_slice(dy * dilation), get_slice(dx * dilation))
            squared_distance = (colors[source] - colors[neighbor]).square().sum(1, keepdim=True)
            affinities.append((source, neighbor, torch.exp(-squared_distance / (2 * COLOR_SIGMA**2))))
    return affinities


def sum_neighbors(values: Tensor, affinities: Affinities) -> Tensor:
    """Return the affinity-weighted sum of each pixel's neighbors."""
    total = torch.zeros_like(values)
    for source, neighbor, affinity in affinities:
        total[source].addcmul_(values[neighbor], affinity)
        total[neighbor].addcmul_(values[source], affinity)
    return total


def run_mean_field(logits: Tensor, affinities: Affinities, iteration_count: int) -> Tensor:
    """Return the probabilities after mean-field inference in a Potts CRF with unary `logits` [B, C, H, W]."""
    scale = CRF_WEIGHT / (sum_neighbors(torch.ones_like(logits[:, :1]), affinities) + 1e-3)
    probabilities = logits.softmax(1)
    for _ in range(iteration_count):
        probabilities = (logits + scale * sum_neighbors(probabilities, affinities)).softmax(1)
    return probabilities


def apply_crf(probabilities: Tensor, image: Tensor) -> Tensor:
    """Refine the `probabilities` [C, H, W] of one `image` [H, W, 3]."""
    affinities = compute_affinities(image.permute(2, 0, 1)[None].float().contiguous(), CRF_DILATIONS)
    return run_mean_field(probabilities[None].contiguous().clamp(min=1e-8).log(), affinities, CRF_ITERATIONS)[0]
