"""A vision transformer as a backbone. Frozen on a CPU, it computes each image's features once."""

import hashlib
from functools import cached_property, partial

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....errors import LabelsetsError
from ...config import ModelConfig
from ...data.transforms import compute_padded_sizes
from ..conv_fusion import FusedConv
from ..ops.export import is_exportable
from .base import Backbone, create_output_convs, initialize_linear_convs
from .feature_cache import FeatureCache

TOKEN_STRIDE = 16  # in input pixels; the input is resampled for a model with another patch size
TAP_COUNT = 4  # the evenly spaced blocks whose outputs are used
FEATURE_VERSION = 1  # a part of every cache key; increment it when `compute_tokens` changes


def is_vit(name: str) -> bool:
    return timm.models.is_model_in_modules(name, ("vision_transformer", "deit", "eva"))


class ViTBackbone(Backbone):
    def __init__(self, config: ModelConfig, load_weights: bool, cache: FeatureCache) -> None:
        super().__init__(config, load_weights, num_classes=0, dynamic_img_size=True)
        if not set(config.strides) <= {4, 8, 16, 32}:
            raise LabelsetsError(f"{config.backbone} has feature maps of strides 4 to 32, not {list(config.strides)}")
        self.config, self.cache, self.body_width = config, cache, self.body.embed_dim
        self.cache_usage = cache.usage
        depth = len(self.body.blocks)
        self.block_indices = sorted({-(-depth * (tap + 1) // TAP_COUNT) - 1 for tap in range(TAP_COUNT)})
        self.is_frozen = self.is_pretrained and config.frozen_stride >= TOKEN_STRIDE
        for name, parameter in self.body.named_parameters():  # the final norm and the pooling are not used
            parameter.requires_grad_(not self.is_frozen and not name.startswith(("norm.", "fc_norm.", "attn_pool.")))
        self.output = create_output_convs(config)
        self.projection = nn.Linear(len(self.block_indices) * self.body_width, width := 3 * config.channels)
        self.norm = nn.LayerNorm(width)
        # A level that is finer than the tokens gets several locations from each token.
        self.lateral = nn.ModuleList(
            FusedConv(width, config.channels * max(1, TOKEN_STRIDE // stride) ** 2, 1) for stride in config.strides
        )
        initialize_linear_convs(*self.lateral, *self.output)

    def compute_tokens(self, images: Tensor) -> Tensor:
        """Return the normalized outputs of the tapped blocks [B, H / 16, W / 16, taps · body_width]."""
        inputs, patch_size = self.normalize_images(images), self.body.patch_embed.patch_size[0]
        if patch_size != TOKEN_STRIDE:
            size = [length // TOKEN_STRIDE * patch_size for length in inputs.shape[2:]]
            inputs = F.interpolate(inputs, size, mode="bicubic")
        maps = self.body.forward_intermediates(inputs, indices=self.block_indices, intermediates_only=True)
        return torch.cat([F.layer_norm(tokens.permute(0, 2, 3, 1), [self.body_width]) for tokens in maps], -1)

    @cached_property
    def weights_digest(self) -> bytes:
        """It is evaluated by the first forward pass, after any weights have been loaded."""
        digest = hashlib.sha256(f"{FEATURE_VERSION} {self.config.backbone}".encode())
        for tensor in (self.mean, self.gain, *self.body.state_dict().values()):
            digest.update(tensor.contiguous().numpy())
        return digest.digest()

    @torch.compiler.disable
    def read_cached_tokens(self, images: Tensor, sizes: Tensor | None) -> Tensor:
        """Return `compute_tokens` of each image alone, rounded to fp16, so that a hit equals a miss bit for bit."""
        batch_size, height, width, _ = images.shape
        token_width = len(self.block_indices) * self.body_width
        tokens = torch.zeros(batch_size, height // TOKEN_STRIDE, width // TOKEN_STRIDE, token_width)
        crop_sizes = [(width, height)] * batch_size if sizes is None else compute_padded_sizes(sizes.int().numpy())
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32
        for index, (width, height) in enumerate(crop_sizes):
            image = images[index, :height, :width].contiguous()
            digest = hashlib.sha256(self.weights_digest + f"{dtype} {width} {height}".encode())
            digest.update(image.numpy())
            values = self.cache.get_or_compute(digest.hexdigest(), partial(self.compute_tokens, image[None]))
            target = tokens[index, : height // TOKEN_STRIDE, : width // TOKEN_STRIDE]
            target.copy_(values.view_as(target))
        return tokens

    def get_tokens(self, images: Tensor, sizes: Tensor | None = None) -> Tensor:
        # A GPU computes the features faster than it could read them.
        is_cached = self.is_frozen and images.device.type == "cpu" and not is_exportable()
        return self.read_cached_tokens(images, sizes) if is_cached else self.compute_tokens(images)

    def forward_body(self, images: Tensor) -> list[Tensor]:
        return list(self.get_tokens(images).permute(0, 3, 1, 2).split(self.body_width, 1))

    def forward_lateral(self, images: Tensor, sizes: Tensor | None) -> list[Tensor]:
        hidden, levels = self.norm(self.projection(self.get_tokens(images, sizes))).permute(0, 3, 1, 2), []
        for stride, lateral in zip(self.config.strides, self.lateral, strict=True):
            if stride > TOKEN_STRIDE:
                levels.append(lateral(F.avg_pool2d(hidden, stride // TOKEN_STRIDE)))
            else:
                levels.append(F.pixel_shuffle(lateral(hidden), TOKEN_STRIDE // stride))
        return levels
