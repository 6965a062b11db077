"""Every method can fit its training images."""

import numpy as np
import pytest
from model_harness import train_tiny_model

from labelsets.engine.methods import METHODS


@pytest.mark.parametrize("method", METHODS)
def test_method_overfits_two_images_per_label_set(parts, method, device, tmp_path):
    start_rows = np.unique(parts.images.label_set, return_index=True)[1]
    dataset = parts.select(start_rows.repeat(2) + np.tile([0, 1], 3))
    overrides = {"epochs": 60, "batch_size": 2, "input.flip": False, "device": device}
    detector = train_tiny_model(dataset, tmp_path / "run", None, overrides, method=method)
    assert detector.evaluate(dataset).bbox.AP50 > 0.9
