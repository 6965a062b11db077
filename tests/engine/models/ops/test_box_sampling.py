"""Matching of boxes to targets, and sampling of positives and negatives."""

import pytest
import torch

from labelsets.engine.data.batch import IGNORE, OBJECT, Targets
from labelsets.engine.models.ops.boxes import gather_per_image
from labelsets.engine.models.ops.sampling import match_boxes, sample_boxes


def test_a_crowd_region_is_neither_positive_nor_negative():
    targets = Targets(
        boxes=torch.tensor([[[0.0, 0, 10, 10], [50, 50, 100, 100]]]),
        labels=torch.zeros(1, 2, dtype=torch.long),
        roles=torch.tensor([[OBJECT, IGNORE]]),
        is_ground_truth=torch.ones(1, 2, dtype=torch.bool),
        weights=torch.ones(1, 2),
    )
    matches = match_boxes(torch.tensor([[[0.0, 0, 10, 20], [60, 60, 70, 70], [20, 20, 30, 30]]]), targets)
    assert matches.iou.tolist() == [[0.5, 0, 0]]
    assert matches.is_ignored.tolist() == [[False, True, False]]


@pytest.mark.parametrize(
    ("positive_count", "negative_count", "expected_positives", "expected_negatives"),
    [(50, 50, 4, 12), (2, 50, 2, 14), (9, 3, 4, 3)],
)
def test_sampling_takes_positives_up_to_their_fraction_and_then_negatives(
    positive_count, negative_count, expected_positives, expected_negatives
):
    indices = torch.arange(120)[None].expand(200, -1)
    is_positive, is_negative = indices < positive_count, indices >= 120 - negative_count
    sample = sample_boxes([(is_positive, 0.25)], is_negative, 16, torch.arange(200) * 7919**3)
    assert (sample.is_positive.sum(1) == expected_positives).all()
    assert ((gather_per_image(is_negative, sample.indices) & sample.is_valid).sum(1) == expected_negatives).all()
    assert len(sample.indices[sample.is_positive].unique()) == positive_count
