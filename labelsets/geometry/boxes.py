"""Box arithmetic. Boxes are xywh (left, top, width, height) unless a name says xyxy."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

MAX_PAIRS = 1 << 20  # compared per chunk


@dataclass(frozen=True)
class Overlaps:
    """Pairs of overlapping boxes, one from each of two lists, sorted by `first` and then by `second`."""

    first: np.ndarray
    second: np.ndarray
    iou: np.ndarray
    intersection_over_first: np.ndarray  # the fraction of the first box that is inside the second


def xywh_to_xyxy(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def xyxy_to_xywh(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def clip_boxes(boxes_xyxy: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Clip each box to its image's width and height in `sizes` [M, 2], where 0 is unknown."""
    return boxes_xyxy.clip(0, np.tile(np.where(sizes > 0, sizes, np.inf), 2))


def has_area(boxes: np.ndarray) -> np.ndarray:
    """Return whether each box is finite and has a positive width and height."""
    return np.isfinite(boxes).all(axis=1) & (boxes[:, 2:] > 0).all(axis=1)


def find_overlaps(
    first_keys: np.ndarray, first: np.ndarray, second_keys: np.ndarray, second: np.ndarray, min_iou: float = 0
) -> Overlaps:
    """Pair the boxes that have equal keys, intersect, and have an IoU of at least `min_iou`.

    Only boxes whose top left corners are close are compared, so the cost follows the number of neighbors.
    """
    rows, candidates = np.flatnonzero(has_area(first)), np.flatnonzero(has_area(second))
    edges = second_keys[candidates] + 1j * second[candidates, 0].astype(float)  # complex numbers sort by key, then x
    order = np.argsort(edges)
    edges, candidates = edges[order], candidates[order]
    x, y, width, height = first[rows].astype(float).T
    # The range in which the second box's top left corner must be for the pair to reach `min_iou`.
    margin = first[rows, 2:] * (1 - min_iou) / min_iou if min_iou else second[candidates, 2:].max(axis=0, initial=0)
    left, top = x - margin[..., 0] - 1, y - margin[..., 1] - 1
    right, bottom = x + width * (1 - min_iou) + 1, y + height * (1 - min_iou) + 1
    start = np.searchsorted(edges, first_keys[rows] + 1j * left)
    counts = np.searchsorted(edges, first_keys[rows] + 1j * right) - start
    candidate_tops = second[candidates, 1]

    chunks = []
    boundaries = np.searchsorted(np.cumsum(counts), np.arange(MAX_PAIRS, counts.sum(), MAX_PAIRS)).tolist()
    for chunk in (slice(*bounds) for bounds in pairwise([0, *boundaries, len(rows)])):
        repeats = counts[chunk]
        positions = np.arange(repeats.sum()) - np.repeat(np.cumsum(repeats) - repeats - start[chunk], repeats)
        tops = candidate_tops[positions]
        is_near = (tops >= np.repeat(top[chunk], repeats)) & (tops <= np.repeat(bottom[chunk], repeats))
        i, j = np.repeat(rows[chunk], repeats)[is_near], candidates[positions[is_near]]
        a, b = first[i], second[j]
        extent = np.minimum(a[:, :2] + a[:, 2:], b[:, :2] + b[:, 2:]) - np.maximum(a[:, :2], b[:, :2])
        intersection = extent[:, 0].clip(0) * extent[:, 1].clip(0)
        area_a, area_b = a[:, 2] * a[:, 3], b[:, 2] * b[:, 3]
        iou = intersection / (area_a + area_b - intersection).clip(1e-9)
        is_kept = (intersection > 0) & (iou >= min_iou)
        chunks.append((i[is_kept], j[is_kept], iou[is_kept], (intersection / area_a.clip(1e-9))[is_kept]))
    columns = [np.concatenate(column) for column in zip(*chunks, strict=True)]
    order = np.lexsort((columns[1], columns[0]))
    return Overlaps(*(column[order] for column in columns))


def rotate_box(box: np.ndarray, degrees: float) -> np.ndarray:
    """Return the vertices [4, 2] of `box` after a clockwise rotation about its center."""
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    offsets = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * box[2:] / 2
    return (box[:2] + box[2:] / 2 + offsets @ np.array([(cosine, sine), (-sine, cosine)])).round(3) + 0.0


def orient_boxes(boxes: np.ndarray, exif_orientation: np.ndarray) -> np.ndarray:
    """Transform boxes, normalized to the stored image's size, by each one's `exif_orientation`."""
    boxes = np.where(exif_orientation[:, None] >= 5, boxes[:, [1, 0, 3, 2]], boxes)
    is_mirrored = np.stack([np.isin(exif_orientation, values) for values in ((2, 3, 6, 7), (3, 4, 7, 8))], axis=1)
    return np.hstack([np.where(is_mirrored, 1 - boxes[:, :2] - boxes[:, 2:], boxes[:, :2]), boxes[:, 2:]])
