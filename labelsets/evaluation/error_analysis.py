"""Classify each detection as correct or by its error type, at IoU 0.5. D counts detections and M objects."""

from dataclasses import dataclass

import numpy as np

from ..data.dataset import Dataset
from ..data.detections import Detections
from .matching import DetectionMatcher

CORRECT, WRONG_CLASS, LOCALIZATION_ERROR, DUPLICATE, BACKGROUND, NOT_EVALUABLE, IGNORED = range(7)
MATCH_IOU, MIN_OVERLAP_IOU = 0.5, 0.1


@dataclass(frozen=True)
class ErrorAnalysis:
    min_score: float
    detections: Detections  # those that reach `min_score`, in the evaluated classes
    error_type: np.ndarray  # int [D]
    gt_rows: np.ndarray  # int [D], the object that a false positive overlaps, or -1
    missed_rows: np.ndarray  # the objects without a correct detection
    gt_labels: np.ndarray  # int [M], each object's evaluated class


def analyze_errors(ground_truth: Dataset, detections: Detections, *, min_score: float | None = None) -> ErrorAnalysis:
    """Classify the detections that score at least `min_score`, which defaults to the score with the best F1."""
    matcher = DetectionMatcher(ground_truth, detections.taxonomy)
    detections, valid_rows = matcher.relabel(detections), matcher.valid_rows
    evaluable_rows = np.flatnonzero(matcher.is_evaluable(detections))
    result = matcher.match_objects(valid_rows, detections.select(evaluable_rows)).image_diagnostics(iou_thr=MATCH_IOU)

    error_type = np.where(matcher.is_annotated(detections), IGNORED, NOT_EVALUABLE)
    error_type[evaluable_rows[np.fromiter(result["dt_status"], np.intp) - 1]] = BACKGROUND
    true_positives = evaluable_rows[np.fromiter(result["dt_match"], np.intp) - 1]
    error_type[true_positives] = CORRECT
    target_rows = valid_rows[~ground_truth.objects.crowd[valid_rows]]
    if min_score is None:
        min_score = _find_best_threshold(detections.score, error_type, len(target_rows))
    is_confident = detections.score >= min_score
    matched_gt = valid_rows[np.fromiter(result["dt_match"].values(), np.intp) - 1][is_confident[true_positives]]
    detections, error_type = detections.select(is_confident), error_type[is_confident]

    class_iou, class_rows = matcher.find_best_overlaps(target_rows, detections, same_class=True)
    any_iou, any_rows = matcher.find_best_overlaps(target_rows, detections, same_class=False)
    conditions = [error_type != BACKGROUND, class_iou >= MATCH_IOU, any_iou >= MATCH_IOU, class_iou >= MIN_OVERLAP_IOU]
    error_type = np.select(conditions, [error_type, DUPLICATE, WRONG_CLASS, LOCALIZATION_ERROR], BACKGROUND)
    has_correct_class = np.isin(error_type, (DUPLICATE, LOCALIZATION_ERROR))
    gt_rows = np.select([error_type == WRONG_CLASS, has_correct_class], [any_rows, class_rows], -1)
    missed_rows = np.setdiff1d(target_rows, matched_gt)
    return ErrorAnalysis(min_score, detections, error_type, gt_rows, missed_rows, matcher.objects.label)


def _find_best_threshold(scores: np.ndarray, error_type: np.ndarray, gt_count: int) -> float:
    if not (error_type == CORRECT).any():
        return 0.0
    is_counted = np.isin(error_type, (CORRECT, BACKGROUND))
    negated_scores, ranks = np.unique(-scores[is_counted], return_inverse=True)  # a threshold cannot separate ties
    true_positives = np.bincount(ranks, error_type[is_counted] == CORRECT).cumsum()
    return float(-negated_scores[(true_positives / (np.bincount(ranks).cumsum() + gt_count)).argmax()])
