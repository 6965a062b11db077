"""The region proposal network."""

from dataclasses import dataclass
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...config import ModelConfig
from ...runtime.cuda_graphs import cache_constant
from ..conv_fusion import FusedConv
from ..ops.boxes import clip_boxes, decode_deltas, gather_per_image
from ..ops.nms import compute_nms_mask
from ..ops.roi_align import FeaturePyramid

PROPOSAL_NMS_IOU = 0.7


@dataclass
class Proposals:
    boxes: Tensor  # [B, N, 4]
    objectness: Tensor  # [B, N]
    anchor_indices: Tensor  # [B, N]
    is_valid: Tensor  # [B, N]


@cache_constant
def _generate_anchors(
    shapes: tuple[torch.Size, ...], strides: tuple[int, ...], config: ModelConfig, device: torch.device
) -> tuple[Tensor, Tensor]:
    anchor_types, anchors, locations = product(config.anchor_scales, config.anchor_ratios), [], []
    half_sizes = torch.tensor([(scale / ratio**0.5, scale * ratio**0.5) for scale, ratio in anchor_types]) / 2
    for level, ((height, width), stride) in enumerate(zip(shapes, strides, strict=True)):
        yx = torch.stack(torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij"), -1).flatten(0, 1)
        centers = yx.flip(1)[:, None] + 0.5
        anchors.append(stride * torch.cat([centers - half_sizes, centers + half_sizes], -1).flatten(0, 1))
        locations.append(F.pad(yx, (1, 0), value=level))
    return torch.cat(anchors).to(device), torch.cat(locations).to(device)


class RPN(nn.Module):
    """Only sampled anchors have a loss. So the head runs densely without gradients, and again at those with them."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.anchors_per_location = config, len(config.anchor_scales) * len(config.anchor_ratios)
        self.conv = FusedConv(config.channels, config.channels, 3, padding=1, activation="relu")
        self.predictor = nn.Linear(config.channels, self.anchors_per_location * 5)
        for layer in (self.conv, self.predictor):
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.zeros_(layer.get_parameter("bias"))

    def get_anchors(self, pyramid: FeaturePyramid) -> tuple[Tensor, Tensor]:
        """Return the anchors [A, 4], ordered by level, location and shape; and each location's level, y and x."""
        shapes = tuple(level.shape[-2:] for level in pyramid.levels)
        return _generate_anchors(shapes, pyramid.strides, self.config, pyramid.flat_features.device)

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        """Return a logit and four deltas [B, anchors, 5] for each level."""
        hidden = (self.conv(level).permute(0, 2, 3, 1) for level in levels)
        return [self.predictor(level).view(level.shape[0], -1, 5) for level in hidden]

    def forward_anchors(self, pyramid: FeaturePyramid, indices: Tensor) -> Tensor:
        """Return the outputs of `forward` at the anchor `indices` [B, K] only."""
        locations = self.get_anchors(pyramid)[1][indices // self.anchors_per_location]
        weight = self.conv.weight.permute(0, 2, 3, 1).flatten(1)
        hidden = F.linear(pyramid.gather_patches(*locations.unbind(-1)), weight, self.conv.bias).relu_()
        outputs = self.predictor(hidden).unflatten(-1, (self.anchors_per_location, 5))
        return outputs.take_along_dim((indices % self.anchors_per_location)[..., None, None], 2)[:, :, 0].float()

    @torch.no_grad()
    def generate_proposals(self, pyramid: FeaturePyramid, sizes: Tensor, max_proposals: int) -> Proposals:
        anchors, per_level, start = self.get_anchors(pyramid)[0], [], 0
        for outputs in self(pyramid.levels):
            logits, indices = outputs[..., 0].float().topk(min(max_proposals, outputs.shape[1]))
            boxes = decode_deltas(gather_per_image(outputs, indices)[..., 1:], anchors[start + indices])
            boxes = clip_boxes(boxes, sizes).nan_to_num_()
            is_valid = (boxes[..., 2:] - boxes[..., :2] > 1e-2).all(-1) & compute_nms_mask(boxes, PROPOSAL_NMS_IOU)
            per_level.append((boxes, logits.masked_fill(~is_valid, -torch.inf), start + indices))
            start += outputs.shape[1]
        boxes, logits, indices = (torch.cat(column, 1) for column in zip(*per_level, strict=True))
        logits, top = logits.topk(min(max_proposals, logits.shape[1]))
        boxes, indices = gather_per_image(boxes, top), gather_per_image(indices, top)
        return Proposals(boxes, logits.sigmoid(), indices, logits > -torch.inf)
