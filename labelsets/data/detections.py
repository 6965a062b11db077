"""A detector's output, as columns. D counts detections."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from ..geometry.boxes import xyxy_to_xywh
from .dataset import Dataset
from .taxonomy import SourceClasses, Taxonomy

DEFAULT_MIN_SCORE = 0.3  # for drawings, saved annotations and recall


@dataclass(frozen=True, kw_only=True, repr=False)
class Detections:
    """Columns of equal length, with one row per detection."""

    classes: tuple[str, ...]
    image: np.ndarray  # int [D], row in the dataset's images
    label: np.ndarray  # int [D], index in `classes`
    box: np.ndarray  # float [D, 4], xywh in the original image's pixels
    score: np.ndarray  # float [D]
    masks: Sequence[dict[str, Any]] | None = None  # COCO RLE
    area: np.ndarray | None = None  # float [D], for AP by size; the box area if None
    sources: tuple[SourceClasses, ...] = ()  # the detector's training sources, if a mix file renamed their classes

    @property
    def taxonomy(self) -> Taxonomy:
        return Taxonomy(tuple(self.classes), self.sources)

    def __len__(self) -> int:
        return len(self.score)

    def __repr__(self) -> str:
        kind = "boxes" if self.masks is None else "masks"
        return f"<Detections: {len(self)} {kind} in {len(np.unique(self.image))} images, {len(self.classes)} classes>"

    def select(self, rows: np.ndarray) -> "Detections":
        """Return the detections at `rows`, which are indices or a boolean mask."""
        rows = np.arange(len(self))[rows]
        return replace(
            self,
            image=self.image[rows],
            label=self.label[rows],
            box=self.box[rows],
            score=self.score[rows],
            masks=None if self.masks is None else [self.masks[row] for row in rows.tolist()],
            area=None if self.area is None else self.area[rows],
        )


def align_dataset(dataset: Dataset, taxonomy: Taxonomy) -> Dataset:
    """Return `dataset` with the labels of a model's `taxonomy`, followed by those of the classes that the model lacks.

    It has only the objects with valid boxes, clipped and sorted by image, so it can be compared with `Detections`.
    """
    mapping, (rows, boxes_xyxy) = dataset.taxonomy.map_to(taxonomy), dataset.get_valid_boxes()
    is_unmatched = mapping.to_model < 0
    names = (*taxonomy.classes, *compress(mapping.classes, is_unmatched))
    targets = np.where(is_unmatched, len(taxonomy.classes) + is_unmatched.cumsum() - 1, mapping.to_model)
    categories = [{"id": id_, "name": name} for id_, name in enumerate(names, 1)]
    aligned = dataset.apply_mapping(mapping).relabel(categories, targets.tolist()).select(object_rows=rows)
    boxes = xyxy_to_xywh(boxes_xyxy.astype(float))
    return replace(aligned, objects=aligned.objects.with_boxes(slice(None), boxes, aligned.objects.area))


def add_detections(dataset: Dataset, detections: Detections, is_ignored: np.ndarray | None = None) -> Dataset:
    """Add `detections`, whose classes are the dataset's, as model-labeled objects or, if `is_ignored`, crowds."""
    from pycocotools import mask as codec

    extra = [{"origin": "model", "score": score} for score in detections.score.astype(float).round(4).tolist()]
    for fields, rle in zip(extra, detections.masks or (), strict=False):
        if area := int(codec.area(rle)):
            fields |= {"segmentation": rle, "area": area}
    boxes = detections.box.astype(float).round(2)
    return dataset.with_objects(detections.image, detections.label, boxes, is_ignored, extra)
