"""Everything in which training differs between detection and semantic segmentation."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec.structs import replace

from ...data.dataset import Dataset
from ...data.supervision import ensure_box_labels
from ...data.taxonomy import Taxonomy
from ...data.validation import find_ignored_classes
from ...errors import LabelsetsError
from ...evaluation.matching import count_max_objects, map_classes
from ...evaluation.mean_iou import MeanIouEvaluator
from ...utils.messages import format_truncated_list
from ...utils.progress import is_main_process
from ..config import Config, raise_limits
from ..data.detection import Collator, DetectionDataset
from ..data.semantic import SemanticCollator, SemanticDataset
from ..inference.detector import Detector
from ..inference.segmenter import Segmenter
from ..methods import get_method
from ..methods.base import TrainingContext, TrainingHook
from ..methods.semantic.criterion import SemanticCriterion

logger = logging.getLogger(__name__)


class Task(ABC):
    predictor: ClassVar[type[Detector | Segmenter]]
    config_defaults: ClassVar[dict[str, Any]] = {}  # applied to every preset
    metric_names: ClassVar[tuple[str, ...]]  # logged for validation; the first selects the best model

    @abstractmethod
    def finalize_config(self, config: Config, dataset: Dataset, overrides: Mapping[str, Any]) -> Config:
        """Return `config` adapted to `dataset`. Raise LabelsetsError if the task does not support it."""

    @abstractmethod
    def create_collator(self, dataset: Dataset, config: Config, taxonomy: Taxonomy | None = None) -> Collator:
        """Index `dataset` for training. `taxonomy` is that of a frozen detector."""

    @abstractmethod
    def serialize_labels(self, collator: Collator) -> dict[str, list[bytes]]:
        """Return, by name, the labels that training reads in addition to boxes. A resumed run must have the same."""

    @abstractmethod
    def validate_ground_truth(self, dataset: Dataset, taxonomy: Taxonomy) -> None:
        """Raise LabelsetsError if a model of `taxonomy` cannot be evaluated on `dataset`."""

    @abstractmethod
    def create_method(self, context: TrainingContext[Any]) -> tuple[TrainingHook[Any], str]:
        """Return the method, and its description for the log."""


class DetectionTask(Task):
    predictor, metric_names = Detector, ("AP", "AP50", "training_images")

    def finalize_config(self, config: Config, dataset: Dataset, overrides: Mapping[str, Any]) -> Config:
        limits = raise_limits(config.model, count_max_objects(dataset))
        if "model.train_proposals" in overrides:
            limits = replace(limits, train_proposals=config.model.train_proposals)
        return replace(config, model=limits)

    def create_collator(self, dataset: Dataset, config: Config, taxonomy: Taxonomy | None = None) -> Collator:
        ensure_box_labels(dataset, "detection")
        index, ignored = DetectionDataset(dataset, taxonomy), format_truncated_list(find_ignored_classes(dataset), 20)
        cause = f"these classes have only ignore regions (iscrowd, ignore or difficult): {ignored}"
        if index.objects.crowd.all():
            raise LabelsetsError("the dataset has no object to train on" + f"; {cause}" * bool(ignored))
        if ignored and is_main_process():
            logger.warning("Not learned, as %s", cause)
        if config.with_masks and not index.has_masks.any():
            raise LabelsetsError("masks were requested, but no object in the dataset has one")
        return Collator(index, mask_size=4 * config.masks.pool_size * config.with_masks)

    def serialize_labels(self, collator: Collator) -> dict[str, list[bytes]]:
        dataset = collator.dataset.aligned
        rows = range(0, len(dataset.objects), 1 + len(dataset.objects) // 10_000)
        return {"masks": [repr(dataset.segmentation(row)).encode() for row in rows]} if collator.mask_size else {}

    def validate_ground_truth(self, dataset: Dataset, taxonomy: Taxonomy) -> None:
        ensure_box_labels(dataset, "box AP")
        map_classes(dataset, taxonomy)

    def create_method(self, context: TrainingContext[Any]) -> tuple[TrainingHook[Any], str]:
        if context.config.freeze_detector:
            return get_method("baseline")(context), "a mask head on a frozen detector"
        return get_method(context.config.method)(context), context.config.method


class SemanticTask(Task):
    predictor, metric_names = Segmenter, ("mIoU", "training_images")
    config_defaults: ClassVar = {
        "task": "semantic",
        "method": "marginal",
        "model.extra_level": False,
        "semantic.exclusion": 1.0,
        "semantic.refine_boxes": True,
    }

    def finalize_config(self, config: Config, dataset: Dataset, overrides: Mapping[str, Any]) -> Config:
        if config.method not in ("marginal", "baseline"):
            raise LabelsetsError(
                f"{config.method} is a method for detection; a semantic run takes marginal or baseline"
            )
        if config.with_masks:
            raise LabelsetsError("--masks adds instance masks to a detector; a semantic run always uses existing masks")
        return config

    def create_collator(self, dataset: Dataset, config: Config, taxonomy: Taxonomy | None = None) -> Collator:
        if not len(dataset.objects) and not dataset.images.incomplete.any_per_row().any():  # crowd masks count
            raise LabelsetsError("the dataset has no object to train on")
        return SemanticCollator(SemanticDataset(dataset, config.semantic.point_weights))

    def serialize_labels(self, collator: Collator) -> dict[str, list[bytes]]:
        images, objects = collator.dataset.source.images, collator.dataset.source.objects
        return {
            "labels": [images.incomplete.tobytes(), objects.records.to_json_array(), images.records.to_json_array()]
        }

    def validate_ground_truth(self, dataset: Dataset, taxonomy: Taxonomy) -> None:
        MeanIouEvaluator(dataset, taxonomy)

    def create_method(self, context: TrainingContext[Any]) -> tuple[TrainingHook[Any], str]:
        return SemanticCriterion(context), f"semantic segmentation with {context.config.method}"


TASKS: dict[str, Task] = {"detection": DetectionTask(), "semantic": SemanticTask()}
