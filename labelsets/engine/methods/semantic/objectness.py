"""The objectness prior: the probability that each pixel belongs to some object. It uses no labels."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.batch import Batch
from ...inference.runner import InferenceRunner
from ...models.backbones.base import Backbone
from ...models.ops.crf import apply_crf

PRIOR_SIZE, GRID_SIZE = 48, 18  # the resolutions of the prior and of the features that are compared
TEMPERATURE, DAMPING = 0.1, 0.9  # of the random walk between similar locations


def compute_objectness_prior(runner: InferenceRunner, backbone: Backbone, rows: np.ndarray) -> np.ndarray:
    """Return uint8 [images, S, S], filled at `rows`, from a `backbone` that has not yet been trained on the labels."""

    def process_batch(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        maps, priors = [batch.images.permute(0, 3, 1, 2), *backbone.forward_body(batch.images)[-2:]], []
        strides = [batch.images.shape[1] // feature_map.shape[2] for feature_map in maps]
        with torch.autocast(batch.images.device.type, enabled=False):
            for index, (width, height) in enumerate(batch.transform.sizes.int().tolist()):
                crops = [m[index, :, : -(-height // s), : -(-width // s)] for m, s in zip(maps, strides, strict=True)]
                priors.append(estimate_objectness(crops[0], crops[1:]))
        return batch.rows.cpu().numpy(), (255 * torch.stack(priors)).round().byte().cpu().numpy()

    table = np.zeros((len(runner.dataset), PRIOR_SIZE, PRIOR_SIZE), np.uint8)
    rows, priors = runner.map_batches(process_batch, (rows[:0], table[:0]), [backbone], "Estimating objectness", rows)
    table[rows] = priors
    return table


def estimate_objectness(image: Tensor, feature_maps: Sequence[Tensor]) -> Tensor:
    """Objects differ from the image border, and resemble the strongest activations near the center."""
    grids = [_resize_square(feature_map, GRID_SIZE).flatten(1) for feature_map in feature_maps]
    features = torch.cat([F.normalize(grid - grid.mean(1, keepdim=True), dim=0) for grid in grids])
    transitions = (features.T @ features / len(grids) / TEMPERATURE).fill_diagonal_(-torch.inf).softmax(1)
    axis = torch.linspace(-1, 1, GRID_SIZE, device=image.device)
    coordinates = torch.cartesian_prod(axis, axis)
    border, center = (coordinates.abs().amax(1) > 0.999).float(), torch.exp(-coordinates.square().sum(1) / 0.6)
    activation = _resize_square(_compute_activation(feature_maps[-1].float()), GRID_SIZE).flatten()
    system = torch.eye(len(transitions), device=image.device) - DAMPING * transitions
    seeds = torch.stack([border, center * _normalize_range(activation)], 1)
    background, foreground = map(_normalize_range, torch.linalg.solve(system, seeds).T)
    prior = _normalize_range(((1 - background) * foreground).sqrt()).view(1, GRID_SIZE, GRID_SIZE)
    prior = _resize_square(prior, PRIOR_SIZE).clamp(0.02, 0.98)
    return apply_crf(torch.cat([prior, 1 - prior]), _resize_square(image, PRIOR_SIZE).permute(1, 2, 0))[0]


def _compute_activation(features: Tensor) -> Tensor:
    """Return each location's magnitude [1, h, w]. A ViT's are all equal, so it gets the distance from the mean."""
    norms = features.norm(dim=0, keepdim=True)
    is_normalized = norms.std() < 1e-3 * norms.mean()
    return (features - features.mean((1, 2), keepdim=True)).norm(dim=0, keepdim=True) if is_normalized else norms


def _resize_square(planes: Tensor, size: int) -> Tensor:
    return F.interpolate(planes[None].float(), size, mode="bilinear", antialias=True)[0]


def _normalize_range(values: Tensor) -> Tensor:
    return (values - values.min()) / (values.max() - values.min() + 1e-9)
