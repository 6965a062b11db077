"""The one geometric transform between original images and model inputs: a resize, then a horizontal flip."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import horizontal_flip

from ..config import InputConfig
from ..runtime.cuda_graphs import TensorBatch

SIZE_DIVISOR = 32  # the backbone's largest stride


@dataclass(kw_only=True)
class Transform(TensorBatch):
    """The parameters for each of a batch's B images. It applies to images, boxes and masks, and is invertible."""

    sizes: Tensor  # [B, 2] width and height after resizing, without padding
    scales: Tensor  # [B, 2] resized size over original size
    is_flipped: Tensor  # [B]

    @classmethod
    def from_sizes(cls, original_sizes: np.ndarray, sizes: np.ndarray, is_flipped: np.ndarray) -> "Transform":
        resized, scales = (torch.tensor(values, dtype=torch.float32) for values in (sizes, sizes / original_sizes))
        return cls(sizes=resized, scales=scales, is_flipped=torch.tensor(is_flipped))

    def apply_to_image(self, batch_index: int, image: Image.Image) -> Image.Image:
        size = self.sizes[batch_index].int().tolist()
        return self.flip_plane(batch_index, image.resize(size, Image.Resampling.BILINEAR, reducing_gap=3))

    def flip_plane[T: (Tensor, Image.Image)](self, batch_index: int, plane: T) -> T:
        """Transform or invert an image or masks [..., H, W] that span the image or a box, and so need no resizing."""
        return horizontal_flip(plane) if self.is_flipped[batch_index] else plane

    def apply_to_boxes(self, boxes: Tensor) -> Tensor:
        """Map xyxy `boxes` [B, N, 4] from original pixels to model input pixels."""
        return self._flip_boxes(boxes * self.scales.repeat(1, 2)[:, None])

    def invert_boxes(self, boxes: Tensor) -> Tensor:
        return self._flip_boxes(boxes) / self.scales.repeat(1, 2)[:, None]

    def _flip_boxes(self, boxes: Tensor) -> Tensor:
        x1, y1, x2, y2 = boxes.unbind(-1)
        width = self.sizes[:, :1]
        return torch.where(self.is_flipped[:, None, None], torch.stack([width - x2, y1, width - x1, y2], -1), boxes)


def compute_input_sizes(original_sizes: np.ndarray, config: InputConfig, scale: float = 1.0) -> np.ndarray:
    """Return the widths and heights [N, 2] to which images of `original_sizes` are resized."""
    factor = scale * np.minimum(config.short_side / original_sizes.min(1), config.max_side / original_sizes.max(1))
    multiple = SIZE_DIVISOR if config.stretch else 1
    return np.maximum(np.round(original_sizes * factor[:, None] / multiple), 1).astype(np.int64) * multiple


def compute_padded_sizes(sizes: np.ndarray) -> np.ndarray:
    return -(-sizes // SIZE_DIVISOR) * SIZE_DIVISOR
