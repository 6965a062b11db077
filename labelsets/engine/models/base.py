"""The interfaces through which training, inference and the methods use a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..config import Config, ModelConfig
from ..data.batch import Batch
from ..runtime.cuda_graphs import TensorBatch
from .backbones import create_backbone
from .ops.boxes import gather_per_image
from .ops.nms import compute_class_nms_mask

DETECTION_NMS_IOU = 0.5


@dataclass(kw_only=True)
class Assignment:
    """The targets that a detector assigned to its R training samples per image, such as RoIs."""

    labels: Tensor  # [B, R] C for the background
    target_indices: Tensor  # [B, R] the target with the highest IoU
    is_positive: Tensor  # [B, R]
    is_valid: Tensor  # [B, R] false for padding

    @property
    def is_background(self) -> Tensor:
        return self.is_valid & ~self.is_positive


class LossPolicy(Protocol):
    """The part of a detector's loss that a method defines."""

    def compute_class_loss(self, batch: Batch, assignment: Assignment, logits: Tensor) -> Tensor:
        """Return each sample's classification loss [B, R], given `logits` [B, R, C + 1]."""


@dataclass(kw_only=True)
class BatchedDetections(TensorBatch):
    """Each image's detections, by descending score. A score of 0 marks padding."""

    boxes: Tensor  # [B, N, 4]
    labels: Tensor  # [B, N]
    scores: Tensor  # [B, N]
    masks: Tensor | None = None  # [B, N, S, S] probabilities within the box

    def apply_nms(self, max_detections: int, iou: float = DETECTION_NMS_IOU) -> Self:
        """Suppress duplicates within each class, and keep at most `max_detections` per image."""
        scores = self.scores * compute_class_nms_mask(self.boxes, self.scores, self.labels, iou)
        scores, indices = scores.topk(min(max_detections, scores.shape[1]))
        return replace(self.map(lambda column: gather_per_image(column, indices)), scores=scores)


def merge_detections(per_model: list[BatchedDetections], max_detections: int) -> BatchedDetections:
    """Combine the detections of several models, with NMS for the classes that they have in common."""
    if len(per_model) == 1:
        return per_model[0]
    names = [name for name, column in vars(per_model[0]).items() if column is not None]
    columns = {name: torch.cat([getattr(detections, name) for detections in per_model], 1) for name in names}
    return BatchedDetections(**columns).apply_nms(max_detections)


class Model(nn.Module, ABC):
    """A network for `class_count` classes. `heads` lists the labels of each classification head."""

    def __init__(self, config: Config, class_count: int, heads: Sequence[Sequence[int]], load_backbone: bool) -> None:
        super().__init__()
        self.config, self.class_count = config.model, class_count
        self.backbone = create_backbone(config, load_weights=load_backbone)

    def get_backbone_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that may be pretrained, which have a separate learning rate."""
        return list(self.backbone.body.parameters())

    @abstractmethod
    def compute_losses(self, batch: Any, policy: Any) -> dict[str, Tensor]:
        """Return the losses, whose names end in `_loss`, and counts for the log. `policy` is the method."""

    @abstractmethod
    def transfer_weights(self, source: Self, source_labels: np.ndarray) -> None:
        """Copy the weights of `source`. `source_labels` has each class's label there, or -1 for a new class."""


class DetectionModel(Model):
    """Calling it maps uint8 images [B, H, W, 3] and their sizes [B, 2] to the columns of `BatchedDetections`."""

    has_mask_head: bool

    @abstractmethod
    def extract_features(self, images: Tensor) -> Any:
        """Return the image features that `predict` and `extract_box_features` take."""

    @abstractmethod
    def extract_box_features(self, features: Any, boxes: Tensor) -> Tensor:
        """Return a feature vector [B, N, `config.hidden`] for each of `boxes` [B, N, 4]."""

    @abstractmethod
    def predict(
        self, features: Any, sizes: Tensor, limits: ModelConfig, min_score: float = 0, masks: bool = True
    ) -> BatchedDetections:
        """Detect objects in input pixels. `limits` gives `test_proposals` and `max_detections`."""

    def forward(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.predict(self.extract_features(images), sizes, self.config).list_tensors())
