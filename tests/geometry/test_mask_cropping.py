import numpy as np

from labelsets.geometry.masks import crop_mask_to_box


def test_a_distant_vertex_is_clipped_before_rasterizing():
    mask = crop_mask_to_box([[0, 0, 10, 0, 1e9, 1e9, 0, 10]], np.array([0.0, 0, 10, 10]), np.array([64, 48]), 28)
    assert mask.all()
