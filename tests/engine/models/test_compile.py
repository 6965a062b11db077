"""The modules that `compile=true` passes to `torch.compile`."""

import pytest
import torch
from model_harness import ModelHarness

from labelsets.engine.models import MODELS


@pytest.mark.parametrize("task", MODELS)
def test_each_child_module_compiles_to_one_graph(shapes, task):
    harness = ModelHarness(shapes, task=task, with_masks=task == "detection")
    batch = harness.load_batch()
    expected = harness.model.compute_losses(batch, harness.method)
    for module in harness.model.children():
        module.compile(backend="eager", fullgraph=True)
    torch.testing.assert_close(harness.model.compute_losses(batch, harness.method), expected)
