"""Fusion of the detections from several views."""

import numpy as np
import pytest

from labelsets.evaluation import Detections
from labelsets.pseudo_labels.fusion import fuse_detections


def make_detections(boxes, scores):
    """Return detections of one class in one image."""
    zeros = np.zeros(len(scores), int)
    return Detections(classes=("a",), image=zeros, label=zeros, box=np.array(boxes, float), score=np.array(scores))


def test_fused_scores_and_boxes_match_analytic_values():
    views = [make_detections([[0, 0, 10, 10], [50, 50, 5, 5]], [0.9, 0.8]), make_detections([[2, 0, 10, 10]], [0.3])]
    fused = fuse_detections(views)
    assert fused.score.tolist() == pytest.approx([0.6, 0.4])
    assert fused.box.ravel().tolist() == pytest.approx([0.5, 0, 10, 10, 50, 50, 5, 5])
