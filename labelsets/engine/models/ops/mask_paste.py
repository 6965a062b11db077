"""Paste masks that were predicted within boxes into image-sized RLEs."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pycocotools import mask as codec
from torch import Tensor

MAX_PASTE_PIXELS = 2**24  # rasterized at a time


def paste_masks(masks: Tensor, boxes: Tensor, sizes: np.ndarray) -> list[dict[str, Any]]:
    """Return RLEs for probabilities `masks` [N, S, S] within `boxes` [N, 4], in images of `sizes` [N, 2] or [2].

    Only a window around each box is rasterized, for boxes of similar size together. Bilinear resizing is separable, so
    that takes two batched matrix products.
    """
    sizes = np.broadcast_to(sizes, (len(masks), 2))
    top_left, image_sizes = boxes[:, :2].floor().long(), torch.tensor(sizes, device=boxes.device)
    window_sizes = (boxes[:, 2:].ceil().long() - top_left).clamp(min=1).cpu()
    size_bins = (window_sizes.log2().mul(2).ceil() * torch.tensor([64, 1])).sum(1)
    rles: list[dict[str, Any]] = [{}] * len(masks)
    for size_bin in size_bins.unique():
        members = (size_bins == size_bin).nonzero()[:, 0]
        window_width, window_height = window_sizes[members].amax(0).tolist()
        for rows in members.to(boxes.device).split(max(1, MAX_PASTE_PIXELS // (window_width * window_height))):
            (x, y), (width, height), (x1, y1, x2, y2) = top_left[rows].T, image_sizes[rows].T, boxes[rows].T
            x_weights = _compute_weights(x, window_width, width, x1, x2, masks.shape[1])
            y_weights = _compute_weights(y, window_height, height, y1, y2, masks.shape[1])
            # [n, window_width, window_height + 2]: column-major as in RLE, with background at both ends of a column.
            with torch.autocast(masks.device.type, enabled=False):
                windows = x_weights @ masks[rows].mT @ F.pad(y_weights, (0, 0, 1, 1)).mT >= 0.5
            index, column, row = (windows[..., 1:] != windows[..., :-1]).nonzero().T
            edges = ((x[index] + column) * height[index] + y[index] + row).cpu().numpy()
            ends = index.bincount(minlength=len(rows)).cumsum(0).tolist()
            for mask_index, mask_edges in zip(rows.tolist(), np.split(edges, ends[:-1]), strict=True):
                rles[mask_index] = _encode_edges(mask_edges, *sizes[mask_index].tolist())
    return rles


def _compute_weights(offset: Tensor, length: int, limit: Tensor, start: Tensor, end: Tensor, size: int) -> Tensor:
    """Return the weights [N, length, size] of a mask spanning `start` to `end` in `length` pixels from `offset`."""
    pixels = offset[:, None] + torch.arange(length, device=start.device)
    coordinates = (pixels + 0.5 - start[:, None]) * size / (end - start)[:, None] - 0.5
    weights = (1 - (coordinates[..., None] - torch.arange(size, device=start.device)).abs()).clamp_(min=0)
    return weights.mul_(((pixels >= 0) & (pixels < limit[:, None]))[..., None])


def _encode_edges(edges: np.ndarray, width: int, height: int) -> dict[str, Any]:
    """Return the RLE of a mask that starts or ends at the column-major pixel indices `edges`."""
    edges, counts = np.unique(edges, return_counts=True)
    # A run that continues from the bottom of one column into the next has two coinciding edges, which cancel.
    run_lengths = np.diff(edges[(counts == 1) & (edges < width * height)], prepend=0, append=width * height)
    rle = codec.frPyObjects({"size": [height, width], "counts": run_lengths.tolist()}, height, width)
    return {"size": rle["size"], "counts": rle["counts"].decode()}
