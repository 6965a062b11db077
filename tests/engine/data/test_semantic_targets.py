"""Per-pixel targets from masks, scribbles and points."""

import numpy as np
import pytest
from semantic_cases import collate_shapes

from labelsets import Dataset
from labelsets.engine.data.semantic import SemanticDataset
from labelsets.weaken import weaken


@pytest.mark.parametrize(
    ("point_weights", "ratios"), [("uniform", [1, 1, 1]), ("confidence", [1, 3, 4]), ("order", [2, 1, 2])]
)
def test_point_weights_match_analytic_values(point_weights, ratios):
    dataset = Dataset.from_columns(
        name="a",
        classes=["cat", "dog"],
        file_name=["a"],
        width=16,
        height=4,
        image=[0] * 3,
        label=[0, 0, 1],
        box=np.zeros((3, 4)),
        extra=[{"point": [2, 2], "confidence": 0.25}, {"point": [6, 2], "confidence": 0.75}, {"point": [10, 2]}],
    )
    labels, weights = SemanticDataset(dataset, point_weights).render_targets(0, width=4, height=1)
    assert labels[0, :3].tolist() == [0, 0, 1]
    assert weights[0] == pytest.approx(np.array([*ratios, 0]) / sum(ratios))


@pytest.mark.parametrize("is_flipped", [False, True])
@pytest.mark.parametrize("level", ["masks", "squiggles"])
def test_targets_are_aligned_with_the_image(shapes, level, is_flipped):
    batch = collate_shapes(shapes if level == "masks" else weaken(shapes, level), is_flipped)
    is_shape_color = batch.images[:, 2::4, 2::4].amin(-1) >= 110
    is_background, is_supervised = batch.labels == len(shapes.classes), batch.weights > 0
    assert is_shape_color[is_supervised & ~is_background].float().mean() > 0.85
    assert (is_supervised & is_background).any() == (level == "masks")
