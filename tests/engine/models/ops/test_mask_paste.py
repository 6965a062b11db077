"""Pasting of box-relative masks into image-sized RLEs."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from geometry_cases import LETTER_BITMAP, LETTER_BOX, LETTER_IMAGE_SIZE, LETTER_POLYGON

from labelsets.engine.models.ops.mask_paste import paste_masks
from labelsets.geometry.masks import crop_mask_to_box, decode_mask, encode_mask


@pytest.mark.parametrize("segmentation", [LETTER_POLYGON, encode_mask(LETTER_BITMAP)], ids=["polygon", "rle"])
def test_pasting_inverts_cropping(segmentation, device):
    mask = torch.tensor(crop_mask_to_box(segmentation, LETTER_BOX, LETTER_IMAGE_SIZE, 120), device=device).float()
    [rle] = paste_masks(mask[None], torch.tensor(LETTER_BOX, device=device).float()[None], LETTER_IMAGE_SIZE)
    assert (decode_mask(rle, 90, 120) == LETTER_BITMAP).all()


@pytest.mark.parametrize("seed", range(3))
def test_pasting_matches_grid_sampling_of_the_full_image(seed):
    torch.manual_seed(seed)
    masks, top_left = (torch.rand(30, 4, 4) * 1.5).clamp(max=1), torch.rand(30, 2) * 60 - 20
    boxes = torch.cat([top_left, top_left + 0.5 + torch.rand(30, 2) ** 2 * 70], 1)
    masks[0], boxes[0] = 1, torch.tensor([-9.0, -9, 60, 60])  # covers the image
    masks[1] = 0
    y, x = torch.meshgrid(torch.arange(30) + 0.5, torch.arange(40) + 0.5, indexing="ij")
    grid = (torch.stack([x, y], -1) - boxes[:, None, None, :2]) / (boxes[:, 2:] - boxes[:, :2])[:, None, None] * 2 - 1
    expected = F.grid_sample(masks[:, None], grid, align_corners=False)[:, 0] >= 0.5
    assert paste_masks(masks, boxes, np.array([40, 30])) == [encode_mask(mask) for mask in expected.numpy()]


def test_one_call_pastes_into_images_of_different_sizes(device):
    boxes, sizes = torch.tensor([[2.0, 1, 12, 11]] * 2, device=device), np.array([[20, 8], [6, 30]])
    landscape, portrait = np.zeros((8, 20), bool), np.zeros((30, 6), bool)
    landscape[1:, 2:12] = portrait[1:11, 2:] = True
    rles = paste_masks(torch.ones(2, 28, 28, device=device), boxes, sizes)
    assert rles == [encode_mask(landscape), encode_mask(portrait)]
