"""Draw boxes, masks and class names on an image."""

import colorsys
import zlib
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

MIN_RESOLUTION = 640  # a shorter long edge is upscaled to this, so that labels are legible and do not cover the image

_load_font: Any = cache(ImageFont.load_default)


def draw_detections(
    image: Image.Image, boxes: np.ndarray, names: Sequence[str], scores: np.ndarray, masks: np.ndarray | None = None
) -> Image.Image:
    """Draw detections, in order of descending score and with xyxy `boxes`, on a copy of `image`."""
    image, scale = _overlay_masks(image, names, [] if masks is None else list(masks))
    boxes_xyxy = (boxes * scale).tolist()
    for name, box in zip(names, boxes_xyxy, strict=True):
        ImageDraw.Draw(image).rectangle(box, outline=get_class_color(name), width=max(image.size) // 300)
    texts = [f"{name} {score:.2f}" for name, score in zip(names, scores.tolist(), strict=True)]
    return _draw_labels(image, names, texts, boxes_xyxy)


def draw_regions(image: Image.Image, names: Sequence[str], masks: Sequence[np.ndarray]) -> Image.Image:
    """Draw the mask of each class in `names` on a copy of `image`, with its name near its center."""
    image, scale = _overlay_masks(image, names, masks)
    anchors = []
    for mask in masks:
        coordinates = np.argwhere(mask)[:, ::-1]
        center = scale * coordinates[np.abs(coordinates - np.median(coordinates, axis=0)).sum(axis=1).argmin()]
        anchors.append([*center, *center])
    return _draw_labels(image, names, names, anchors)


def get_class_color(name: str) -> tuple[int, ...]:
    """Return a light color for a class, which is the same in every image and every run."""
    hue = zlib.crc32(name.encode()) / 2**32
    return tuple(round(255 * channel) for channel in colorsys.hls_to_rgb(hue, 0.66, 1))


def _overlay_masks(image: Image.Image, names: Sequence[str], masks: Sequence[np.ndarray]) -> tuple[Image.Image, float]:
    """Return a copy of `image` with `masks` on it, the first on top, and the factor by which it was upscaled."""
    image = image.convert("RGB")
    for name, mask in reversed(list(zip(names, masks, strict=False))):
        image.paste(get_class_color(name), mask=Image.fromarray(mask * np.uint8(120)))
    scale = max(1, MIN_RESOLUTION / max(image.size))
    return image.resize((round(image.width * scale), round(image.height * scale))), scale


def _draw_labels(
    image: Image.Image, names: Sequence[str], texts: Sequence[str], boxes: Sequence[Sequence[float]]
) -> Image.Image:
    """Draw each text above its xyxy box, or else at the first corner where it covers the fewest other labels."""
    draw, font = ImageDraw.Draw(image), _load_font(max(image.size) // 45)
    occupied: list[tuple[float, float, float, float]] = []
    for name, text, box in zip(names, texts, boxes, strict=True):
        label = f" {' '.join(text.split())} "
        width, height = font.getlength(label), 1.25 * font.size
        left = max(0, min(box[0], image.width - width))
        tops = (min(max(0, top), image.height - height) for top in (box[1] - height, box[1], box[3] - height, box[3]))
        candidates = [(left, top, left + width, top + height) for top in tops]
        counts = [
            sum(a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3] for b in occupied) for a in candidates
        ]
        occupied.append(candidates[counts.index(min(counts))])
        draw.rectangle(occupied[-1], fill=get_class_color(name))
        draw.text(occupied[-1][:2], label, "black", font)
    return image
