"""Boxes and a mask that the tests of tensor operations share."""

import numpy as np
import torch

from labelsets.geometry.masks import decode_mask

# The letter F, which every flip and transposition changes.
LETTER_POLYGON = [[10, 20, 50, 20, 50, 30, 20, 30, 20, 40, 40, 40, 40, 50, 20, 50, 20, 80, 10, 80]]
LETTER_BOX, LETTER_IMAGE_SIZE = np.array([10.0, 20, 50, 80]), np.array([120, 90])
LETTER_BITMAP = decode_mask(LETTER_POLYGON, 90, 120)


def make_random_boxes(*shape, extent=100):
    """Return xyxy boxes [*shape, 4], some of which have negative coordinates."""
    top_left = torch.rand(*shape, 2) * extent - 10
    return torch.cat([top_left, top_left + 1 + torch.rand(*shape, 2) * extent / 2], -1)


def compute_mask_iou(first_mask, second_mask):
    return (first_mask & second_mask).sum() / (first_mask | second_mask).sum()
