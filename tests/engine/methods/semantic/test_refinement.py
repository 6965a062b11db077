"""The losses with which the model corrects the candidate masks in boxes."""

import math

import pytest
import torch
from semantic_cases import collate_shapes

from labelsets.engine.methods.semantic.refinement import (
    compute_projection_loss,
    compute_refinement_losses,
    predict_soft_labels,
)
from labelsets.merge import merge
from labelsets.weaken import weaken


def test_projection_loss_matches_analytic_value():
    foreground = torch.tensor([[0.5, 0.1, 0.9], [0.2, 0.4, 0.9], [0.1, 0.3, 0.9]])
    log_p = torch.stack([1 - foreground, foreground]).log()[None]
    box_masks, labels = torch.zeros(1, 2, 3, 3, dtype=torch.bool), torch.tensor([[1, 0]])
    assert compute_projection_loss(log_p, box_masks, labels).item() == 0

    box_masks[0, 0, :, :2] = True  # the first box covers the two left columns, and the second is padding
    expected = -math.log(0.5 * 0.4) / 2 - math.log(0.5 * 0.4 * 0.3) / 3
    assert compute_projection_loss(log_p, box_masks, labels).item() == pytest.approx(expected)


def test_soft_labels_restrict_annotated_classes_to_their_boxes():
    # Class 0 has a box on the left, 1 is absent, and 2 is in C⁻.
    box_masks, annotated = (torch.arange(8) < 4).expand(1, 1, 8, 8), torch.tensor([[True, True, False]])
    log_p, images = torch.full((1, 4, 8, 8), 0.25).log(), torch.zeros(1, 32, 32, 3, dtype=torch.uint8)
    [soft_labels] = predict_soft_labels(log_p, images, box_masks, torch.tensor([[0]]), annotated)
    assert torch.equal(soft_labels[0] > 0, box_masks[0, 0])
    assert not soft_labels[1].any()
    assert (soft_labels[2] > 0.2).all()
    assert torch.allclose(soft_labels[2], soft_labels[3])


def test_refinement_down_weights_only_the_labels_estimated_from_boxes(shapes):
    batch = collate_shapes(merge(shapes.select([0]), weaken(shapes.select([1]), "boxes")))
    log_p = torch.full((2, 7, 24, 32), 1 / 7).log()

    weights, losses = compute_refinement_losses(batch, log_p, log_p[:, 0], batch.annotated, torch.tensor(1.0))
    assert (weights[0] == 1).all()
    assert weights[1].unique().tolist() == pytest.approx([7**-0.7, 1])
    assert all(loss[0] == 0 < loss[1] for loss in losses.values())
    assert losses["self_loss"][1].item() == pytest.approx(math.log(7) * (weights[1] < 1).float().mean().item())

    weights, losses = compute_refinement_losses(batch, log_p, log_p[:, 0], batch.annotated, torch.tensor(0.0))
    assert (weights == 1).all()
    assert not losses["self_loss"].any()
