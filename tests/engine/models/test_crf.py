"""The local CRF."""

import torch

from labelsets.engine.models.ops.crf import apply_crf


def test_crf_moves_a_boundary_to_the_color_edge():
    image, columns = torch.zeros(32, 32, 3, dtype=torch.uint8), torch.arange(32).expand(32, 32)
    image[:, 16:] = 200
    probabilities = 0.3 + 0.4 * torch.stack([columns < 13, columns >= 13]).float()
    assert torch.equal(apply_crf(probabilities, image).argmax(0), (columns >= 16).long())
