"""A timm model with a feature pyramid network."""

import timm

from ....errors import LabelsetsError
from ...config import Config
from .base import Backbone
from .conv import ConvBackbone
from .feature_cache import FeatureCache
from .vit import ViTBackbone, is_vit


def create_backbone(config: Config, *, load_weights: bool) -> Backbone:
    if not timm.is_model(config.model.backbone):
        raise LabelsetsError(f"timm has no backbone named {config.model.backbone!r}")
    if is_vit(config.model.backbone):
        return ViTBackbone(config.model, load_weights, FeatureCache(int(config.cache_gigabytes * 1e9)))
    return ConvBackbone(config.model, load_weights)
