"""The mask head. Its variants differ only in the source of each class's final 1 × 1 kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...config import MaskConfig, ModelConfig
from ..conv_fusion import FusedConv
from ..ops.roi_align import FeaturePyramid, assign_levels
from .box_head import BoxHead

TRANSFER_WIDTH = 256


class MaskHead(nn.Module):
    def __init__(self, config: MaskConfig, model: ModelConfig, class_count: int) -> None:
        super().__init__()
        self.config, self.strides, width = config, model.strides, config.channels
        self.convs = nn.ModuleList(
            FusedConv(width if index else model.channels, width, 3, padding=1, activation="relu")
            for index in range(config.depth)
        )
        # This 1 × 1 convolution is equivalent to a transposed 2 × 2 convolution of stride 2.
        self.upsample = FusedConv(width, 4 * width, 1, activation="relu")
        for index, layer in enumerate((*self.convs, self.upsample)):
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.get_parameter("bias"))
            if 0 < index < config.depth:
                layer.weight.data /= config.depth  # residual layers start small, so that a deep head trains

        if config.head == "transfer":
            self.transfer = nn.Sequential(
                nn.Linear(5 * model.hidden, TRANSFER_WIDTH), nn.LeakyReLU(), nn.Linear(TRANSFER_WIDTH, width + 1)
            )
            self.agnostic = nn.Sequential(
                nn.Linear(model.channels * config.pool_size**2, TRANSFER_WIDTH),
                nn.ReLU(),
                nn.Linear(TRANSFER_WIDTH, (2 * config.pool_size) ** 2),
            )
        else:
            kernel_count = class_count if config.head == "per-class" else 1
            self.kernels = nn.Parameter(0.001 * torch.randn(kernel_count, width + 1))

    def forward(self, pooled: Tensor, kernels: Tensor) -> Tensor:
        """Return logits [N, S, S] for pooled RoIs [N, S/2, S/2, D], each with its kernel and bias [N, width + 1]."""
        roi_count, size = pooled.shape[:2]
        hidden = self.convs[0](pooled.permute(0, 3, 1, 2))
        for conv in self.convs[1:]:
            hidden = hidden + conv(hidden)
        hidden = self.upsample(hidden).permute(0, 2, 3, 1).reshape(roi_count, 4 * size**2, self.config.channels)
        logits = (kernels[:, None, :-1] @ hidden.transpose(1, 2)).float() + kernels[:, -1:, None]
        logits = logits.view(roi_count, size, size, 2, 2).transpose(2, 3).reshape(roi_count, 2 * size, 2 * size)
        if self.config.head == "transfer":
            logits = logits + self.agnostic(pooled.flatten(1)).view_as(logits)
        return logits

    def forward_rois(
        self, pyramid: FeaturePyramid, boxes: Tensor, batch_indices: Tensor, labels: Tensor, box_head: BoxHead
    ) -> Tensor:
        """Pool `boxes` [N, 4] and return the logits for their `labels`."""
        size = self.config.pool_size
        pooled = pyramid.roi_align(boxes, batch_indices, assign_levels(boxes, self.strides, size), size)
        if self.config.head == "transfer":
            return self(pooled, F.embedding(labels, self.transfer(box_head.get_class_weights())))
        return self(pooled, F.embedding(labels * (self.config.head == "per-class"), self.kernels))
