"""The marginal loss, and the scores of multi-head classification."""

import math

import pytest
import torch
from model_harness import ModelHarness

from labelsets.engine.methods.baselines import compute_marginal_loss
from labelsets.engine.models.rcnn.box_head import BoxHead


@pytest.mark.parametrize(("annotated", "probability"), [([True, False, True], 0.2 + 0.4), ([True, True, True], 0.4)])
def test_marginal_loss_matches_analytic_value(annotated, probability):
    logits = torch.tensor([[[0.1, 0.2, 0.3, 0.4]]]).log()
    assert compute_marginal_loss(logits, torch.tensor([annotated])).item() == pytest.approx(-math.log(probability))


def test_mhc_score_is_the_mean_over_the_heads_that_have_the_class(parts):
    box_head = BoxHead(ModelHarness(parts).config.model, class_count=3, heads=[[0, 1], [1, 2]])
    all_logits = torch.tensor([[[0.5, 0.2, 0.3, 0.6, 0.1, 0.3]]]).log()
    assert box_head.compute_scores(all_logits).flatten().tolist() == pytest.approx([0.5, 0.4, 0.1])
