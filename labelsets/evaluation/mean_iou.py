"""The mIoU of semantic segmentation, with each class evaluated only on the images that have it in C⁺."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ..data.class_map import NO_OBJECT, UNKNOWN, render_class_map
from ..data.dataset import Dataset
from ..data.supervision import MASKS, TAGS, get_image_levels
from ..data.taxonomy import Taxonomy
from ..errors import LabelsetsError
from ..utils.names import make_unique_name
from .average_precision import ScoreTable, format_score
from .matching import map_classes

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True, repr=False)
class SemanticScores:
    """Fractions, or None for a class that has no ground truth pixel. The background counts as a class."""

    mIoU: float | None
    pixel_accuracy: float | None
    per_class: ScoreTable
    bands: dict[str, ScoreTable]  # by width in pixels: the mIoU within that distance of a true boundary, and beyond it
    images: int
    training_images: int | None = None  # how many of `images` the model trained on

    def __repr__(self) -> str:
        return f"<SemanticScores: mIoU {format_score(self.mIoU)}; {self.images} images>"

    def to_json(self) -> dict[str, Any]:
        """Return the scores as `labelsets eval --json` prints them."""
        return {"semantic": asdict(self)}


class MeanIouEvaluator:
    """Counts the pixels of one image at a time, so that no prediction has to be stored. It evaluates image `rows`."""

    def __init__(self, ground_truth: Dataset, model: Taxonomy, bands: Sequence[int] = ()) -> None:
        self.mapping = map_classes(ground_truth, model)
        self.ground_truth = ground_truth = ground_truth.apply_mapping(self.mapping)
        self.bands, self._object_rows = sorted(set(bands)), ground_truth.objects.group_by_image(len(ground_truth))
        levels = get_image_levels(ground_truth)
        if not (levels == MASKS).any():
            raise LabelsetsError("mIoU needs masks, but no ground truth image has one for each of its objects")
        is_empty = (levels == TAGS) & ~ground_truth.images.incomplete.any_per_row()
        self.rows = np.flatnonzero((levels == MASKS) | is_empty)
        if excluded_count := len(levels) - len(self.rows):
            log.info("mIoU excludes %s images whose objects do not all have masks.", f"{excluded_count:,}")
        # For all pixels, then each band: the correct, true and predicted pixels of each class and the background.
        self.zero_counts = np.zeros((1 + len(self.bands), 3, len(self.mapping.classes) + 1), np.int64)

    def count_pixels(self, row: int, prediction: np.ndarray) -> np.ndarray:
        """Evaluate a `prediction` [H, W] of the model's class indices, with -1 for the background, on image `row`."""
        background, from_model = len(self.mapping.classes), self.mapping.from_model
        class_map = render_class_map(self.ground_truth, row, self._object_rows[row])
        target = np.append(np.arange(background), [background, background])[class_map]
        # A class that the ground truth lacks gets the index after the background.
        predicted = np.append(np.where(from_model < 0, background + 1, from_model), background)[prediction]
        # A predicted class in C⁻ may be correct on the background. On another object, it is a false negative for that.
        is_correct = predicted == target
        is_evaluable = np.append(self.ground_truth.annotated(row), [True, False])[predicted] | is_correct
        regions = [(class_map != UNKNOWN) & (is_evaluable | (class_map != NO_OBJECT))]
        if self.bands:
            distance = _compute_boundary_distance(class_map)
            regions += [regions[0] & (distance <= width) for width in self.bands]
        selections = (
            (target[region & is_correct], target[region], predicted[region & is_evaluable]) for region in regions
        )
        return np.array([[np.bincount(labels, minlength=background + 1) for labels in group] for group in selections])

    def compute_scores(self, counts: np.ndarray) -> SemanticScores:
        """Return the scores for `counts`, the sum of the results of `count_pixels`."""
        names = [*self.mapping.classes, make_unique_name("background", dict.fromkeys(self.mapping.classes))]
        correct, target, _ = counts[0]
        return SemanticScores(
            mIoU=_compute_miou(counts[0]),
            pixel_accuracy=float(correct.sum() / target.sum()) if target.any() else None,
            per_class=dict(zip(names, _compute_ious(counts[0]), strict=True)),
            images=len(self.rows),
            bands={
                str(width): {"boundary": _compute_miou(band_counts), "interior": _compute_miou(counts[0] - band_counts)}
                for width, band_counts in zip(self.bands, counts[1:], strict=True)
            },
        )


def _compute_ious(counts: np.ndarray) -> list[float | None]:
    return [correct / (true + predicted - correct) if true else None for correct, true, predicted in counts.T.tolist()]


def _compute_miou(counts: np.ndarray) -> float | None:
    ious = [iou for iou in _compute_ious(counts) if iou is not None]
    return sum(ious) / len(ious) if ious else None


def _compute_boundary_distance(class_map: np.ndarray) -> np.ndarray:
    """Return 1 for a pixel that is adjacent to one of another value, increasing with the distance from there."""
    from scipy.ndimage import distance_transform_edt, maximum_filter, minimum_filter

    is_interior = maximum_filter(class_map, 3) == minimum_filter(class_map, 3)
    return np.full(class_map.shape, np.inf) if is_interior.all() else distance_transform_edt(is_interior) + 1
