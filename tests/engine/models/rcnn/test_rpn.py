"""The sparse forward pass of the RPN, with the dense one as the reference."""

import torch
from model_harness import ModelHarness

from labelsets.engine.models.ops.boxes import gather_per_image
from labelsets.engine.models.ops.roi_align import FeaturePyramid


def test_sampled_anchors_have_the_dense_output_and_gradient(shapes):
    rpn, strides = ModelHarness(shapes).model.rpn, (8, 16)
    levels = [torch.randn(2, 32, 96 // stride, 128 // stride, requires_grad=True) for stride in strides]
    dense_outputs = torch.cat(rpn(levels), 1)
    anchor_count = dense_outputs.shape[1]
    indices = torch.cat([torch.randint(anchor_count, (2, 30)), torch.tensor([[0, anchor_count - 1]] * 2)], 1)
    actual = rpn.forward_anchors(FeaturePyramid(levels, strides), indices)
    expected = gather_per_image(dense_outputs, indices)
    torch.testing.assert_close(actual, expected)
    inputs = [*levels, *rpn.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(outputs.square().sum(), inputs) for outputs in (actual, expected)))
