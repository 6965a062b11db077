"""NMS of more boxes than the IoU matrix allows."""

import torch

from labelsets.engine.models.ops import nms


def test_nms_of_more_than_max_matrix_boxes(device, monkeypatch):
    monkeypatch.setattr(nms, "MAX_MATRIX_BOXES", 2)
    boxes = torch.tensor([[[0.0, 0, 10, 10], [1, 0, 11, 10], [20, 0, 30, 10]]], device=device)
    scores, labels = torch.tensor([[0.5, 0.9, 0.1]], device=device), torch.zeros(1, 3, dtype=torch.long, device=device)
    assert nms.compute_nms_mask(boxes, 0.5).tolist() == [[True, False, True]]
    assert nms.compute_class_nms_mask(boxes, scores, labels, 0.5).tolist() == [[False, True, True]]
