"""`complete`: run a detector with test-time augmentation, and fill each image's C⁻ with its detections."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from ..data.dataset import Dataset, DatasetLike, as_dataset
from ..data.detections import Detections, align_dataset
from ..data.supervision import ensure_box_labels
from ..data.validation import validate_geometry
from ..evaluation import ensure_no_model_labels
from ..evaluation.matching import map_classes
from ..pseudo_labels.calibration import compute_calibration_stats
from ..pseudo_labels.completion import (
    IGNORE_THRESHOLD,
    Completion,
    complete_dataset,
    find_model_labels,
    select_classes,
    validate_targets,
)
from ..pseudo_labels.fusion import fuse_detections
from ..utils.paths import StrPath
from .data.sampler import TestTimeAugmentation
from .inference.detector import Detector

logger = logging.getLogger(__name__)

VIEWS = [TestTimeAugmentation(*view) for view in ((1.0, False), (1.0, True), (1.3, False), (1.3, True), (0.75, True))]


def complete(
    dataset: DatasetLike,
    model: Detector | StrPath,
    *,
    precision: float = 0.8,
    val: DatasetLike | None = None,
    classes: Sequence[str] = (),
    min_recall: float = 0.5,
) -> Completion:
    """Add the objects that `model`, a `Detector` or a run directory, detects of the classes in each image's C⁻.

    `classes` are those to fill, which may be new to `dataset`; by default, all of its classes. Each one's threshold
    targets `precision`, and it joins C⁺ only if its recall there reaches `min_recall`. Both are measured on `val` or on
    images that the model was not trained on, if those have enough objects, and otherwise on all that annotate it.

    Raise LabelsetsError for a value out of range, an unknown class, a missing image, or labels without boxes.
    """
    validate_targets(precision, min_recall)
    dataset, model = as_dataset(dataset), model if isinstance(model, Detector) else Detector.load(model)
    ensure_box_labels(dataset, "complete")
    if val is not None:
        ensure_no_model_labels(val := as_dataset(val, "val"))
        ensure_box_labels(val, "calibration")
        map_classes(val := validate_geometry(val), model.taxonomy)
    dataset, is_requested = select_classes(validate_geometry(dataset), model.taxonomy, classes)
    if not (is_requested & (find_model_labels(dataset, model.taxonomy) >= 0)).any():  # no image needs inference
        return complete_dataset(dataset, is_requested, _detect_views(model, dataset.select([]))[0])

    (detections, skipped_rows), val_stats = _detect_views(model, dataset), None
    if val is not None:
        val_detections, is_unseen = _detect_views(model, val, masks=False)[0], ~model.find_training_images(val)
        val_stats = compute_calibration_stats(align_dataset(val, model.taxonomy), val_detections, is_unseen)
    is_seen = model.find_training_images(dataset)
    return complete_dataset(dataset, is_requested, detections, precision, min_recall, val_stats, is_seen, skipped_rows)


def _detect_views(model: Detector, dataset: Dataset, masks: bool = True) -> tuple[Detections, list[int]]:
    """Return the fused detections, and the rows of the images that are unreadable or too dense for the limits."""
    runner = model.create_runner(dataset, model.get_limits(dataset))
    views = [view for view in VIEWS if model.run.settings.input.flip or not view.is_flipped]
    detections = fuse_detections([runner.detect_objects(model.models, v, masks, IGNORE_THRESHOLD / 4) for v in views])
    if runner.truncated_rows:
        message = "Images that may have more objects than the run's limits allow, and keep their C⁻: %s"
        logger.warning(message, f"{len(runner.truncated_rows):,}")
    return replace(detections, sources=model.run.sources), [*runner.loader.errors, *runner.truncated_rows]
