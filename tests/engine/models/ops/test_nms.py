"""Both NMS implementations, with torchvision's as the reference."""

import pytest
import torch
import torchvision
from geometry_cases import make_random_boxes

from labelsets.engine.models.ops import nms


@pytest.mark.parametrize("compute_mask", [nms.compute_nms_mask, nms.compute_matrix_nms_mask])
def test_nms_matches_torchvision(compute_mask, device):
    torch.manual_seed(0)
    boxes = make_random_boxes(3, 300, extent=40)
    for image_boxes, is_kept in zip(boxes, compute_mask(boxes.to(device), 0.5).cpu(), strict=True):
        expected = torchvision.ops.nms(image_boxes, -torch.arange(300.0), 0.5)
        assert is_kept.nonzero()[:, 0].tolist() == expected.tolist()


@pytest.mark.parametrize("use_matrix_nms", [False, True])
def test_class_nms_matches_torchvision_on_each_class(use_matrix_nms, device, monkeypatch):
    monkeypatch.setattr(nms, "_use_matrix_nms", lambda _: use_matrix_nms)
    torch.manual_seed(0)
    boxes, labels, scores = make_random_boxes(3, 300, extent=40), torch.randint(4, (3, 300)), torch.rand(3, 300)
    scores *= scores > 0.2  # a score of 0 marks padding
    is_kept = nms.compute_class_nms_mask(boxes.to(device), scores.to(device), labels.to(device), 0.5).cpu()
    for image, label in torch.cartesian_prod(torch.arange(3), torch.arange(4)):
        rows = ((labels[image] == label) & (scores[image] > 0)).nonzero()[:, 0]
        expected = rows[torchvision.ops.nms(boxes[image, rows], scores[image, rows], 0.5)].sort().values
        assert (is_kept[image] & (labels[image] == label)).nonzero()[:, 0].tolist() == expected.tolist()
