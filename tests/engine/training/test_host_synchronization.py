"""The forward and backward passes never synchronize with the host."""

import pytest
import torch
from model_harness import ModelHarness

from labelsets.engine.methods import METHODS


@pytest.mark.parametrize("method", [name for name in METHODS if name != "knn"])
def test_a_step_reads_no_value_from_the_device(parts, method):
    """Meta tensors have shapes and no values, so any operation that would synchronize with a GPU raises."""
    harness, meta_device = ModelHarness(parts, method, with_masks=True), torch.device("meta")
    harness.method.before_step(int(harness.config.teacher.rounds[0] * harness.sampler.step_count))
    for name, value in vars(harness.method).items():
        if hasattr(value, "to"):
            setattr(harness.method, name, value.to(meta_device))
    batch = harness.method.update_targets(harness.load_batch(fixed_shapes=True).to(meta_device))
    metrics = harness.model.to(meta_device).compute_losses(batch, harness.method)
    sum(value for name, value in metrics.items() if name.endswith("_loss")).backward()
    assert all(parameter.grad is not None for parameter in harness.model.parameters() if parameter.requires_grad)
