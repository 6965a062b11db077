"""A convolutional network as a backbone."""

import torch
from torch import Tensor, nn

from ....errors import LabelsetsError
from ...config import ModelConfig
from ..conv_fusion import FusedConv, fuse_modules
from .base import Backbone, create_output_convs, initialize_linear_convs

DRY_RUN_SIZE = (96, 64)


class ConvBackbone(Backbone):
    def __init__(self, config: ModelConfig, load_weights: bool) -> None:
        super().__init__(config, load_weights, features_only=True)
        strides, widths = self.body.feature_info.reduction(), self.body.feature_info.channels()
        if not set(config.strides) <= set(strides):
            raise LabelsetsError(f"{config.backbone} has feature maps of strides {strides}, not {list(config.strides)}")
        last_index_by_stride = {stride: index for index, stride in enumerate(strides)}
        self.feature_indices = indices = [last_index_by_stride[stride] for stride in config.strides]
        feature_maps = _dry_run(self.body)
        if any(feature_maps[index].shape[2] * strides[index] != DRY_RUN_SIZE[0] for index in indices):
            raise LabelsetsError(f"{config.backbone}: a feature map is not the image size over a stride of at most 32")
        self.body_width = widths[-1]

        self.lateral = nn.ModuleList(FusedConv(widths[index], config.channels, 1) for index in indices)
        self.output = create_output_convs(config)
        initialize_linear_convs(*self.lateral, *self.output)

        # Random weights are not frozen, and their batch norm layers must train.
        is_pretrained = self.is_pretrained
        frozen = [index for index, stride in enumerate(strides) if is_pretrained and stride <= config.frozen_stride]
        _freeze_parameters(self.body, feature_maps, frozen, indices)
        if is_pretrained:
            fuse_modules(self.body, _dry_run)
        for conv in self.body.modules():
            if is_pretrained and config.freeze_depthwise and isinstance(conv, nn.Conv2d) and conv.groups > 1:
                conv.requires_grad_(False)

    def forward_body(self, images: Tensor) -> list[Tensor]:
        return self.body(self.normalize_images(images))

    def forward_lateral(self, images: Tensor, sizes: Tensor | None) -> list[Tensor]:
        feature_maps = self.forward_body(images)
        return [lateral(feature_maps[index]) for index, lateral in zip(self.feature_indices, self.lateral, strict=True)]


def _dry_run(body: nn.Module) -> list[Tensor]:
    try:
        with torch.enable_grad():
            return body.eval()(torch.zeros(1, 3, *DRY_RUN_SIZE, requires_grad=True))
    except (AssertionError, RuntimeError) as error:
        raise LabelsetsError(
            "this backbone takes images of one size only; choose a convolutional network or a ViT"
        ) from error


def _freeze_parameters(body: nn.Module, feature_maps: list[Tensor], frozen: list[int], used: list[int]) -> None:
    """Freeze the parameters that the `frozen` feature maps depend on, and those that the `used` ones do not."""
    parameters = list(body.parameters())

    def find_dependencies(indices: list[int]) -> list[bool]:
        if not indices:
            return [False] * len(parameters)
        outputs = [feature_maps[index].sum() for index in indices]
        return [g is not None for g in torch.autograd.grad(outputs, parameters, allow_unused=True, retain_graph=True)]

    for parameter, is_frozen, is_used in zip(parameters, *map(find_dependencies, (frozen, used)), strict=True):
        parameter.requires_grad_(is_used and not is_frozen)
