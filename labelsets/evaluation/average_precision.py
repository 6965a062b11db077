"""Box and mask AP: overall, per class and per label set."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from ..data.dataset import Dataset, DatasetLike, as_dataset
from ..data.detections import DEFAULT_MIN_SCORE, Detections
from ..data.supervision import ensure_box_labels
from ..data.taxonomy import NameIndex
from ..data.validation import validate_box_format
from ..errors import LabelsetsError
from ..geometry.masks import to_validated_rle
from ..utils.messages import format_truncated_list
from ..utils.progress import show_status
from .matching import DetectionMatcher, match_detections

log = logging.getLogger(__name__)

CLASSES_PER_CHUNK = 500  # evaluated at a time, because the precision curves take about 100 kB per class
SIZES = ("small", "medium", "large")
FREQUENCIES = {"r": "rare", "c": "common", "f": "frequent"}

type ScoreTable = dict[str, float | None]


@dataclass(frozen=True, kw_only=True, repr=False)
class AveragePrecision:
    """Box or mask AP. Each value is a fraction, or None if there is no ground truth object to detect."""

    AP: float | None  # mean over IoU 0.50, 0.55, ... 0.95
    AP50: float | None
    AP75: float | None
    per_class: ScoreTable
    per_label_set: ScoreTable
    per_class_AP50: ScoreTable
    per_label_set_AP50: ScoreTable
    per_size: ScoreTable  # small, medium, large
    per_frequency: ScoreTable  # rare, common, frequent; LVIS only
    instances: dict[str, int]  # the number of objects to detect, per class
    max_detections: int  # the limit per image and class, or per image under the LVIS protocol
    images: int
    recall: float | None = None  # of all boxes, at IoU 0.5 and the default score threshold; None for masks
    training_images: int | None = None  # how many of `images` the model trained on; None if there is no model

    def __repr__(self) -> str:
        return f"<AveragePrecision: AP {format_score(self.AP)}, AP50 {format_score(self.AP50)}; {self.images} images>"


@dataclass(frozen=True, repr=False)
class Scores:
    """The result of `evaluate`: box AP, and mask AP if both the detections and the ground truth have masks."""

    bbox: AveragePrecision
    segm: AveragePrecision | None = None

    def __repr__(self) -> str:
        mask_ap = "" if self.segm is None else f", mask AP {format_score(self.segm.AP)}"
        return f"<Scores: box AP {format_score(self.bbox.AP)}{mask_ap}; {self.bbox.images} images>"

    def to_json(self) -> dict[str, Any]:
        """Return the scores as `labelsets eval --json` prints them."""
        return {iou_type: table for iou_type, table in asdict(self).items() if table is not None}


def format_score(score: float | None) -> str:
    return "undefined" if score is None else f"{score:.3f}"


@show_status("Evaluating")
def evaluate(
    ground_truth: DatasetLike,
    detections: Detections,
    *,
    label_sets: Mapping[str, Sequence[str]] | None = None,
    max_detections: int | None = None,
    trust_model_labels: bool = False,
) -> Scores:
    """Compute the AP of `detections`, with each class evaluated only on the images that have it in C⁺.

    `label_sets`, in the detector's class names, define `per_label_set`; the default is those of `ground_truth`.
    `max_detections` is the limit per image and class: by default 100, or more to cover the densest ground truth.
    Raise LabelsetsError if `ground_truth` has weak labels, has model-labeled objects without `trust_model_labels`, or
    has no class in common with `detections`.
    """
    ground_truth = as_dataset(ground_truth, role="val")
    if not trust_model_labels:
        ensure_no_model_labels(ground_truth)
    ensure_box_labels(ground_truth, "box AP")
    validate_box_format(ground_truth)
    matcher = DetectionMatcher(ground_truth, detections.taxonomy, max_detections)
    classes, names, labels = matcher.mapping.classes, detections.classes, matcher.mapping.from_model
    if unknown := [classes[label] for label in np.setdiff1d(matcher.objects.label, labels)]:
        log.warning("The detector lacks %d classes, which score 0: %s", len(unknown), format_truncated_list(unknown))
    if invalid_count := len(matcher.objects) - len(matcher.valid_rows):
        log.warning("Skipped %d ground truth objects whose boxes have no area or are not finite.", invalid_count)

    if label_sets is None:
        label_sets = {label_set.name: label_set.classes for label_set in matcher.ground_truth.label_sets}
        names, labels = matcher.ground_truth.classes, np.arange(len(matcher.ground_truth.classes))
    index, labels = NameIndex(names), np.append(labels, -1)
    groups = {name: sorted(set(labels[index.match(members)].tolist()) - {-1}) for name, members in label_sets.items()}

    detections = matcher.relabel(detections)
    detections = detections.select(matcher.is_evaluable(detections))
    box_ap = _compute_ap(matcher, matcher.valid_rows, detections, None, groups)
    box_ap = replace(box_ap, recall=_compute_recall(matcher, detections))
    return Scores(box_ap, None if detections.masks is None else _compute_mask_ap(matcher, detections, groups))


def ensure_no_model_labels(ground_truth: DatasetLike) -> None:
    """Raise LabelsetsError if `ground_truth` has model-labeled objects. Call it before inference to fail early."""
    objects = as_dataset(ground_truth, role="val").objects
    if count := int(objects.model_made.sum()):
        raise LabelsetsError(
            f"{count:,} of the {len(objects):,} ground truth objects are model-labeled, which would inflate the "
            "scores; evaluate on the original labels, or pass --trust-model-labels"
        )


def _compute_recall(matcher: DetectionMatcher, detections: Detections) -> float | None:
    is_true, _ = match_detections(matcher.ground_truth, detections.select(detections.score >= DEFAULT_MIN_SCORE))
    object_count = int(np.sum(~matcher.objects.crowd[matcher.valid_rows]))
    return int(is_true.sum()) / object_count if object_count else None


def _compute_mask_ap(
    matcher: DetectionMatcher, detections: Detections, groups: dict[str, list[int]]
) -> AveragePrecision | None:
    images, objects, valid_rows = matcher.images, matcher.objects, matcher.valid_rows
    segmentations = {row: matcher.ground_truth.segmentation(row) for row in valid_rows.tolist()}
    mask_rows = np.array([row for row, segmentation in segmentations.items() if segmentation is not None], np.intp)
    if not len(mask_rows):
        log.info("The ground truth has no masks, so only boxes are evaluated.")
        return None

    # An image that is annotated only with boxes could add false positives but no true positive, so it is excluded.
    is_evaluable = np.isin(images.source, images.source[objects.image[mask_rows]])
    is_evaluable[objects.image] = False
    is_evaluable[objects.image[mask_rows]] = True
    detections = detections.select(is_evaluable[detections.image])
    if box_only_count := len(valid_rows) - len(mask_rows):
        log.info("Mask AP excludes %s box-only objects and the detections on them.", f"{box_only_count:,}")
        iou, best_rows = matcher.find_best_overlaps(valid_rows, detections, same_class=True)
        detections = detections.select((iou < 0.5) | np.isin(best_rows, mask_rows))

    rows = np.union1d(mask_rows, valid_rows[objects.crowd[valid_rows]])
    masks = [_encode_object(matcher.ground_truth, row, segmentations[row]) for row in rows.tolist()]
    return _compute_ap(matcher, rows, detections, masks, groups)


def _encode_object(dataset: Dataset, row: int, segmentation: Any) -> dict[str, Any]:
    """Return the RLE of object `row`. An ignore region without a `segmentation` covers its box."""
    image, (x, y, w, h) = dataset.objects.image[row], dataset.objects.box[row].tolist()
    segmentation = segmentation or [[x, y, x + w, y, x + w, y + h, x, y + h]]
    try:
        return to_validated_rle(segmentation, int(dataset.images.height[image]), int(dataset.images.width[image]))
    except ValueError as error:
        source, id_ = dataset.sources[dataset.images.source[image]], dataset.objects.id[row]
        raise LabelsetsError(f"{source.read_from or source.name}: annotation {id_}: {error}") from error


def _compute_ap(
    matcher: DetectionMatcher,
    rows: np.ndarray,
    detections: Detections,
    masks: list[Any] | None,
    groups: dict[str, list[int]],
) -> AveragePrecision:
    """Evaluate against the objects at `rows`, by their `masks` if given. `groups` has each label set's labels."""
    classes, object_labels, chunks = matcher.mapping.classes, matcher.objects.label[rows], []
    for chunk, start in enumerate(range(0, len(classes), CLASSES_PER_CHUNK)):
        labels = range(start, min(start + CLASSES_PER_CHUNK, len(classes)))
        indices = np.flatnonzero(object_labels // CLASSES_PER_CHUNK == chunk)
        is_only_chunk = len(labels) == len(classes)
        selected = detections if is_only_chunk else detections.select(detections.label // CLASSES_PER_CHUNK == chunk)
        matches = matcher.match_objects(rows[indices], selected, masks and [masks[i] for i in indices.tolist()], labels)
        matches.accumulate()
        assert matches.eval is not None
        chunks.append(matches.eval["precision"][..., 0].mean(axis=1))
    precision = np.concatenate(chunks, axis=1)  # [IoU threshold, class, size], negative without objects

    precision = np.where(precision < 0, np.nan, precision)
    ap, ap50, ap75 = precision[..., 0].mean(axis=0), precision[0, :, 0], precision[5, :, 0]
    counts = np.bincount(object_labels[~matcher.objects.crowd[rows]], minlength=len(classes))
    frequencies = {
        name: np.flatnonzero([category["frequency"] == letter for category in matcher.ground_truth.categories])
        for letter, name in FREQUENCIES.items()
        if matcher.is_lvis
    }
    return AveragePrecision(
        AP=_compute_mean(ap),
        AP50=_compute_mean(ap50),
        AP75=_compute_mean(ap75),
        per_class={name: _compute_mean(ap[[label]]) for label, name in enumerate(classes)},
        per_label_set={name: _compute_mean(ap[labels]) for name, labels in groups.items()},
        per_class_AP50={name: _compute_mean(ap50[[label]]) for label, name in enumerate(classes)},
        per_label_set_AP50={name: _compute_mean(ap50[labels]) for name, labels in groups.items()},
        per_size={name: _compute_mean(precision[..., size]) for size, name in enumerate(SIZES, start=1)},
        per_frequency={name: _compute_mean(ap[labels]) for name, labels in frequencies.items()},
        instances=dict(zip(classes, counts.tolist(), strict=True)),
        max_detections=matcher.max_detections,
        images=len(matcher.images),
    )


def _compute_mean(values: np.ndarray) -> float | None:
    defined = values[~np.isnan(values)]
    # COCO divides by a count plus epsilon, which would keep a perfect score just below 1 without the rounding.
    return round(float(defined.mean()), 14) if defined.size else None
