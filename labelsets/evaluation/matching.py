"""Match detections to the ground truth with hotcoco, where C⁺ allows them to be evaluated."""

from dataclasses import replace
from typing import Any

import hotcoco
import numpy as np

from ..data.dataset import Dataset
from ..data.detections import Detections
from ..data.tables import argmax_by_group, group_rows, rank_within_groups
from ..data.taxonomy import ClassMapping, Taxonomy
from ..errors import LabelsetsError
from ..geometry.boxes import find_overlaps, has_area
from ..utils.messages import format_truncated_list

COCO_LIMIT = 100  # detections per image and class
LVIS_LIMIT = 300  # detections per image


def map_classes(ground_truth: Dataset, model: Taxonomy) -> ClassMapping:
    """Resolve the classes to evaluate. Raise LabelsetsError if `model` has none of them."""
    mapping = ground_truth.taxonomy.map_to(model)
    if not (mapping.to_model >= 0).any():
        model_names, dataset_names = format_truncated_list(model.classes), format_truncated_list(ground_truth.classes)
        raise LabelsetsError(
            f"the detector's classes ({model_names}) and the dataset's ({dataset_names}) have no name in common; "
            "rename the dataset's classes in a mix file, which `labelsets match` can propose"
        )
    return mapping


def is_lvis(dataset: Dataset) -> bool:
    return bool(dataset.categories) and all(c.get("frequency") in ("r", "c", "f") for c in dataset.categories)


def count_max_objects(dataset: Dataset, *, per_class: bool = False) -> int:
    """Return the highest number of objects in one image, or of one class in one image."""
    keys = dataset.objects.image * len(dataset.classes) + dataset.objects.label if per_class else dataset.objects.image
    return int(np.unique(keys, return_counts=True)[1].max(initial=0))


def _get_default_limit(dataset: Dataset) -> int:
    if not is_lvis(dataset):
        return max(COCO_LIMIT, count_max_objects(dataset, per_class=True))
    # LVIS itself, whose categories have synsets, is evaluated at 300 although some of its images have more objects.
    return LVIS_LIMIT if "synset" in dataset.categories[0] else max(LVIS_LIMIT, count_max_objects(dataset))


class DetectionMatcher:
    """The ground truth in the evaluated classes. The other methods take detections that `relabel` returned."""

    def __init__(self, ground_truth: Dataset, model: Taxonomy, max_detections: int | None = None) -> None:
        if max_detections is not None and max_detections < 1:
            raise LabelsetsError(f"max_detections must be at least 1, not {max_detections}")
        self.mapping = map_classes(ground_truth, model)
        self.ground_truth = ground_truth = ground_truth.apply_mapping(self.mapping)
        self.images, self.objects = ground_truth.images, ground_truth.objects
        self.valid_rows = np.flatnonzero(has_area(self.objects.box))
        self.is_lvis, self.max_detections = is_lvis(ground_truth), max_detections or _get_default_limit(ground_truth)
        # pycocotools breaks ties in score by image id, so images are numbered in that order.
        ids = self.images.id.tolist()
        self._image_ids = np.argsort(sorted(range(len(ids)), key=lambda row: (isinstance(ids[row], str), ids[row])))

    def relabel(self, detections: Detections) -> Detections:
        """Map `detections` to the evaluated classes, and drop those of other classes."""
        if self.is_lvis:
            order = np.lexsort((-detections.score, detections.image))
            ranks = rank_within_groups(detections.image[order])
            detections = detections.select(np.sort(order[ranks < self.max_detections]))
        labels = self.mapping.from_model[detections.label]
        return replace(detections, classes=self.mapping.classes, label=labels, sources=()).select(labels >= 0)

    def is_annotated(self, detections: Detections) -> np.ndarray:
        return self.images.annotated.get_entries(detections.image, detections.label)

    def is_evaluable(self, detections: Detections) -> np.ndarray:
        return self.is_annotated(detections) | self.images.incomplete.get_entries(detections.image, detections.label)

    def match_objects(
        self, rows: np.ndarray, detections: Detections, masks: list[Any] | None = None, labels: range | None = None
    ) -> hotcoco.COCOeval:
        """Match `detections` to the objects at `rows` by box, or by mask given their `masks`. Ids are indices + 1.

        `labels` restricts the classes, if the objects and detections have only those.
        """
        coco = hotcoco.COCO.from_arrays(
            self._build_image_records(rows, detections),
            [{"id": label, "name": str(label)} for label in labels or range(len(self.mapping.classes))],
            self._image_ids[self.objects.image[rows]],
            self.objects.label[rows],
            self.objects.box[rows],
            area=self.objects.area[rows],
            iscrowd=self.objects.crowd[rows],
            segmentation=masks,
        )
        table = np.column_stack([self._image_ids[detections.image], detections.box, detections.score, detections.label])
        detected_masks: list[Any] | None = None if masks is None else list(detections.masks or ())
        results = coco.load_res(table.astype(np.float64), segmentation=detected_masks)
        if detections.area is not None:
            results.update_anns(ids=np.arange(1, len(detections) + 1), area=detections.area)
        # The LVIS protocol is COCO's plus incomplete classes. `relabel` applies its per-image limit, and only to LVIS.
        results = results.cap_detections_per_image(None)
        matches = hotcoco.COCOeval(coco, results, "bbox" if masks is None else "segm", lvis_style=True)
        matches.params.max_dets = [self.max_detections]
        matches.evaluate()
        return matches

    def find_best_overlaps(
        self, rows: np.ndarray, detections: Detections, *, same_class: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each detection's highest box IoU with its image's objects in `rows`, and that object's row or -1."""
        best_iou, best_rows = np.zeros(len(detections)), np.full(len(detections), -1)
        groups = (group_rows(keys, len(self.images)) for keys in (detections.image, self.objects.image[rows]))
        for detection_rows, indices in zip(*groups, strict=True):
            if len(detection_rows) and len(candidates := rows[indices]):
                boxes = detections.box[detection_rows].astype(np.float64)
                iou = hotcoco.primitives.bbox_iou(boxes, self.objects.box[candidates], [False] * len(candidates))
                if same_class:
                    iou = iou * (detections.label[detection_rows, None] == self.objects.label[candidates])
                best_iou[detection_rows], best_rows[detection_rows] = iou.max(axis=1), candidates[iou.argmax(axis=1)]
        return best_iou, np.where(best_iou > 0, best_rows, -1)

    def _build_image_records(self, rows: np.ndarray, detections: Detections) -> list[dict[str, Any]]:
        """Return LVIS image records. They list only the detected classes, which keeps the lists short."""
        records: dict[int, dict[str, Any]] = {
            row: {
                "id": int(self._image_ids[row]),
                "width": int(self.images.width[row]),
                "height": int(self.images.height[row]),
                "neg_category_ids": [],
                "not_exhaustive_category_ids": [],
            }
            for row in np.union1d(self.objects.image[rows], detections.image).tolist()
        }
        class_count = len(detections.classes)
        image_rows, labels = np.divmod(np.unique(detections.image * class_count + detections.label), class_count)
        annotated = self.images.annotated.get_entries(image_rows, labels)
        for row, label, is_annotated in zip(image_rows.tolist(), labels.tolist(), annotated.tolist(), strict=True):
            records[row]["neg_category_ids" if is_annotated else "not_exhaustive_category_ids"].append(label)
        return [*records.values()]


def match_detections(ground_truth: Dataset, detections: Detections) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the true and false positives at IoU 0.5, given equal labels. A detection on a crowd is neither.

    This is VOC's rule: a detection can match only its best-overlapping object, and there is no limit per image.
    """
    objects, class_count = ground_truth.objects, len(ground_truth.classes)
    keys, gt_keys = detections.image * class_count + detections.label, objects.image * class_count + objects.label
    pairs = find_overlaps(keys, detections.box, gt_keys, objects.box)
    is_crowd = objects.crowd[pairs.second]
    matches = np.flatnonzero(~is_crowd & (pairs.iou >= 0.5))
    matches = matches[argmax_by_group(pairs.first[matches], pairs.iou[matches])]
    matches = matches[argmax_by_group(pairs.second[matches], detections.score[pairs.first[matches]])]
    is_true, is_ignored = np.zeros((2, len(detections)), bool)
    is_true[pairs.first[matches]] = True
    is_ignored[pairs.first[is_crowd & (pairs.intersection_over_first >= 0.5)]] = True
    return is_true, ~is_true & ~is_ignored
