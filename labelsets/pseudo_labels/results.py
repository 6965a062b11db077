"""`complete --results`: fill each image's C⁻ from the detections of any model."""

from collections.abc import Sequence
from dataclasses import replace

from ..data.dataset import DatasetLike, as_dataset
from ..data.detections import Detections
from ..data.supervision import ensure_box_labels
from ..data.validation import validate_geometry
from ..errors import LabelsetsError
from ..evaluation import read_results
from ..geometry.boxes import clip_boxes, has_area, xywh_to_xyxy, xyxy_to_xywh
from ..utils.paths import StrPath
from .completion import Completion, complete_dataset, select_classes, validate_targets


def complete_from_results(
    dataset: DatasetLike,
    results: Detections | StrPath,
    *,
    precision: float = 0.8,
    classes: Sequence[str] = (),
    min_recall: float = 0.5,
    results_ids: str | None = None,
) -> Completion:
    """Add the detections in `results`, which must cover every image of `dataset`, for the classes in each one's C⁻.

    A path is read as by `read_results`. The other arguments are as for `engine.complete`. Raise LabelsetsError for a
    value out of range, labels without boxes, or results with unknown images or classes or a score outside 0 to 1.
    """
    validate_targets(precision, min_recall)
    ensure_box_labels(dataset := as_dataset(dataset), "complete")
    dataset, origin = validate_geometry(dataset), "the results" if isinstance(results, Detections) else results
    if not isinstance(results, Detections):
        results = read_results(results, dataset, ids=results_ids, keep_classes=True)
    if (is_invalid := ~((results.score >= 0) & (results.score <= 1))).any():
        index = int(is_invalid.argmax())
        raise LabelsetsError(f"{origin}: detection {index} has the score {results.score[index]:g}, not from 0 to 1")
    boxes = xyxy_to_xywh(clip_boxes(xywh_to_xyxy(results.box), dataset.images.sizes[results.image]))
    detections = replace(results, box=boxes).select(has_area(boxes))
    return complete_dataset(*select_classes(dataset, detections.taxonomy, classes), detections, precision, min_recall)
