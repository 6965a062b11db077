"""RoIAlign on a flattened pyramid, with torchvision's as the reference."""

import pytest
import torch
from geometry_cases import make_random_boxes
from torchvision.ops import roi_align

from labelsets.engine.models.ops.roi_align import FeaturePyramid

STRIDES = (8, 16)


@pytest.mark.parametrize("seed", range(3))
def test_output_and_gradient_match_torchvision(seed, device):
    torch.manual_seed(seed)
    levels = [torch.randn(2, 6, 96 // stride, 128 // stride, device=device, requires_grad=True) for stride in STRIDES]
    boxes = make_random_boxes(40).to(device)
    batch_indices, level_indices = torch.randint(2, (2, 40)).to(device)
    actual = FeaturePyramid(levels, STRIDES).roi_align(boxes, batch_indices, level_indices, 5).permute(0, 3, 1, 2)

    rois = torch.cat([batch_indices[:, None], boxes], 1)
    fine, coarse = (
        roi_align(level, rois, 5, 1 / stride, 2, aligned=True) for level, stride in zip(levels, STRIDES, strict=True)
    )
    expected = torch.where(level_indices[:, None, None, None] == 0, fine, coarse)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    output_gradient = torch.randn_like(expected)
    gradients = (torch.autograd.grad((pooled * output_gradient).sum(), levels) for pooled in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)
