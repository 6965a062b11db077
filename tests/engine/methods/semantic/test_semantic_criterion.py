"""The loss for each supervision level."""

import math

import pytest
import torch
import torch.nn.functional as F
from model_harness import ModelHarness

from labelsets.engine.methods.semantic import criterion


def test_pixel_loss_is_cross_entropy_on_fully_labeled_images(shapes):
    harness = ModelHarness(shapes, "marginal", task="semantic", batch_size=2)
    batch = harness.load_batch()
    logits = torch.randn(2, len(shapes.classes) + 1, *batch.labels.shape[1:])
    losses = harness.method(batch, logits)
    assert list(losses) == ["pixel_loss"]
    assert losses["pixel_loss"].item() == pytest.approx(F.cross_entropy(logits, batch.labels).item(), rel=1e-5)


@pytest.mark.parametrize("method", ["marginal", "baseline"])
def test_only_the_marginal_pixel_loss_accepts_missing_classes_as_background(parts, method):
    harness = ModelHarness(parts, method, task="semantic", batch_size=1)
    batch = harness.load_batch()
    background_fraction = (batch.labels == 6).float().mean().item()
    accepted_label_count = 1 + 4 if method == "marginal" else 1  # four of the six classes are in C⁻
    expected = math.log(7) - background_fraction * math.log(accepted_label_count)
    losses = harness.method(batch, torch.zeros(1, 7, *batch.labels.shape[1:]))
    assert losses["pixel_loss"].item() == pytest.approx(expected, rel=1e-5)


def test_marginalization_adds_the_missing_classes_of_each_image_to_the_background():
    log_p = torch.randn(2, 3, 4, 5, generator=torch.Generator().manual_seed(0)).log_softmax(1)
    log_background = criterion.marginalize_classes(log_p, torch.tensor([[False, False], [False, True]]))
    assert torch.allclose(log_background[0], log_p[0, 2])
    assert torch.allclose(log_background[1].exp(), 1 - log_p[1, 0].exp(), atol=1e-6)


def test_weak_label_losses_match_analytic_values():
    # The third pixel is padding. Class 0 is present, 1 is absent, 2 is in C⁻, and 3 is the background.
    probabilities = torch.tensor([[0.5, 0.1, 0.3, 0.1], [0.1, 0.2, 0.3, 0.4], [0.97, 0.01, 0.01, 0.01]])
    log_p = probabilities.T[None, :, None].log()
    valid_mask, present, absent = (torch.tensor([row]).bool() for row in ([[1, 1, 0]], [1, 0, 0], [0, 1, 0]))

    loss = criterion.compute_image_level_loss(log_p, valid_mask, present, absent)
    assert loss.item() == pytest.approx(-(math.log(0.5) + math.log(0.4)) / 2 - math.log(0.8), abs=1e-4)
    loss = criterion.compute_objectness_loss(log_p, valid_mask, torch.tensor([[[1, 0.5, 0]]]))
    assert loss.item() == pytest.approx(-(math.log(0.9) + (math.log(0.6) + math.log(0.4)) / 2) / 2)
    loss = criterion.compute_exclusion_loss(log_p, valid_mask, absent)
    assert loss.item() == pytest.approx(-math.log(0.9 * 0.8) / 2)


def test_affinity_loss_is_zero_only_for_a_boundary_on_a_color_edge():
    images, valid_mask = torch.zeros(1, 32, 32, 3, dtype=torch.uint8), torch.ones(1, 8, 8, dtype=torch.bool)
    images[:, :, 16:] = 200  # the edge is at output column 4

    def compute_loss(boundary_column):
        foreground = (torch.arange(8) >= boundary_column).float().expand(8, 8)
        log_p = torch.stack([1 - foreground, foreground])[None].log()
        return criterion.compute_affinity_loss(log_p, images, valid_mask).item()

    assert compute_loss(4) < 1e-4
    assert compute_loss(2) > 0.05
