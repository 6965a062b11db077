"""Select the pseudo-labels that a detector trains on, and the classes that are absent from a label set's images."""

from dataclasses import dataclass, replace

import numpy as np

from ..data.dataset import Dataset
from ..data.detections import DEFAULT_MIN_SCORE, Detections
from ..data.tables import group_rows
from .calibration import compute_calibration_stats, select_unlabeled, sort_by_class

# A class is absent from a label set's images if it is detected at under this fraction of its rate in annotated images.
# It is low because a weak detector finds few objects in an unfamiliar camera, and a false absence suppresses them all.
ABSENT_RATE = 0.002
MIN_EXPECTED_COUNT = 3  # with fewer expected detections, finding none is no evidence


@dataclass(frozen=True)
class Selection:
    pseudo_labels: Detections  # whose scores are calibrated probabilities
    is_absent: np.ndarray  # [label sets, C], among the classes in C⁻
    is_capped: np.ndarray  # [C]


def select_pseudo_labels(dataset: Dataset, detections: Detections, min_probability: float, cap: float) -> Selection:
    """Return the `detections` of classes in C⁻ that reach `min_probability`. `dataset` is aligned to their classes.

    A class gets at most `cap` times its instance rate in annotated images, which bounds confirmation bias.
    """
    class_count, label_sets = len(detections.classes), dataset.images.label_set
    image_rows = group_rows(label_sets, len(dataset.label_sets))
    missing_counts = np.stack([(~dataset.annotated(rows)[:, :class_count]).sum(0) for rows in image_rows])
    is_known_present = np.stack([dataset.incomplete(rows)[:, :class_count].any(0) for rows in image_rows])
    candidates, all_stats = select_unlabeled(dataset, detections), compute_calibration_stats(dataset, detections)
    probabilities, is_capped = np.zeros(len(candidates)), np.zeros(class_count, bool)
    is_absent = np.zeros_like(is_known_present)
    for label, (stats, rows) in enumerate(zip(all_stats, sort_by_class(candidates), strict=True)):
        if not len(stats.true_positives):
            continue
        missing_count, row_label_sets = int(missing_counts[:, label].sum()), label_sets[candidates.image[rows]]
        image_ratios = missing_counts[:, label] / (len(dataset) - missing_count)
        estimates = stats.estimate_probabilities(candidates.score[rows], missing_count) if len(rows) else np.zeros(0)
        expected_counts = image_ratios * np.sum(stats.true_positives >= DEFAULT_MIN_SCORE)
        counts = np.bincount(row_label_sets, estimates * (estimates >= DEFAULT_MIN_SCORE), len(expected_counts))
        is_rare = (counts < ABSENT_RATE * expected_counts) & (expected_counts >= MIN_EXPECTED_COUNT)
        is_absent[:, label] = is_rare & ~is_known_present[:, label]
        estimates[is_absent[row_label_sets, label] | (estimates < min_probability)] = 0
        probabilities[rows] = estimates * (estimates.cumsum() <= cap * image_ratios.sum() * stats.gt_count)
        is_capped[label] = (probabilities[rows] < estimates).any()
    return Selection(replace(candidates, score=probabilities).select(probabilities > 0), is_absent, is_capped)
