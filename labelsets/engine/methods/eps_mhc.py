"""ε-MHC (Algorithms 7 and 8): drop the loss of background RoIs that another head classifies as a missing class."""

import torch
from torch import Tensor

from ..data.batch import Batch
from ..models.base import DetectionModel
from ..models.rcnn.criterion import BoxHeadOutputs, RoiLossPolicy, Rois
from ..runtime import distributed
from .base import TrainingContext, is_missing
from .baselines import Mhc


class EpsMhc(Mhc, RoiLossPolicy):
    def __init__(self, context: TrainingContext[DetectionModel]) -> None:
        super().__init__(context)
        self.config, self.background = context.config.eps_mhc, context.model.class_count
        # A ring buffer of each class's latest correct scores. Discarded scores go to the background's row.
        self.history = torch.zeros(self.background + 1, self.config.history, device=self.device)
        self.counts = torch.zeros(self.background + 1, dtype=torch.long, device=self.device)
        # Micro-batches are recorded after the step. A full batch is recorded immediately, which a CUDA graph can do.
        self.has_full_batches = distributed.get_world_size() * context.config.accumulate == 1
        self.supports_cuda_graphs = self.has_full_batches
        self.pending: list[tuple[Tensor, Tensor]] = []

    def compute_thresholds(self) -> Tensor:
        """Return the mean of each class's latest correct scores, or infinity before the first."""
        return torch.where(self.counts > 0, self.history.sum(1) / self.counts.clamp(max=self.config.history), torch.inf)

    def select_dropped_rois(self, batch: Batch, rois: Rois, outputs: BoxHeadOutputs) -> Tensor:
        scores, labels = outputs.logits.softmax(-1).max(-1)
        thresholds, is_missing_object = self.compute_thresholds(), torch.zeros_like(rois.is_valid)
        correct_labels = torch.where(labels == rois.labels, rois.labels, self.background)
        if self.has_full_batches:
            self.record_scores(correct_labels.flatten(), scores.flatten())
        else:
            self.pending.append((correct_labels, scores))

        # The image's head predicts background wherever a loss is dropped, so it need not be excluded here.
        for head in range(len(outputs.box_head.class_rows)):
            head_scores, head_labels = outputs.box_head.compute_head_scores(outputs.all_logits, head).max(-1)
            is_missing_object |= is_missing(batch, head_labels) & (head_scores >= thresholds[head_labels])
        is_candidate = rois.is_background & (labels == self.background) & (rois.objectness >= self.config.epsilon)
        return is_candidate & is_missing_object

    def after_step(self) -> None:
        if self.pending:
            columns = zip(*self.pending, strict=True)
            self.record_scores(*(distributed.gather_tensors(torch.cat(column)).flatten() for column in columns))
            self.pending.clear()

    def record_scores(self, labels: Tensor, scores: Tensor) -> None:
        length, (labels, order) = self.config.history, labels.sort(stable=True)
        offsets = torch.searchsorted(labels, torch.arange(self.background + 2, device=labels.device))
        indices = torch.arange(len(labels), device=labels.device)
        rows = torch.where(offsets[labels + 1] - indices <= length, labels, self.background)
        self.history[rows, (self.counts[labels] + indices - offsets[labels]) % length] = scores[order]
        self.history[self.background].zero_()
        self.counts += offsets.diff()

    def state_dict(self) -> dict[str, Tensor]:
        return {"history": self.history, "counts": self.counts}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.history.copy_(state["history"])
        self.counts.copy_(state["counts"])
