"""The hooks of a method. A method overrides those in which it differs from standard training."""

from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from ...pseudo_labels.calibration import PseudoLabelEvaluator
from ..config import Config
from ..data.batch import Batch
from ..data.detection import Collator
from ..data.sampler import BatchSampler
from ..inference.runner import InferenceRunner
from ..models.base import Assignment, DetectionModel, Model
from ..runs.metrics import MetricsLogger


@dataclass(frozen=True)
class TrainingContext[M: Model]:
    """The parts of a training run that a method may use."""

    config: Config
    model: M
    collator: Collator
    sampler: BatchSampler
    runner: InferenceRunner  # over the training images
    metrics: MetricsLogger
    evaluator: PseudoLabelEvaluator | None = None  # for the log only


class TrainingHook[M: Model]:
    """The interface between the trainer and a method, for any task. Every hook is called on every rank."""

    # True if the losses never synchronize with the host, and neither change Python objects nor read any that change.
    supports_cuda_graphs = False

    def __init__(self, context: TrainingContext[M]) -> None:
        self.context, self.collator, self.dataset = context, context.collator, context.collator.dataset
        self.device = context.runner.loader.device_config.device

    def initialize_state(self) -> None:
        """Called before the first step, unless the run resumes from a checkpoint."""

    def before_step(self, step: int) -> None:
        """`step` is the number of completed steps."""

    def update_targets(self, batch: Batch) -> Batch:
        """Return `batch` with the targets to train on."""
        return batch

    def after_step(self) -> None:
        """Called after the optimizer has updated the weights."""

    def state_dict(self) -> dict[str, Tensor]:
        """Return what a checkpoint needs to resume the method exactly. It is the same on every rank."""
        return {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Resume from the result of `state_dict`."""


class Method(TrainingHook[DetectionModel]):
    """A way to train a detector with C⁻. It is the model's `LossPolicy`."""

    head_per_label_set: ClassVar[bool] = False
    model_per_label_set: ClassVar[bool] = False

    def compute_class_loss(self, batch: Batch, assignment: Assignment, logits: Tensor) -> Tensor:
        labels = assignment.labels
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)


def is_missing(batch: Batch, labels: Tensor) -> Tensor:
    """Return whether `labels` [B, N] are in their image's C⁻. The background is not."""
    return F.pad(~batch.annotated, (0, 1)).gather(1, labels)
