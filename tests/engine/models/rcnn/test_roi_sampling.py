"""The RoIs that are sampled for the box head's loss."""

import torch
from model_harness import ModelHarness

from labelsets.engine.models.ops.boxes import gather_per_image
from labelsets.engine.models.rcnn.criterion import sample_rois
from labelsets.engine.models.rcnn.rpn import Proposals


def test_pseudo_labels_do_not_displace_ground_truth_positives(parts):
    harness = ModelHarness(parts)
    batch = harness.load_batch()
    pseudo_targets = batch.targets.map(lambda column: column[:, :1].clone())
    pseudo_targets.boxes[:], pseudo_targets.is_ground_truth[:] = torch.tensor([200.0, 200, 240, 240]), False
    batch.targets = batch.targets.concatenate(pseudo_targets)
    # There are 30 proposals on a ground-truth box, 30 on the pseudo-label and 30 on the background.
    distinct_boxes = batch.targets.boxes[:, :1], pseudo_targets.boxes, pseudo_targets.boxes + 99
    boxes = torch.cat([box.expand(-1, 30, -1) for box in distinct_boxes], 1)
    ones = torch.ones(boxes.shape[:2])
    rois = sample_rois(Proposals(boxes, ones, ones.long(), ones.bool()), batch, harness.config.model)
    is_ground_truth = gather_per_image(batch.targets.is_ground_truth, rois.target_indices)
    assert ((rois.is_positive & is_ground_truth).sum(1) == 8).all()  # a quarter of the 32 sampled RoIs
    assert ((rois.is_positive & ~is_ground_truth).sum(1) == 8).all()
