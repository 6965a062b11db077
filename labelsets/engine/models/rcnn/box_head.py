"""The box head: two shared layers, then a classifier and a regressor for each head."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...config import ModelConfig
from ..ops.boxes import get_batch_indices
from ..ops.roi_align import FeaturePyramid, assign_levels

DELTA_WEIGHTS = (10.0, 5.0)


class BoxHead(nn.Module):
    """The heads are slices of one layer, so all are in the autograd graph whichever label sets a batch contains."""

    class_rows: Tensor  # [H, C + 1] the classifier's row for a head and a class, or -1
    box_rows: Tensor  # [H, C] the regressor's group of four rows, or -1

    def __init__(self, config: ModelConfig, class_count: int, heads: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.config, has_class = config, torch.zeros(len(heads), class_count + 1, dtype=torch.bool)
        for head, labels in enumerate(heads):
            has_class[head, [*labels, class_count]] = True
        shared_box_rows = torch.where(has_class[:, :-1], torch.arange(len(heads))[:, None], -1)
        box_rows = _enumerate_true(has_class[:, :-1]) if config.class_boxes else shared_box_rows
        self.register_buffer("class_rows", _enumerate_true(has_class), persistent=False)
        self.register_buffer("box_rows", box_rows, persistent=False)

        self.fc1 = nn.Linear(config.channels * config.pool_size**2, config.hidden)
        self.fc2 = nn.Linear(config.hidden, config.hidden)
        self.classifier = nn.Linear(config.hidden, int(self.class_rows.max()) + 1)
        self.regressor = nn.Linear(config.hidden, 4 * (int(box_rows.max()) + 1))
        nn.init.normal_(self.classifier.weight, std=0.01)
        nn.init.normal_(self.regressor.weight, std=0.001)
        for layer in (self.fc1, self.fc2):
            nn.init.kaiming_uniform_(layer.weight, a=1)
        for layer in (self.fc1, self.fc2, self.classifier, self.regressor):
            nn.init.zeros_(layer.bias)

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the fc2 features, all heads' logits and deltas [B, R, groups, 4] for pooled RoIs [B, R, ·]."""
        features = self.fc2(self.fc1(pooled).relu_()).relu_()
        # The outputs are fp32, because bf16 is too coarse to rank detections.
        with torch.autocast(features.device.type if not features.is_meta else "cpu", enabled=False):
            features = features.float()
            return features, self.classifier(features), self.regressor(features).unflatten(-1, (-1, 4))

    def forward_rois(self, pyramid: FeaturePyramid, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Pool `boxes` [B, R, 4] and apply `forward`."""
        flat_boxes = boxes.flatten(0, 1)
        levels = assign_levels(flat_boxes, self.config.strides, self.config.pool_cells)
        pooled = pyramid.roi_align(flat_boxes, get_batch_indices(boxes).flatten(), levels, self.config.pool_size)
        return self(pooled.view(*boxes.shape[:2], -1))

    def select_logits(self, all_logits: Tensor, heads: Tensor) -> Tensor:
        """Return each image's logits [B, R, C + 1] from its head in `heads` [B], with -inf for absent classes."""
        rows = self.class_rows[heads][:, None].expand(-1, all_logits.shape[1], -1)
        return all_logits.gather(2, rows.clamp(min=0)).masked_fill(rows < 0, -torch.inf)

    def compute_head_scores(self, all_logits: Tensor, head: int) -> Tensor:
        """Return one head's probabilities [B, R, C + 1] for every image."""
        return self.select_logits(all_logits, self.class_rows.new_full(all_logits.shape[:1], head)).softmax(-1)

    def compute_scores(self, all_logits: Tensor) -> Tensor:
        """Return each class's probability [B, R, C], averaged over the heads that have the class."""
        total = sum(self.compute_head_scores(all_logits, head) for head in range(len(self.class_rows)))
        return (total / (self.class_rows >= 0).sum(0).clamp(min=1))[..., :-1]

    def average_heads(self, values: Tensor, labels: Tensor) -> Tensor:
        """Average `values` [H, *labels.shape, ·] over the heads that have each label."""
        has_class = (self.box_rows[:, labels] >= 0)[..., None]
        return (values * has_class).sum(0) / has_class.sum(0).clamp(min=1)

    def get_class_weights(self) -> Tensor:
        """Return each class's classifier and regressor weights [C, 5 · D], detached."""
        classifier = F.embedding(self.class_rows[:, :-1].clamp(min=0), self.classifier.weight)
        regressor = F.embedding(self.box_rows.clamp(min=0), self.regressor.weight.view(-1, 4 * classifier.shape[-1]))
        labels = torch.arange(self.box_rows.shape[1], device=classifier.device)
        return self.average_heads(torch.cat([classifier, regressor], -1), labels).detach()


def _enumerate_true(mask: Tensor) -> Tensor:
    return torch.where(mask, mask.flatten().cumsum(0).view_as(mask) - 1, -1)
