"""The targets, the RoIs and the losses of the mask head."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from geometry_cases import LETTER_BITMAP, LETTER_BOX, LETTER_IMAGE_SIZE, LETTER_POLYGON
from model_harness import ModelHarness, remove_masks

from labelsets.engine.config import MaskConfig
from labelsets.engine.data.detection import DetectionDataset
from labelsets.engine.models.rcnn.criterion import compute_box_only_loss, compute_roi_mask_loss, crop_targets
from labelsets.geometry.masks import crop_mask_to_box, decode_mask


def create_box_only_harness(dataset, **overrides):
    """Return a harness whose batches have no masks. Training rejects such a dataset, so its collator is substituted."""
    harness = ModelHarness(dataset, with_masks=True, **overrides)
    box_only_dataset = DetectionDataset(remove_masks(dataset, range(len(dataset.classes))))
    harness.method.collator = replace(harness.collator, dataset=box_only_dataset)
    return harness


def compute_mask_loss(harness, batch):
    return harness.model.compute_losses(batch, harness.method)["mask_loss"]


def record_mask_rois(harness, monkeypatch):
    """Return a list that receives the boxes and the labels of each call of the mask head."""
    calls, forward_rois = [], harness.model.mask_head.forward_rois

    def record_call(pyramid, boxes, batch_indices, labels, box_head):
        calls.append((boxes.tolist(), labels.tolist()))
        return forward_rois(pyramid, boxes, batch_indices, labels, box_head)

    monkeypatch.setattr(harness.model.mask_head, "forward_rois", record_call)
    return calls


def test_the_target_is_the_mask_within_the_roi_and_void_pixels_have_no_weight():
    void_polygon = [[20, 30, 50, 30, 50, 40, 20, 40]]
    planes = [crop_mask_to_box(region, LETTER_BOX, LETTER_IMAGE_SIZE, 240) for region in (LETTER_POLYGON, void_polygon)]
    masks, target_boxes = torch.tensor(np.stack(planes))[None], torch.tensor(LETTER_BOX).float()[None]
    [target], [weights] = crop_targets(masks, target_boxes, torch.tensor([[5.0, 25, 45, 65]]), 40)
    assert (target.numpy() == LETTER_BITMAP[25:65, 5:45]).all()
    assert (weights.numpy() == ~decode_mask(void_polygon, 90, 120)[25:65, 5:45]).all()


@pytest.mark.parametrize(
    ("void", "expected"),
    [("ignore", -math.log(0.8) / 2 + 1 - 2.6 / 2.8), ("outside", -math.log(0.32) / 2 + 1 - 2.6 / 3.4)],
)
def test_the_mask_loss_matches_its_analytic_value(void, expected):
    """An object pixel has a probability of 0.8, and a void pixel of 0.6."""
    logits = torch.tensor([[[0.8, 0.6]]]).logit()
    masks = weights = torch.tensor([[[1.0, 0]]])
    assert compute_roi_mask_loss(logits, masks, weights, MaskConfig(void=void, dice=1)).item() == pytest.approx(
        expected
    )


def test_the_box_only_loss_matches_its_analytic_value():
    """The pixel inside the box has a probability of 0.8, and the pixel outside it of 0.6."""
    loss = compute_box_only_loss(torch.tensor([[[0.8, 0.6]]]).logit(), torch.tensor([[[1.0, 0]]]))
    projection_loss = (1 - 2.6 / 3.4) + (1 - 2.6 / 2.8)
    fill_loss = -(0.7 * math.log(0.8) + 0.3 * math.log(0.2) + math.log(0.4)) / 4
    assert loss.item() == pytest.approx(projection_loss + fill_loss)


def test_the_transfer_head_does_not_backpropagate_into_the_box_head(shapes):
    harness = ModelHarness(shapes, with_masks=True, **{"masks.head": "transfer"})
    compute_mask_loss(harness, harness.load_batch()).backward()
    assert harness.model.box_head.classifier.weight.grad is None
    assert harness.model.mask_head.transfer[0].weight.grad.any()


@pytest.mark.parametrize("fixed_shapes", [False, True])
def test_box_only_objects_have_no_mask_loss_by_default(shapes, fixed_shapes):
    harness = create_box_only_harness(shapes)
    loss = compute_mask_loss(harness, harness.load_batch(fixed_shapes))
    loss.backward()
    assert loss == 0
    assert all(not parameter.grad.any() for parameter in harness.model.mask_head.parameters())


@pytest.mark.parametrize("fixed_shapes", [False, True])
def test_the_loss_of_box_only_objects_is_proportional_to_from_boxes(shapes, fixed_shapes):
    losses = []
    for weight in (0.5, 1):
        harness = create_box_only_harness(shapes, **{"masks.from_boxes": weight})
        losses.append(compute_mask_loss(harness, harness.load_batch(fixed_shapes)).item())
    assert 0 < 2 * losses[0] == pytest.approx(losses[1])


@pytest.mark.parametrize("fixed_shapes", [False, True])
def test_true_boxes_passes_each_ground_truth_box_once(shapes, fixed_shapes, monkeypatch):
    harness = ModelHarness(shapes, with_masks=True, **{"masks.true_boxes": True})
    batch, calls = harness.load_batch(fixed_shapes), record_mask_rois(harness, monkeypatch)
    compute_mask_loss(harness, batch)
    [(boxes, labels)] = calls
    gt_boxes, gt_labels = batch.targets.boxes[batch.has_mask].tolist(), batch.targets.labels[batch.has_mask].tolist()
    assert sorted(zip(boxes, labels, strict=True)) == sorted(zip(gt_boxes, gt_labels, strict=True))


def test_objects_beyond_the_roi_limit_are_sampled_in_other_steps(shapes, monkeypatch):
    harness = ModelHarness(shapes, with_masks=True, **{"masks.true_boxes": True, "masks.rois": 1})
    batch, calls = harness.load_batch(), record_mask_rois(harness, monkeypatch)
    for step in range(40):
        compute_mask_loss(harness, replace(batch, seeds=batch.seeds + 1009 * step))
    sampled_boxes = {tuple(box) for boxes, _ in calls for box in boxes}
    assert sampled_boxes == set(map(tuple, batch.targets.boxes[batch.has_mask].tolist()))
