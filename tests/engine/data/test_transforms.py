"""Properties of `Transform` for random sizes, boxes and flips."""

import numpy as np
import pytest
import torch
from geometry_cases import compute_mask_iou
from model_harness import ModelHarness
from PIL import Image

from labelsets.engine.data.sampler import BatchSpec
from labelsets.engine.data.transforms import Transform
from labelsets.engine.models.ops.mask_paste import paste_masks
from labelsets.geometry.masks import crop_mask_to_box, decode_mask, encode_mask

BATCH_SIZE, MASK_SIZE = 6, 256


@pytest.fixture(params=range(10))
def rng(request):
    return np.random.default_rng(request.param)


def sample_transform(rng, scales):
    """Return original sizes [B, 2], and a transform that flips half of the images and resizes each axis by a scale."""
    original_sizes = 2 * rng.integers(40, 100, (BATCH_SIZE, 2))
    sizes = np.round(original_sizes * rng.choice(scales, (BATCH_SIZE, 2))).astype(np.int64)
    return original_sizes, Transform.from_sizes(original_sizes, sizes, rng.permutation(BATCH_SIZE) % 2 == 0)


def sample_boxes(rng, image_sizes, box_count):
    """Return boxes [B, box_count, 4] with integer coordinates, at least 24 pixels wide and high."""
    top_left = rng.integers(0, image_sizes[:, None] - 24, (BATCH_SIZE, box_count, 2))
    bottom_right = rng.integers(top_left + 24, image_sizes[:, None], endpoint=True)
    return torch.tensor(np.concatenate([top_left, bottom_right], -1), dtype=torch.float32)


def draw_asymmetric_mask(box, image_size):
    """Return the bitmap of an L that touches all edges of `box`, so that a missing flip changes it."""
    x1, y1, x2, y2 = box.int().tolist()
    bitmap = np.zeros(image_size[::-1], bool)
    bitmap[y1:y2, x1 : x1 + (x2 - x1) // 3] = bitmap[y2 - (y2 - y1) // 3 : y2, x1:x2] = True
    return bitmap


def crop_mask(bitmap, box):
    return torch.tensor(crop_mask_to_box(encode_mask(bitmap), box.numpy(), np.array(bitmap.shape[::-1]), MASK_SIZE))


def paste_mask(mask, box, image_size):
    [rle] = paste_masks(mask.float()[None], box[None], image_size)
    return decode_mask(rle, *image_size[::-1].tolist())


@pytest.mark.parametrize(
    ("scales", "tolerance"),
    [([0.5, 1, 2, 4], 0), (np.linspace(0.4, 3, 100), 1e-4)],  # other scales than powers of two round in fp32
    ids=["powers-of-two", "arbitrary"],
)
def test_inverting_restores_the_boxes(rng, scales, tolerance):
    original_sizes, transform = sample_transform(rng, scales)
    boxes = sample_boxes(rng, original_sizes, 20)
    transformed = transform.apply_to_boxes(boxes)
    assert (transformed[..., :2] < transformed[..., 2:]).all()
    assert (transformed >= -tolerance).all() and (transformed[..., 2:] <= transform.sizes[:, None] + tolerance).all()
    torch.testing.assert_close(transform.invert_boxes(transformed), boxes, atol=tolerance, rtol=0)


def test_inverting_restores_the_masks_exactly(rng):
    original_sizes, transform = sample_transform(rng, np.linspace(0.4, 3, 100))
    boxes = sample_boxes(rng, original_sizes, 1)
    restored_boxes = transform.invert_boxes(transform.apply_to_boxes(boxes))
    for index, image_size in enumerate(original_sizes):
        bitmap = draw_asymmetric_mask(boxes[index, 0], image_size)
        mask = crop_mask(bitmap, boxes[index, 0])
        transformed = transform.flip_plane(index, mask)
        assert torch.equal(transformed, mask.flip(-1) if transform.is_flipped[index] else mask)
        restored = transform.flip_plane(index, transformed)
        assert torch.equal(restored, mask)
        assert np.array_equal(paste_mask(restored, restored_boxes[index, 0], image_size), bitmap)


@pytest.mark.parametrize(
    ("scales", "tolerance", "min_iou"), [([1], 0, 1), (np.linspace(1, 3, 100), 1, 0.9)], ids=["flip", "resize-and-flip"]
)
def test_the_image_its_box_and_its_mask_stay_aligned(rng, scales, tolerance, min_iou):
    original_sizes, transform = sample_transform(rng, scales)
    boxes = sample_boxes(rng, original_sizes, 1)
    for index, [transformed_box] in enumerate(transform.apply_to_boxes(boxes)):
        bitmap = draw_asymmetric_mask(boxes[index, 0], original_sizes[index])
        image = transform.apply_to_image(index, Image.fromarray(bitmap).convert("RGB"))
        assert list(image.size) == transform.sizes[index].tolist()
        foreground = np.asarray(image)[..., 0] > 127
        y, x = foreground.nonzero()
        assert transformed_box.tolist() == pytest.approx([x.min(), y.min(), x.max() + 1, y.max() + 1], abs=tolerance)
        mask = transform.flip_plane(index, crop_mask(bitmap, boxes[index, 0]))
        assert compute_mask_iou(paste_mask(mask, transformed_box, np.array(image.size)), foreground) >= min_iou


@pytest.mark.parametrize("is_flipped", [False, True])
def test_collated_masks_align_with_the_collated_images(shapes, is_flipped):
    size = width, height = 256, 192
    spec = BatchSpec(np.arange(4), np.array([size] * 4), np.full(4, is_flipped), np.zeros(4, int), size)
    batch = ModelHarness(shapes, with_masks=True).collator[spec]
    for image, masks, boxes, has_mask in zip(
        batch.images, batch.masks, batch.targets.boxes, batch.has_mask, strict=True
    ):
        rles = paste_masks(masks[has_mask, 0].float(), boxes[has_mask], size)
        rasterized = np.any([decode_mask(rle, height, width) for rle in rles], 0)
        assert compute_mask_iou(rasterized, image.amax(-1).numpy() > 110) > 0.8  # shapes are brighter than 110
