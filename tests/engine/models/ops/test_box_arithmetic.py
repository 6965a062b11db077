"""IoU and delta encoding of box tensors."""

import torch
from geometry_cases import make_random_boxes
from torchvision.ops import box_iou

from labelsets.engine.models.ops.boxes import compute_iou, decode_deltas, encode_deltas


def test_box_arithmetic_keeps_fp32_precision_under_bf16_autocast():
    torch.manual_seed(0)
    boxes, references, weights = 1000 + make_random_boxes(50), 1000 + make_random_boxes(50), (10, 5)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(compute_iou(boxes, references), box_iou(boxes, references))
        torch.testing.assert_close(decode_deltas(encode_deltas(boxes, references, weights), references, weights), boxes)
