"""A backbone with fused convolutions, with the unfused one as the reference."""

from copy import deepcopy

import pytest
import timm
import torch

from labelsets.engine.models.conv_fusion import FusedConv, fuse_modules


@pytest.mark.parametrize("backbone_name", ["test_resnet", "convnext_atto", "test_efficientnet"])
def test_fusion_preserves_outputs_and_gradients(backbone_name):
    torch.manual_seed(0)
    reference = timm.create_model(backbone_name, features_only=True).eval()
    for name, value in reference.state_dict().items():  # freshly initialized norms are nearly the identity
        if value.ndim == 1:
            value.uniform_(0.5, 1.5) if name.endswith(("var", "weight", "gamma")) else value.normal_(0, 0.1)
    fused, images = deepcopy(reference), torch.randn(2, 3, 64, 64)
    fuse_modules(fused, torch.enable_grad()(lambda body: body(images.clone().requires_grad_())))
    convs = {name: module for name, module in fused.named_modules() if isinstance(module, FusedConv)}
    assert any(conv.scale is not None for conv in convs.values())

    actual, expected = fused(images)[-1], reference(images)[-1]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    actual.square().mean().backward()
    expected.square().mean().backward()
    for name, conv in convs.items():
        torch.testing.assert_close(conv.weight.grad, reference.get_submodule(name).weight.grad, atol=1e-4, rtol=1e-3)

    with torch.no_grad():  # selects the oneDNN kernels
        torch.testing.assert_close(fused(images)[-1], expected, atol=1e-4, rtol=1e-4)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert (fused(images)[-1] - expected).norm() < 0.03 * expected.norm()
