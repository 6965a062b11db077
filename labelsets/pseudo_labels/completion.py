"""Fill each image's C⁻ with any detector's detections, at calibrated thresholds."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..data.dataset import Dataset
from ..data.detections import Detections, add_detections, align_dataset
from ..data.tables import make_id_column, make_ids_unique
from ..data.taxonomy import NameIndex, Taxonomy
from ..errors import LabelsetsError
from ..utils.messages import format_truncated_list, suggest_name
from . import calibration
from .calibration import CalibrationStats

logger = logging.getLogger(__name__)

IGNORE_THRESHOLD = 0.2  # a detection that scores between this and its class's threshold becomes an ignore region
UNCALIBRATED_THRESHOLD = 0.7  # for a class that no image annotates
MIN_GT_COUNT = 20  # the labeled objects that held-out images need to calibrate a class without training images
EMPTY_SUMMARY = {"added": 0, "doubtful": 0, "threshold": None, "calibrated_on": None, "precision": None, "recall": None}


@dataclass(frozen=True, repr=False)
class Completion:
    """The completed dataset, and a summary of each class that was in some image's C⁻.

    A summary has the objects `added` and `doubtful` (ignore regions), the `threshold`, the estimated `precision` and
    `recall` at it, the images that those were `calibrated_on`, and the number of images in which it is still `unknown`.
    """

    data: Dataset
    classes: dict[str, dict[str, Any]]

    def __repr__(self) -> str:
        added_count = sum(summary["added"] for summary in self.classes.values())
        return f"<Completion: {added_count} objects added to {len(self.data)} images, {len(self.classes)} classes>"


def validate_targets(precision: float, min_recall: float) -> None:
    if not 0 < precision < 1:
        raise LabelsetsError(f"precision must be between 0 and 1, not {precision}")
    if not 0 <= min_recall <= 1:
        raise LabelsetsError(f"min_recall must be from 0 to 1, not {min_recall}")


def select_classes(dataset: Dataset, taxonomy: Taxonomy, names: Sequence[str] = ()) -> tuple[Dataset, np.ndarray]:
    """Return `dataset` with those of `names` that it lacks, and a mask of the classes to fill (by default all).

    Raise LabelsetsError for a name that neither `dataset` nor the detector's `taxonomy` has.
    """
    is_requested = np.ones(class_count := len(dataset.classes), bool)
    if names:
        names = _resolve_names(dataset, taxonomy, [names] if isinstance(names, str) else names)
        new_names = [name for name in dict.fromkeys(names) if name not in dataset.classes]
        new_ids = make_ids_unique(make_id_column([*dataset.category_ids, *[1] * len(new_names)]))[class_count:]
        categories = [{"id": id_, "name": name} for id_, name in zip(new_ids.tolist(), new_names, strict=True)]
        dataset = dataset.relabel([*dataset.categories, *categories], range(class_count))
        is_requested = dataset.get_class_mask(names)
        dataset = dataset.without_unused_classes(exempt=dataset.get_class_names(~is_requested))
    is_requested &= (~dataset.images.annotated).count_per_class() > 0
    if names := dataset.get_class_names(is_requested & (find_model_labels(dataset, taxonomy) < 0)):
        logger.warning(
            "The model has no class that matches these, so they stay in C⁻: %s", format_truncated_list(names)
        )
    if not is_requested.any():
        logger.info("These classes are annotated in every image, so there is nothing to add; --classes names others.")
    return dataset, is_requested


def _resolve_names(dataset: Dataset, taxonomy: Taxonomy, names: Sequence[str]) -> list[str]:
    model_labels = dataset.taxonomy.map_to(taxonomy).get_model_labels()
    dataset_index, model_index = NameIndex(dataset.classes), NameIndex(taxonomy.classes)
    resolved: list[str] = []
    for name in names:
        label, model_label = dataset_index.find(name), model_index.find(name)
        if name not in dataset.classes and model_label >= 0:
            resolved += dataset.get_class_names(model_labels == model_label) or [taxonomy.classes[model_label]]
        elif label >= 0:
            resolved.append(dataset.classes[label])
        else:
            hint = suggest_name(name, [*dataset.classes, *taxonomy.classes])
            raise LabelsetsError(f"neither the dataset nor the model has the class '{name}'{hint}")
    return resolved


def find_model_labels(dataset: Dataset, taxonomy: Taxonomy) -> np.ndarray:
    """Return the detector's label for each class of `dataset`, or -1 unless they correspond one to one."""
    mapping = dataset.taxonomy.map_to(taxonomy)
    labels = mapping.from_dataset[0]
    is_unique = (mapping.from_dataset == labels).all(axis=0) & (np.bincount(labels)[labels] == 1)
    return np.where(is_unique, mapping.to_model[labels], -1)


def complete_dataset(
    dataset: Dataset,
    is_requested: np.ndarray,
    detections: Detections,
    precision: float = 0.8,
    min_recall: float = 0.5,
    val_stats: Sequence[CalibrationStats] | None = None,
    is_training_image: np.ndarray | np.bool_ = np.False_,
    skipped_rows: Sequence[int] = (),
) -> Completion:
    """Add `detections` of the requested classes. `select_classes` returns the first two arguments.

    A class is calibrated on the first of these that has enough objects: `val_stats`, the images that the detector was
    not trained on, and all images. The images at `skipped_rows` were not searched fully, and keep their C⁻.
    """
    model_labels = np.where(is_requested, find_model_labels(dataset, detections.taxonomy), -1)
    unknown_counts = (~dataset.images.annotated).count_per_class()
    if (model_labels < 0).all():
        return Completion(dataset, _add_unknown_counts(dataset, is_requested, {}))
    aligned = align_dataset(dataset, detections.taxonomy)
    is_checked = np.bincount(dataset.objects.image, dataset.objects.model_made, len(dataset)) == 0
    stats = {} if val_stats is None else {"--val": val_stats}
    for basis, image_mask in (("unseen images", is_checked & ~is_training_image), ("training images", is_checked)):
        stats[basis] = calibration.compute_calibration_stats(aligned, detections, image_mask)
    is_candidate = (detections.score >= IGNORE_THRESHOLD) & np.isin(detections.label, model_labels)
    candidates = calibration.select_unlabeled(aligned, detections.select(is_candidate))

    is_confident, is_kept = np.zeros((2, len(candidates)), bool)
    rows_by_class, dataset_labels = calibration.sort_by_class(candidates), np.full(len(candidates.classes), -1)
    summaries, complete_names = {}, []
    for label in np.flatnonzero(model_labels >= 0).tolist():
        name, model_label = dataset.classes[label], model_labels[label]
        rows, dataset_labels[model_label] = rows_by_class[model_label], label
        class_stats = {basis: by_class[model_label] for basis, by_class in stats.items()}
        summary, recall = _calibrate_class(
            candidates.score[rows], class_stats, precision, min_recall, unknown_counts[label]
        )
        is_confident[rows[: summary["added"]]] = is_kept[rows[: summary["added"] + summary["doubtful"]]] = True
        summaries[name] = summary
        complete_names += [name] * (recall >= min_recall)
    _log_weak_classes(summaries, complete_names, min_recall)

    accepted = replace(candidates, classes=dataset.classes, label=dataset_labels[candidates.label]).select(is_kept)
    filled = add_detections(dataset, accepted, ~is_confident[is_kept]).with_annotated(complete_names)
    # A class stays in C⁻ in a skipped image, and where it is known to be present but still has no object.
    is_skipped = np.isin(np.arange(len(dataset)), skipped_rows)[:, None]
    is_withheld = dataset.images.incomplete & ~filled.get_present_classes() | is_skipped
    annotated = dataset.images.annotated | filled.images.annotated & ~is_withheld
    filled = filled.with_coverage(annotated, dataset.images.incomplete)
    return Completion(filled, _add_unknown_counts(filled, is_requested, summaries))


def _add_unknown_counts(dataset: Dataset, is_requested: np.ndarray, summaries: dict[str, Any]) -> dict[str, Any]:
    names, counts = dataset.get_class_names(is_requested), (~dataset.images.annotated).count_per_class()[is_requested]
    return {name: summaries.get(name, EMPTY_SUMMARY) | {"unknown": int(counts[n])} for n, name in enumerate(names)}


def _log_weak_classes(summaries: dict[str, dict[str, Any]], complete_names: list[str], min_recall: float) -> None:
    if names := [name for name, summary in summaries.items() if summary["calibrated_on"] is None]:
        message = "No labeled object calibrates these classes, so their threshold is %s: %s"
        logger.warning(message, UNCALIBRATED_THRESHOLD, format_truncated_list(names))
    if names := [name for name in summaries if name not in complete_names]:
        message = "These classes stay in C⁻, as the model's recall is not shown to reach %s (--min-recall): %s"
        logger.warning(message, min_recall, format_truncated_list(names, 20))


def _calibrate_class(
    scores: np.ndarray, stats: dict[str, CalibrationStats], precision: float, min_recall: float, image_count: int
) -> tuple[dict[str, Any], float]:
    """Return one class's summary and a lower bound on its recall, given its candidates' descending `scores`."""
    basis = next((name for name in stats if stats[name].gt_count >= MIN_GT_COUNT), None)
    basis = basis or next((name for name in reversed(stats) if stats[name].gt_count), None)
    added_count, kept_count, recall, lower_bound = int((scores >= UNCALIBRATED_THRESHOLD).sum()), len(scores), None, 0.0
    if basis is not None:
        true_scores, gt_count = stats[basis].true_positives, stats[basis].gt_count
        added_count = stats[basis].count_at_precision(precision, scores, image_count) if len(true_scores) else 0
        is_detected = true_scores >= IGNORE_THRESHOLD
        if is_detected.sum() < min_recall * gt_count:  # most of its ignore regions would not cover an object
            kept_count = added_count
        if added_count < len(scores):  # an object is added if it scores above the best rejected candidate
            is_detected = true_scores > scores[added_count]
        recall = float(is_detected.sum() / gt_count)
        lower_bound = max(0.0, float(calibration.compute_lower_bound(recall, gt_count)))
    threshold = round(float(scores[added_count - 1]), 3) if added_count else None
    estimate = stats[basis].estimate_precisions(scores, image_count)[added_count - 1] if basis and added_count else None
    values = (
        added_count,
        kept_count - added_count,
        threshold,
        basis,
        estimate and round(float(estimate), 3),
        recall and round(recall, 3),
    )
    return dict(zip(EMPTY_SUMMARY, values, strict=True)), lower_bound
