"""Helpers for the tests of semantic segmentation."""

import numpy as np

from labelsets.engine.data.sampler import BatchSpec
from labelsets.engine.data.semantic import SemanticCollator, SemanticDataset


def collate_shapes(dataset, is_flipped=False, candidates=None):
    """Return all images of `dataset`, which is from `draw_shapes`, as one batch at their original size."""
    collator = SemanticCollator(SemanticDataset(dataset, "uniform"), candidates=candidates)
    rows = np.arange(len(dataset))
    return collator[BatchSpec(rows, collator.dataset.sizes, np.full(len(rows), is_flipped), rows, (128, 96))]


def compute_mask_iou(first_mask, second_mask):
    return float((first_mask & second_mask).sum() / (first_mask | second_mask).sum())
