"""`find_overlaps` against the dense IoU matrix of pycocotools."""

import numpy as np
import pytest
from pycocotools import mask as codec

from labelsets.geometry import boxes


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("min_iou", [0, 0.3, 0.7])
def test_overlapping_pairs_equal_pycocotools(seed, min_iou, monkeypatch):
    monkeypatch.setattr(boxes, "MAX_PAIRS", 50)
    rng = np.random.default_rng(seed)
    first, second = rng.uniform([0, 0, 1, 1], [40, 20, 40, 30], (2, 80, 4))
    first_keys, second_keys = rng.integers(0, 3, (2, 80))
    iou = codec.iou(first, second, [0] * 80) * (first_keys[:, None] == second_keys)
    pairs = boxes.find_overlaps(first_keys, first, second_keys, second, min_iou)
    assert np.argwhere(iou > min_iou).tolist() == np.column_stack([pairs.first, pairs.second]).tolist()
    assert pairs.iou == pytest.approx(iou[iou > min_iou])
