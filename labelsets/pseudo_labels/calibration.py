"""Estimate the precision of detections of missing classes, without their labels.

A `dataset` here is the result of `align_dataset` for the detector's taxonomy.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import isotonic_regression

from ..data.dataset import Dataset
from ..data.detections import Detections, align_dataset
from ..data.tables import group_rows
from ..data.taxonomy import Taxonomy
from ..errors import LabelsetsError
from ..evaluation.matching import match_detections
from ..geometry.boxes import find_overlaps

# A detection is an already labeled object at this IoU with a box of its class, or with a box of another class.
SAME_CLASS_IOU, OTHER_CLASS_IOU = 0.5, 0.7


@dataclass(frozen=True)
class CalibrationStats:
    """The ascending scores of one class's detections in the images that annotate it."""

    true_positives: np.ndarray
    false_positives: np.ndarray  # in positive images, which contain the class: localization errors and duplicates
    negative_image_false_positives: np.ndarray
    negative_image_count: int
    gt_count: int = 0

    def count_at_precision(self, precision: float, scores: np.ndarray, unannotated_image_count: int) -> int:
        """Return how many of the descending `scores`, from the unannotated images, can be accepted at `precision`.

        A class is more frequent and more prominent in a dataset that labels it, so its precision there is too high.
        False positives in negative images are therefore scaled by the image count, and each remaining detection is
        correct with the probability that its score has in positive images.
        """
        lower_bounds = self.estimate_precisions(scores, unannotated_image_count, is_lower_bound=True)
        return int(np.flatnonzero(lower_bounds >= precision).max(initial=-1)) + 1

    def estimate_precisions(
        self, scores: np.ndarray, unannotated_image_count: int, is_lower_bound: bool = False
    ) -> np.ndarray:
        """Return the precision of each prefix of the descending `scores`, as in `count_at_precision`."""
        accepted_counts = np.arange(1, len(scores) + 1)
        positive_fraction = 1 - self._estimate_negative_count(scores, unannotated_image_count) / accepted_counts
        probability = self._interpolate_probability(scores).cumsum() / accepted_counts
        if is_lower_bound:
            probability = compute_lower_bound(probability, self._count_in_positive_images(scores))
        return positive_fraction * probability

    def estimate_probabilities(self, scores: np.ndarray, unannotated_image_count: int) -> np.ndarray:
        """Return the probability that each of the descending `scores` is correct, as in `count_at_precision`."""
        negative_counts = self._estimate_negative_count(scores, unannotated_image_count)
        negative_probability = isotonic_regression(np.diff(negative_counts, prepend=0)).x
        return (1 - negative_probability).clip(0) * self._interpolate_probability(scores)

    def _count_in_positive_images(self, thresholds: np.ndarray) -> np.ndarray:
        return _count_at_least(self.true_positives, thresholds) + _count_at_least(self.false_positives, thresholds)

    def _estimate_negative_count(self, thresholds: np.ndarray, image_count: int) -> np.ndarray:
        """Return the expected number of detections at each threshold in `image_count` negative images."""
        counts = _count_at_least(self.negative_image_false_positives, thresholds)
        return counts * image_count / max(1, self.negative_image_count)

    def _interpolate_probability(self, scores: np.ndarray) -> np.ndarray:
        """Return the probability, monotonic in the score, that a detection in a positive image is correct."""
        all_scores = np.append(self.true_positives, self.false_positives)
        values, indices, counts = np.unique(all_scores, return_inverse=True, return_counts=True)
        correct_counts = np.bincount(indices[: len(self.true_positives)], minlength=len(values))
        return np.interp(scores, values, isotonic_regression(correct_counts / counts, weights=counts).x)


def compute_lower_bound(fraction: Any, sample_size: Any) -> Any:
    """Return a conservative value of a measured `fraction`: with one more failure, minus one standard error."""
    fraction = fraction * sample_size / (sample_size + 1)
    return fraction - np.sqrt(fraction * (1 - fraction) / (sample_size + 1))


def _count_at_least(sorted_scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return len(sorted_scores) - np.searchsorted(sorted_scores, thresholds)


def compute_calibration_stats(
    dataset: Dataset, detections: Detections, image_mask: np.ndarray | None = None
) -> list[CalibrationStats]:
    """Return the statistics of each of the detector's classes, over all images or those in `image_mask`."""
    objects, present = dataset.objects, np.zeros((len(dataset), len(dataset.classes)), bool)
    present[objects.image, objects.label] = True
    annotated = dataset.annotated() if image_mask is None else dataset.annotated() & image_mask[:, None]
    detections = detections.select(annotated[detections.image, detections.label])
    is_true, is_false = match_detections(dataset, detections)
    in_positive_image = present[detections.image, detections.label]
    masks = (is_true, is_false & in_positive_image, ~in_positive_image & ~_is_labeled(dataset, detections))
    is_counted = ~objects.crowd & annotated[objects.image, objects.label]
    gt_counts = np.bincount(objects.label[is_counted], minlength=len(dataset.classes)).tolist()
    negative_counts, stats = (annotated & ~present).sum(0).tolist(), []
    for label, rows in enumerate(sort_by_class(detections)):
        true_scores, false_scores, negative_scores = (detections.score[rows[mask[rows]]][::-1] for mask in masks)
        stats += [
            CalibrationStats(true_scores, false_scores, negative_scores, negative_counts[label], gt_counts[label])
        ]
    return stats


def select_unlabeled(dataset: Dataset, detections: Detections) -> Detections:
    """Return the pseudo-label candidates: detections of a class in C⁻ that are not an already labeled object."""
    detections = detections.select(~dataset.images.annotated.get_entries(detections.image, detections.label))
    return detections.select(~_is_labeled(dataset, detections))


def _is_labeled(dataset: Dataset, detections: Detections) -> np.ndarray:
    """Return whether each detection is an object that has a label, of another class or of an incomplete one."""
    objects = dataset.objects
    pairs = find_overlaps(detections.image, detections.box, objects.image, objects.box)
    is_same_class = detections.label[pairs.first] == objects.label[pairs.second]
    in_crowd = is_same_class & objects.crowd[pairs.second] & (pairs.intersection_over_first >= SAME_CLASS_IOU)
    is_match = in_crowd | (pairs.iou >= np.where(is_same_class, SAME_CLASS_IOU, OTHER_CLASS_IOU))
    return np.isin(np.arange(len(detections)), pairs.first[is_match])


def sort_by_class(detections: Detections) -> list[np.ndarray]:
    """Return the rows of each class's detections, by descending score."""
    order = np.argsort(-detections.score, kind="stable")
    return [order[rows] for rows in group_rows(detections.label[order], len(detections.classes))]


class PseudoLabelEvaluator:
    """Scores pseudo-labels against the labels that a split withheld. It exposes only precision and recall."""

    def __init__(self, dataset: Dataset, withheld_labels: Dataset, taxonomy: Taxonomy) -> None:
        def list_keys(source: Dataset) -> list[tuple[Any, str]]:
            return list(zip(source.images.id.tolist(), source.images.file_name.tolist(), strict=True))

        row_by_key = {key: row for row, key in enumerate(list_keys(withheld_labels))}
        rows = [row_by_key.get(key, -1) for key in list_keys(dataset)]
        if -1 in rows or len(set(rows)) < len(rows):
            raise LabelsetsError("the source of the split does not contain each of its images exactly once")
        self._ground_truth = align_dataset(withheld_labels.select(rows), taxonomy)
        objects = self._ground_truth.objects
        objects = objects[~objects.crowd & (objects.label < len(taxonomy.classes))]
        self._unlabeled_count = int(np.sum(~dataset.images.annotated.get_entries(objects.image, objects.label)))

    def __call__(self, pseudo_labels: Detections) -> dict[str, float]:
        true_count, false_count = (int(mask.sum()) for mask in match_detections(self._ground_truth, pseudo_labels))
        precision, recall = true_count / max(1, true_count + false_count), true_count / max(1, self._unlabeled_count)
        return {"precision": round(precision, 4), "recall": round(recall, 4)}
