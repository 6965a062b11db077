"""A model's input.

Shape letters, here and in `models` and `methods`:
    B images   G targets per image, padded   C classes (the background is class C)   H heads
    A anchors  R RoIs per image              D feature width                         S mask resolution
Boxes are xyxy in fp32, in pixels of the resized image.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..runtime.cuda_graphs import TensorBatch
from .transforms import Transform

PADDING, OBJECT, IGNORE = range(3)  # the roles of a target


@dataclass(kw_only=True)
class Targets(TensorBatch):
    boxes: Tensor  # [B, G, 4]
    labels: Tensor  # [B, G]
    roles: Tensor  # [B, G]
    is_ground_truth: Tensor  # [B, G] false for a pseudo-label, whose box is not regressed
    weights: Tensor  # [B, G] of its class and objectness losses; below 1 for an uncertain pseudo-label

    def concatenate(self, other: "Targets") -> "Targets":
        return Targets(**{name: torch.cat([value, vars(other)[name]], 1) for name, value in vars(self).items()})


@dataclass(kw_only=True)
class Batch(TensorBatch):
    images: Tensor  # [B, height, width, 3] uint8, padded at the right and the bottom
    rows: Tensor  # [B] image rows in the dataset
    transform: Transform
    seeds: Tensor  # [B] for sampling anchors and RoIs
    is_readable: Tensor  # [B] false for an image whose file is corrupt
    annotated: Tensor  # [B, C] C⁺
    heads: Tensor  # [B] the classification head of the image's label set
    targets: Targets
    masks: Tensor | None = None  # [B, G, 2, S, S] binary, within each ground-truth box: the object and void pixels
    has_mask: Tensor | None = None  # [B, G] where false, `masks` fills the box
    masked_fraction: Tensor | None = None  # of the global batch's images, over all ranks and micro-batches
    errors: tuple[tuple[int, str], ...] = ()  # the row and the error message of each unreadable image
