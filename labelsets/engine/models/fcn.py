"""A fully convolutional network for semantic segmentation."""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..config import Config
from ..data.semantic import OUTPUT_STRIDE, SemanticBatch
from .base import Model
from .weight_transfer import copy_shared_weights


class FCN(Model):
    def __init__(self, config: Config, class_count: int, heads: Sequence[Sequence[int]], load_backbone: bool) -> None:
        super().__init__(config, class_count, heads, load_backbone)
        width = config.model.channels
        self.head = nn.Sequential(nn.ReLU(), nn.Conv2d(width, width, 3, padding=1), nn.ReLU())
        self.classifier = nn.Conv2d(width, class_count + 1, 1)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor, sizes: Tensor | None = None) -> Tensor:
        """Return fp32 logits [B, C + 1, h, w]. `sizes` is as for the backbone."""
        *finer_levels, merged = self.backbone(images, sizes)
        for level in reversed(finer_levels):
            merged = level + F.interpolate(merged, level.shape[2:], mode="bilinear")
        output_size = images.shape[1] // OUTPUT_STRIDE, images.shape[2] // OUTPUT_STRIDE
        return F.interpolate(self.classifier(self.head(merged)).float(), output_size, mode="bilinear")

    def compute_losses(self, batch: SemanticBatch, policy: Callable[..., dict[str, Tensor]]) -> dict[str, Tensor]:
        logits = self(batch.images, batch.transform.sizes)
        with torch.autocast(logits.device.type, enabled=False):
            return policy(batch, logits)

    @torch.no_grad()
    def transfer_weights(self, source: Self, source_labels: np.ndarray) -> None:
        copy_shared_weights(source.state_dict(), self.state_dict(), ("classifier.",))
        labels = torch.tensor([*source_labels.tolist(), source.class_count])  # the background is last
        for target, values in zip(self.classifier.parameters(), source.classifier.parameters(), strict=True):
            target[labels >= 0] = values[labels[labels >= 0]]
