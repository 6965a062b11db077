"""`knn` and `eps-mhc` drop the loss of a background RoI on an unlabeled object, and that of its anchor."""

import numpy as np
import pytest
import torch
from model_harness import ModelHarness

from labelsets.engine.config import KnnConfig
from labelsets.engine.methods.knn import FeatureDatabase
from labelsets.engine.models.ops.sampling import Sample
from labelsets.engine.models.rcnn import criterion

ANCHOR_INDICES = (5, 77)
# Whether each of the two samples has a gradient, in the box head and in the RPN.
FIRST_DROPPED, NONE_DROPPED = [[False, True]] * 2, [[True, True]] * 2


class TwoRoiCase:
    """One image with two background RoIs: the first on an unlabeled object, the second on true background.

    The anchors that produced them are the only sampled ones. The box head's features are two unit vectors, and its
    logits are 0 until `set_logit` is called.
    """

    def __init__(self, dataset, method, device, monkeypatch):
        harness = ModelHarness(dataset, method, device, batch_size=1)
        self.model, self.method, self.batch = harness.model, harness.method, harness.load_batch()
        self.box_head, self.image_head = self.model.box_head, int(self.batch.heads)
        self.missing_label, self.background = int((~self.batch.annotated[0]).nonzero()[0]), len(dataset.classes)

        self.features = torch.eye(2, harness.config.model.hidden, device=device)[None]
        self.all_logits = torch.zeros(1, 2, self.box_head.classifier.out_features, device=device, requires_grad=True)
        deltas = torch.zeros(1, 2, len(self.box_head.box_rows), 4, device=device)
        monkeypatch.setattr(self.box_head, "forward_rois", lambda *_: (self.features, self.all_logits, deltas))

        anchor_indices = torch.tensor([ANCHOR_INDICES], device=device)
        is_valid = torch.ones(1, 2, dtype=torch.bool, device=device)
        self.rois = criterion.Rois(
            boxes=torch.tensor([[[0.0, 0, 9, 9], [50, 50, 70, 70]]], device=device),
            labels=torch.full_like(anchor_indices, self.background),
            target_indices=torch.zeros_like(anchor_indices),
            is_positive=~is_valid,
            is_valid=is_valid,
            is_ground_truth=~is_valid,
            objectness=torch.full((1, 2), 0.9, device=device),
            anchor_indices=anchor_indices,
        )
        self.anchor_outputs = torch.zeros(1, 2, 5, device=device, requires_grad=True)
        monkeypatch.setattr(criterion, "sample_boxes", lambda *_: Sample(anchor_indices, ~is_valid, is_valid))
        monkeypatch.setattr(self.model.rpn, "forward_anchors", lambda *_: self.anchor_outputs)

    def set_logit(self, head, roi_index, label, logit=8.0):
        self.all_logits.data[0, roi_index, self.box_head.class_rows[head, label]] = logit

    def compute_gradient_masks(self):
        """Return whether each sample has a gradient, in the box head and in the RPN. Assert the logged counts."""
        pyramid = self.model.extract_features(self.batch.images)
        losses = criterion.compute_detection_losses(
            self.model.rpn, None, self.box_head, pyramid, self.batch, self.rois, self.method
        )
        gradients = torch.autograd.grad(
            losses["class_loss"] + losses["rpn_class_loss"], [self.all_logits, self.anchor_outputs]
        )
        masks = [gradient[0].any(1).tolist() for gradient in gradients]
        assert [losses["dropped_rois"], losses["dropped_anchors"]] == [mask.count(False) for mask in masks]
        return masks


def test_knn_drops_an_unlabeled_object_in_box_head_and_rpn(parts, device, monkeypatch):
    case = TwoRoiCase(parts, "knn", device, monkeypatch)
    for roi_index in (0, 1):  # both are classified as the missing class, but only the first is near its features
        case.set_logit(0, roi_index, case.missing_label)
    assert case.compute_gradient_masks() == NONE_DROPPED

    noise = np.random.default_rng(0).normal(0, 0.01, (9, case.features.shape[2]))
    features, labels = (case.features[0, :1].cpu().numpy() + noise).astype(np.float32), np.full(9, case.missing_label)
    case.method.database = FeatureDatabase(features, labels, len(parts.classes), KnnConfig(), case.method.device)
    assert case.compute_gradient_masks() == FIRST_DROPPED

    case.batch.annotated[:] = True
    assert case.compute_gradient_masks() == NONE_DROPPED


@pytest.mark.parametrize("failed_condition", [None, "objectness", "threshold", "history", "image head", "missing"])
def test_eps_mhc_drops_an_unlabeled_object_in_box_head_and_rpn(parts, device, monkeypatch, failed_condition):
    case = TwoRoiCase(parts, "eps-mhc", device, monkeypatch)
    other_head = int((case.box_head.class_rows[:, case.missing_label] >= 0).nonzero())
    annotated_label = int(case.batch.annotated[0].nonzero()[0])
    case.set_logit(case.image_head, 0, annotated_label if failed_condition == "image head" else case.background, 2)
    case.set_logit(case.image_head, 1, case.background, 2)
    case.set_logit(other_head, 0, case.missing_label, 1 if failed_condition == "threshold" else 8)
    case.set_logit(other_head, 1, case.background)
    if failed_condition != "history":
        case.method.record_scores(torch.tensor([case.missing_label], device=device), torch.tensor([0.9], device=device))
    case.rois.objectness[0, 0] = 0.39 if failed_condition == "objectness" else 0.4
    case.batch.annotated[0, case.missing_label] = failed_condition == "missing"
    assert case.compute_gradient_masks() == (NONE_DROPPED if failed_condition else FIRST_DROPPED)
