"""Inside `exportable`, a detector uses only standard operators and gives the same detections."""

import numpy as np
import pytest
import torch
from PIL import Image

from labelsets.engine.models.ops.export import exportable


def load_inputs(dataset, rows):
    images = torch.tensor(np.stack([Image.open(dataset.image_path(row)) for row in rows]))
    return images, torch.tensor(dataset.images.sizes[rows], dtype=torch.float32)


def assert_same_detections(actual, expected):
    is_valid = expected[2] > 0
    assert (expected[2] > 0.5).sum() >= 4 and torch.equal(actual[2] > 0, is_valid)
    for actual_column, expected_column in zip(actual, expected, strict=True):
        torch.testing.assert_close(actual_column[is_valid], expected_column[is_valid], atol=2e-3, rtol=0)


@pytest.fixture
def model(detector):
    return type(detector).load(detector.directory, {"device": "cpu"}).models[0]


def test_exportable_operators_give_the_same_detections(model, unseen):
    inputs = load_inputs(unseen, [0, 1])
    with torch.no_grad():
        expected = model(*inputs)
        with exportable():
            assert_same_detections(model(*inputs), expected)


def test_exported_program_has_only_aten_operators_and_generalizes_to_other_images(model, unseen):
    with torch.no_grad(), exportable():
        program = torch.export.export(model, load_inputs(unseen, [0, 1]))
    graphs = [module.graph for module in program.graph_module.modules()]
    namespaces = {getattr(node.target, "namespace", None) for graph in graphs for node in graph.nodes}
    assert "aten" in namespaces and not namespaces & {"mkldnn", "torchvision"}
    inputs = load_inputs(unseen, [2, 3])
    with torch.no_grad():
        assert_same_detections(program.module()(*inputs), model(*inputs))
