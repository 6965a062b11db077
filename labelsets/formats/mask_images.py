"""Conversions between label images [H, W], such as VOC's PNG masks, and per-object segmentations. Boxes are xywh."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as codec

from ..errors import LabelsetsError
from ..geometry.masks import Mask, encode_mask, get_box_slices, resize_nearest
from ..images.io import open_image_file

type MaskFields = dict[str, Any]  # an annotation's `segmentation`, `area` and `void` fields

BACKGROUND, VOID = 0, 255
VOID_COLOR = (224, 224, 192)
# VOC's colors: the bits of a value go to red, green and blue in turn, starting at each channel's highest bit.
PALETTE = [sum((n >> (3 * bit + rgb) & 1) << (7 - bit) for bit in range(3)) for n in range(256) for rgb in range(3)]


def read_label_image(path: Path, height: int, width: int) -> np.ndarray:
    """Return each pixel's palette index, gray level or packed RGB color, resized to `height` and `width`."""
    with open_image_file(path) as image:
        if not 0.95 < (image.width / image.height) / (width / height) < 1.05:
            raise LabelsetsError(f"{path}: is {image.width}×{image.height}, but its image is {width}×{height}")
        pixels = np.asarray(image.convert("RGB") if len(image.getbands()) > 1 else image)
    if pixels.ndim == 3:
        channel_weights = np.array([1 << 24, 1 << 16, 1 << 8])
        pixels = pixels @ channel_weights
        pixels[pixels == VOID_COLOR @ channel_weights] = VOID
    return np.asfortranarray(resize_nearest(pixels, height, width))


def write_label_image(path: Path, pixels: np.ndarray) -> None:
    image = Image.fromarray(pixels)
    image.putpalette(PALETTE)
    path.parent.mkdir(exist_ok=True)
    image.save(path)


def extract_instance_masks(pixels: np.ndarray, boxes: np.ndarray) -> list[MaskFields]:
    """Return the mask of each of `boxes` from `pixels`, which has one value per object."""
    void = pixels == VOID
    # VOC numbers the objects in the order of the XML file. Other tools do not, so values are matched by IoU.
    values = _match_values(pixels, boxes, expected_values=np.arange(1, len(boxes) + 1))
    return [_encode_fields(pixels == values[row], void, box) if row in values else {} for row, box in enumerate(boxes)]


def extract_class_masks(
    pixels: np.ndarray, boxes: np.ndarray, labels: np.ndarray, expected_values: np.ndarray
) -> list[MaskFields]:
    """Return the pixels of each box's class that are inside it. `expected_values` has a pixel value per class.

    A pixel in several boxes of one class is ambiguous, so it is assigned to the smallest and is void for all of them.
    """
    masks: list[MaskFields] = [{} for _ in boxes]
    present_labels = np.unique(labels)
    class_boxes = np.array([_get_enclosing_box(boxes[labels == label]) for label in present_labels]).reshape(-1, 4)
    for index, value in _match_values(pixels, class_boxes, expected_values[present_labels]).items():
        rows = sorted(np.flatnonzero(labels == present_labels[index]), key=lambda row: boxes[row, 2] * boxes[row, 3])
        box_counts = np.zeros(pixels.shape, np.int32, order="F")
        for row in rows:
            box_counts[get_box_slices(boxes[row])] += 1
        unassigned = pixels == value
        void = (pixels == VOID) | (unassigned & (box_counts > 1))
        for row in rows:
            masks[row] = _encode_fields(_restrict_to_box(unassigned, boxes[row]), void, boxes[row])
            unassigned[get_box_slices(boxes[row])] = False
    return masks


def extract_void_mask(pixels: np.ndarray, masks: list[MaskFields]) -> MaskFields:
    """Return an image's `void` field: the pixels that are neither background nor in one of `masks`."""
    void = pixels != BACKGROUND
    if segmentations := [fields["segmentation"] for fields in masks if fields]:
        void &= ~codec.decode(codec.merge(segmentations)).view(bool)
    return {"void": encode_mask(void)} if void.any() else {}


def _match_values(pixels: np.ndarray, boxes: np.ndarray, expected_values: np.ndarray) -> dict[int, int]:
    """Match rows of `boxes` to pixel values, greedily by IoU from 0.5. A box's expected value needs only to overlap."""
    flat = pixels.ravel(order="K")
    values = np.setdiff1d(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0]), [BACKGROUND, VOID])
    if not len(values) or not len(boxes):
        return {}
    mask_boxes = np.array([_get_mask_box(pixels == value) for value in values], float)
    scores = codec.iou(np.nan_to_num(boxes), mask_boxes, [0] * len(values))
    scores += 0.5 * ((expected_values[:, None] == values) & (scores > 0))
    matches = {}
    while scores.max() >= 0.5:
        row, column = np.unravel_index(scores.argmax(), scores.shape)
        matches[int(row)] = values[column]
        scores[row] = scores[:, column] = 0
    return matches


def _get_mask_box(nonempty_mask: Mask) -> tuple[int, ...]:
    x, y = (np.flatnonzero(nonempty_mask.any(axis=axis)) for axis in (0, 1))
    return x[0], y[0], x[-1] - x[0] + 1, y[-1] - y[0] + 1


def _encode_fields(mask: Mask, void: Mask, box: np.ndarray) -> MaskFields:
    if not mask.any():
        return {}
    fields, void = {"segmentation": encode_mask(mask), "area": np.count_nonzero(mask)}, _restrict_to_box(void, box)
    return fields | {"void": encode_mask(void)} if void.any() else fields


def _restrict_to_box(mask: Mask, box: np.ndarray) -> Mask:
    restricted = np.zeros_like(mask)
    restricted[get_box_slices(box)] = mask[get_box_slices(box)]
    return restricted


def _get_enclosing_box(boxes: np.ndarray) -> np.ndarray:
    top_left = boxes[:, :2].min(0)
    return np.concatenate([top_left, (boxes[:, :2] + boxes[:, 2:]).max(0) - top_left])
