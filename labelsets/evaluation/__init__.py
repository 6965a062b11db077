"""COCO average precision that evaluates each class only on the images in which it was annotated."""

from ..data.detections import Detections
from .average_precision import AveragePrecision, Scores, ensure_no_model_labels, evaluate
from .results import read_results, write_results

__all__ = [
    "AveragePrecision",
    "Detections",
    "Scores",
    "ensure_no_model_labels",
    "evaluate",
    "read_results",
    "write_results",
]
