"""A second, class-agnostic cascade stage that corrects a detection's box and estimates how well it then fits."""

import torch
from torch import Tensor, nn

from ...config import ModelConfig
from ..ops.roi_align import FeaturePyramid, assign_levels

REFINER_DELTA_WEIGHTS = (20.0, 10.0)
POOL_SIZE, HIDDEN_WIDTH = 7, 256
MARGIN = 0.15  # of the box size, pooled on each side so that an object's edge outside the box is visible


class BoxRefiner(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.strides, self.pool_cells = config.strides, max(POOL_SIZE, config.pool_cells)
        self.fc = nn.Linear(config.channels * POOL_SIZE**2, HIDDEN_WIDTH)
        self.predictor = nn.Linear(HIDDEN_WIDTH, 5)
        nn.init.normal_(self.predictor.weight, std=0.001)
        nn.init.zeros_(self.predictor.bias)

    def forward(self, pooled: Tensor) -> Tensor:
        return self.predictor(self.fc(pooled.flatten(1)).relu_()).float()

    def forward_rois(self, pyramid: FeaturePyramid, boxes: Tensor, batch_indices: Tensor) -> Tensor:
        """Return [N, 5] for `boxes` [N, 4]: four deltas, and the logit of 2 · IoU − 1 for the corrected box."""
        margins = MARGIN * (boxes[:, 2:] - boxes[:, :2])
        regions = boxes + torch.cat([-margins, margins], 1)
        levels = assign_levels(regions, self.strides, self.pool_cells)
        return self(pyramid.roi_align(regions, batch_indices, levels, POOL_SIZE))
