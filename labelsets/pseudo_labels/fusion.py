"""Fuse the detections from several views of the same images."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..data.detections import Detections
from ..data.tables import argmax_by_group
from ..geometry.boxes import find_overlaps

FUSION_IOU = 0.5


def fuse_detections(views: Sequence[Detections]) -> Detections:
    """Return one detection per object. Its box is the score-weighted mean over the `views`.

    Its score is the mean over the views, in which a view that missed the object counts as 0.
    """
    names = ("image", "label", "box", "score")
    image, label, box, score = (np.concatenate([getattr(view, name) for view in views]) for name in names)
    masks = None if views[0].masks is None else [mask for view in views for mask in view.masks or ()]
    view_indices = np.repeat(np.arange(len(views)), [len(view) for view in views])
    keys = image * len(views[0].classes) + label
    pairs = find_overlaps(keys, box, keys, box, FUSION_IOU)
    rows, neighbors, iou = (column[pairs.iou > FUSION_IOU] for column in (pairs.first, pairs.second, pairs.iou))

    # Each view votes for each detection with its best-overlapping one.
    votes = argmax_by_group(rows * len(views) + view_indices[neighbors], iou)
    voters, weights = neighbors[votes], score[neighbors[votes]]
    total_score = np.bincount(rows[votes], weights, len(score))
    total_box = np.stack([np.bincount(rows[votes], weights * column, len(score)) for column in box[voters].T], 1)
    rank, is_kept = np.argsort(np.lexsort((score, total_score.round(6)))), np.ones(len(score), bool)
    is_kept[rows[rank[neighbors] > rank[rows]]] = False
    box, score = total_box / total_score[:, None].clip(1e-9), total_score / len(views)
    return replace(views[0], image=image, label=label, box=box, score=score, masks=masks, area=None).select(is_kept)
