"""The objectness prior."""

import pytest
import torch
import torch.nn.functional as F
from semantic_cases import compute_mask_iou

from labelsets.engine.methods.semantic.objectness import estimate_objectness


@pytest.mark.parametrize("normalize", [lambda planes: planes, lambda planes: F.normalize(planes, dim=0)])
def test_prior_is_high_on_a_region_that_differs_from_the_image_border(normalize):
    image = 20 + 5 * torch.rand(3, 96, 96, generator=torch.Generator().manual_seed(0))
    image[0, 20:60, 40:80] = 220
    prior = estimate_objectness(image, [normalize(F.avg_pool2d(image, stride)) for stride in (8, 16)])
    assert compute_mask_iou(prior > 0.5, image[0, ::2, ::2] > 100) > 0.8
