"""A model's output for one image: detected objects, or a semantic segmentation."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from .formats.mask_images import PALETTE
from .geometry.masks import decode_mask
from .images.io import read_image
from .utils.messages import format_truncated_list
from .utils.paths import StrPath
from .visualization.drawing import draw_detections, draw_regions


@dataclass(frozen=True, repr=False)
class Prediction:
    """The objects detected in one image, by descending score. `len` counts them."""

    source: Path | Image.Image
    size: tuple[int, int]  # width and height, after EXIF orientation
    boxes: np.ndarray  # [D, 4] xyxy
    names: list[str]
    scores: np.ndarray  # [D]
    rles: Sequence[dict[str, Any]] | None

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        objects = [f"{name} {score:.2f}" for name, score in zip(self.names, self.scores, strict=True)]
        return f"<Prediction: {self.size[0]}×{self.size[1]}; {format_truncated_list(objects) or 'no objects'}>"

    @property
    def masks(self) -> np.ndarray | None:
        """Bool [D, height, width], or None if the model has no mask head."""
        if self.rles is None:
            return None
        width, height = self.size
        return np.array([decode_mask(rle, height, width) for rle in self.rles], bool).reshape(-1, height, width)

    def draw(self) -> Image.Image:
        """Return a copy of the image with the boxes, masks and class names drawn on it."""
        return draw_detections(_load_image(self.source, self.size), self.boxes, self.names, self.scores, self.masks)


@dataclass(frozen=True, repr=False)
class Segmentation:
    """The class of each pixel of one image."""

    source: Path | Image.Image
    labels: np.ndarray  # [height, width]: 0 for the background, or 1 + the index in `classes`
    classes: Sequence[str]

    def __repr__(self) -> str:
        height, width = self.labels.shape
        return f"<Segmentation: {width}×{height}; {format_truncated_list(self.names) or 'background'}>"

    @property
    def names(self) -> list[str]:
        """The classes that have at least one pixel."""
        return [self.classes[value - 1] for value in np.unique(self.labels).tolist() if value]

    def save(self, path: StrPath) -> None:
        """Write `labels` to `path` as a PNG: with VOC's palette, or as 16-bit grayscale for 255 classes or more."""
        image = Image.fromarray(self.labels)
        if image.mode == "L":
            image.putpalette(PALETTE)
        image.save(path, "PNG")

    def draw(self) -> Image.Image:
        """Return a copy of the image with each class colored and named."""
        masks = [self.labels == value for value in np.unique(self.labels) if value]
        return draw_regions(_load_image(self.source, self.labels.shape[::-1]), self.names, masks)


def _load_image(source: Path | Image.Image, size: tuple[int, int]) -> Image.Image:
    return (source if isinstance(source, Image.Image) else read_image(source, size)).resize(size)
