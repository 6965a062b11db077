"""Faster R-CNN, with an optional mask head."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ...config import Config, ModelConfig
from ...data.batch import Batch
from ..base import BatchedDetections, DetectionModel, LossPolicy
from ..ops.boxes import clip_boxes, decode_deltas, gather_per_image, get_batch_indices
from ..ops.export import is_exportable
from ..ops.roi_align import FeaturePyramid
from ..weight_transfer import copy_class_rows, copy_shared_weights
from .box_head import DELTA_WEIGHTS, BoxHead
from .criterion import compute_detection_losses, compute_mask_loss, sample_rois
from .mask_head import MaskHead
from .refiner import REFINER_DELTA_WEIGHTS, BoxRefiner
from .rpn import RPN

CANDIDATES_PER_DETECTION = 10  # the (RoI, class) pairs that enter NMS, for each detection that may leave it
REFINER_NMS_IOU = 0.7  # removes the near-duplicates before refinement, which then chooses among the rest
CLASS_SPECIFIC_WEIGHTS = ("box_head.classifier.", "box_head.regressor.", "mask_head.kernels")


class RCNN(DetectionModel):
    def __init__(self, config: Config, class_count: int, heads: Sequence[Sequence[int]], load_backbone: bool) -> None:
        super().__init__(config, class_count, heads, load_backbone)
        self.strides = (*self.config.strides, *[2 * self.config.strides[-1]] * self.config.extra_level)
        self.rpn = RPN(self.config)
        self.box_head = BoxHead(self.config, class_count, heads)
        self.mask_head = MaskHead(config.masks, self.config, class_count) if config.with_masks else None
        self.refiner = BoxRefiner(self.config) if self.config.refine_boxes else None
        self.has_mask_head, self.is_frozen = config.with_masks, bool(config.freeze_detector)
        if self.is_frozen:
            for module in self.children():
                if module is not self.mask_head:
                    module.requires_grad_(False)
        self.to(memory_format=torch.channels_last)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.is_frozen:
            self.backbone.eval()
        return self

    def extract_features(self, images: Tensor) -> FeaturePyramid:
        return FeaturePyramid(self.backbone(images), self.strides)

    def extract_box_features(self, features: FeaturePyramid, boxes: Tensor) -> Tensor:
        return self.box_head.forward_rois(features, boxes)[0]

    def compute_losses(self, batch: Batch, policy: LossPolicy) -> dict[str, Tensor]:
        pyramid = FeaturePyramid(self.backbone(batch.images, batch.transform.sizes), self.strides)
        proposals = self.rpn.generate_proposals(pyramid, batch.transform.sizes, self.config.train_proposals)
        inputs = self.box_head, pyramid, batch, sample_rois(proposals, batch, self.config)
        losses = {} if self.is_frozen else compute_detection_losses(self.rpn, self.refiner, *inputs, policy)
        if self.mask_head is not None:
            losses["mask_loss"] = compute_mask_loss(self.mask_head, *inputs)
        return losses

    @torch.no_grad()
    def predict(
        self, features: FeaturePyramid, sizes: Tensor, limits: ModelConfig, min_score: float = 0, masks: bool = True
    ) -> BatchedDetections:
        proposals = self.rpn.generate_proposals(features, sizes, limits.test_proposals)
        _, all_logits, deltas = self.box_head.forward_rois(features, proposals.boxes)
        scores = (self.box_head.compute_scores(all_logits) * proposals.is_valid[..., None]).flatten(1)
        scores, pairs = scores.topk(min(CANDIDATES_PER_DETECTION * limits.max_detections, scores.shape[1]))
        rois, labels = pairs // self.class_count, pairs % self.class_count
        deltas = deltas[get_batch_indices(rois), rois, self.box_head.box_rows[:, labels]]  # [H, B, N, 4]
        boxes = decode_deltas(deltas, gather_per_image(proposals.boxes, rois), DELTA_WEIGHTS)
        detections = BatchedDetections(boxes=self.box_head.average_heads(boxes, labels), labels=labels, scores=scores)
        detections = self._clip_and_filter(detections, sizes, min_score)
        if self.refiner is not None:
            detections = detections.apply_nms(2 * limits.max_detections, REFINER_NMS_IOU)
            outputs = _map_detections(partial(self.refiner.forward_rois, features), detections)
            boxes = decode_deltas(outputs[..., :4], detections.boxes, REFINER_DELTA_WEIGHTS)
            detections.boxes, detections.scores = boxes, detections.scores * outputs[..., 4].sigmoid().sqrt()
            detections = self._clip_and_filter(detections, sizes, min_score)
        detections = detections.apply_nms(limits.max_detections)
        if masks and self.mask_head is not None:
            predict_masks = partial(self.mask_head.forward_rois, features, box_head=self.box_head)
            detections.masks = _map_detections(predict_masks, detections, detections.labels).sigmoid()
        return detections

    def _clip_and_filter(self, detections: BatchedDetections, sizes: Tensor, min_score: float) -> BatchedDetections:
        """Clip the boxes to the images, and turn empty boxes and low scores into padding."""
        boxes, scores = clip_boxes(detections.boxes, sizes), detections.scores
        is_kept = (scores >= max(min_score, self.config.min_score)) & (boxes[..., 2:] > boxes[..., :2]).all(-1)
        return replace(detections, boxes=boxes, scores=scores * is_kept)

    @torch.no_grad()
    def transfer_weights(self, source: Self, source_labels: np.ndarray) -> None:
        old, new = source.state_dict(), self.state_dict()
        has_same_mask_head = source.mask_head and self.mask_head and source.mask_head.config == self.mask_head.config
        copy_shared_weights(old, new, CLASS_SPECIFIC_WEIGHTS + (() if has_same_mask_head else ("mask_head.",)))
        labels = torch.tensor([*source_labels.tolist(), source.class_count])  # the background is last
        for layer, table in (("classifier", "class_rows"), ("regressor", "box_rows")):
            old_rows, new_rows = (model.box_head.get_buffer(table).cpu() for model in (source, self))
            for name in (f"box_head.{layer}.weight", f"box_head.{layer}.bias"):
                copy_class_rows(old[name], old_rows, new[name], new_rows, labels[: new_rows.shape[1]])
        if has_same_mask_head and (name := "mask_head.kernels") in new:
            rows = labels[:-1] if max(len(new[name]), len(old[name])) > 1 else torch.tensor([0])
            new[name][rows >= 0] = old[name].to(new[name])[rows[rows >= 0]]


def _map_detections(function: Callable[..., Tensor], detections: BatchedDetections, *columns: Tensor) -> Tensor:
    """Return `function(boxes, batch_indices, *columns)` of the flattened detections, as [B, N, ...]."""
    is_valid = detections.scores > 0
    rows = slice(None) if is_exportable() else is_valid.flatten()  # skipping the padding makes shapes dynamic
    values = function(*(c.flatten(0, 1)[rows] for c in (detections.boxes, get_batch_indices(is_valid), *columns)))
    padded = values.new_zeros(is_valid.numel(), *values.shape[1:])
    padded[rows] = values
    return padded.unflatten(0, is_valid.shape)
