"""What all backbones share: creating the timm model, normalizing its input, and the FPN's top-down pathway."""

import logging
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Self

import timm
import torch
from torch import Tensor, nn

from ....errors import LabelsetsError
from ...config import ModelConfig
from ..conv_fusion import FusedConv
from .feature_cache import CacheUsage


class Backbone(nn.Module, ABC):
    """Maps uint8 images [B, H, W, 3] to channels-last feature maps of equal width, finest first."""

    mean: Tensor
    gain: Tensor
    body_width: int  # of the last map of `forward_body`
    output: nn.ModuleList

    def __init__(self, config: ModelConfig, load_weights: bool, **timm_options: Any) -> None:
        super().__init__()
        self.body = _create_body(config, load_weights, timm_options)
        self.has_extra_level, self.is_pretrained = config.extra_level, config.weights != "random"
        self.cache_usage = CacheUsage()
        self.register_buffer("mean", 255 * torch.tensor(self.body.pretrained_cfg["mean"]))
        self.register_buffer("gain", 1 / (255 * torch.tensor(self.body.pretrained_cfg["std"])))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        # Batches are too small and too correlated to improve on the pretrained batch norm statistics.
        self.body.train(mode and not self.is_pretrained)
        return self

    def normalize_images(self, images: Tensor) -> Tensor:
        """Return the timm model's input [B, 3, H, W]."""
        width = images.shape[2]  # normalize full rows, because broadcasting over three channels does not vectorize
        normalized = images.flatten(2).float().sub_(self.mean.repeat(width)).mul_(self.gain.repeat(width))
        return normalized.view(images.shape).permute(0, 3, 1, 2)

    @abstractmethod
    def forward_body(self, images: Tensor) -> list[Tensor]:
        """Return the timm model's feature maps, shallowest first."""

    @abstractmethod
    def forward_lateral(self, images: Tensor, sizes: Tensor | None) -> list[Tensor]:
        """Return the FPN's input for each stride."""

    def forward(self, images: Tensor, sizes: Tensor | None = None) -> list[Tensor]:
        """`sizes` [B, 2] are the widths and heights without padding, for a batch in which they differ."""
        merged = None
        levels: list[Tensor] = []
        for projected, output in reversed(list(zip(self.forward_lateral(images, sizes), self.output, strict=True))):
            merged = projected if merged is None else _add_upsampled(projected, merged)
            levels.insert(0, output(merged))
        if self.has_extra_level:
            levels.append(levels[-1][:, :, ::2, ::2].contiguous(memory_format=torch.channels_last))
        return levels


def create_output_convs(config: ModelConfig) -> nn.ModuleList:
    return nn.ModuleList(FusedConv(config.channels, config.channels, 3, padding=1) for _ in config.strides)


def initialize_linear_convs(*convs: Any) -> None:
    """Initialize convolutions that have no activation, so that they preserve the variance."""
    for conv in convs:
        nn.init.kaiming_uniform_(conv.weight, a=1)
        nn.init.zeros_(conv.bias)


def _add_upsampled(fine: Tensor, coarse: Tensor) -> Tensor:
    """Return `fine` plus the nearest-neighbor upsampling of `coarse`, without materializing the latter."""
    height, width = coarse.shape[2:]
    blocks = fine.permute(0, 2, 3, 1).unflatten(2, (width, -1)).unflatten(1, (height, -1))
    return (blocks + coarse.permute(0, 2, 3, 1)[:, :, None, :, None]).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)


def _create_body(config: ModelConfig, load_weights: bool, timm_options: dict[str, Any]) -> Any:
    pretrained = load_weights and config.weights != "random"
    path = config.weights if pretrained and config.weights != "pretrained" else None
    if path and not Path(path).is_file():
        raise LabelsetsError(f"{path}: no such weights file")
    logging.getLogger("timm").setLevel(logging.ERROR)  # timm warns about the unused classifier weights
    try:
        overlay = {"file": path} if path else None
        return timm.create_model(config.backbone, pretrained, pretrained_cfg_overlay=overlay, **timm_options)
    except Exception as error:  # the hub client and the weight readers raise many exception types
        cause = str(error).strip().partition("\n")[0][:120]
        if pretrained and not path:
            raise LabelsetsError(
                f"cannot download the weights of {config.backbone} ({cause}); "
                "give a file with --set model.weights=FILE, or train from model.weights=random"
            ) from error
        raise LabelsetsError(f"cannot create {config.backbone} from {config.weights} weights: {cause}") from error
