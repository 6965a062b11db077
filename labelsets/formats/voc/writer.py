"""Write a Pascal VOC directory."""

import logging
import re
from collections.abc import Iterable
from functools import partial
from html import escape
from pathlib import Path

import numpy as np

from ...errors import LabelsetsError
from ...geometry.masks import decode_mask, validate_mask_size
from ..export import Export
from ..mask_images import BACKGROUND, VOID, write_label_image

log = logging.getLogger(__name__)

ANNOTATION_TEMPLATE = """<annotation>
\t<folder>JPEGImages</folder>
\t<filename>{}</filename>
\t<size>
\t\t<width>{}</width>
\t\t<height>{}</height>
\t\t<depth>3</depth>
\t</size>
\t<segmented>{:d}</segmented>
{}</annotation>
"""
OBJECT_TEMPLATE = """\t<object>
\t\t<name>{}</name>
\t\t<pose>Unspecified</pose>
\t\t<truncated>0</truncated>
\t\t<difficult>{:d}</difficult>
\t\t<bndbox>
\t\t\t<xmin>{}</xmin>
\t\t\t<ymin>{}</ymin>
\t\t\t<xmax>{}</xmax>
\t\t\t<ymax>{}</ymax>
\t\t</bndbox>
\t</object>
"""
INVALID_CLASS_NAME = re.compile(r"[\x00-\x1f\ufffe\uffff]|^\s*$")
MAX_MASKS = VOID - 1  # per image


def write_dataset(export: Export) -> int:
    """Write `Annotations/`, `JPEGImages/` and `ImageSets/`, and return the number of objects written."""
    dataset, root, image_paths = export.dataset, export.root, []
    if invalid_names := list(filter(INVALID_CLASS_NAME.search, dataset.classes)):
        raise LabelsetsError(f"XML cannot store the class name {invalid_names[0]!r}; rename it in a mix file")
    (root / "Annotations").mkdir(parents=True)
    if export.masks and (image_count := (np.bincount(dataset.objects.image[export.has_valid_box]) > MAX_MASKS).sum()):
        message = "A VOC mask stores at most %d objects. Images in which further objects have only boxes: %d"
        log.warning(message, MAX_MASKS, image_count)
    for subset, rows in export.subsets.items():
        image_paths += export.write_subset(subset, "JPEGImages", partial(_write_annotation, export))
        stems = [export.stems[row] for row in rows]
        _write_lines(root / f"ImageSets/Main/{subset}.txt", stems)
        if segmented := [stem for stem in stems if export.masks and (root / f"SegmentationObject/{stem}.png").exists()]:
            _write_lines(root / f"ImageSets/Segmentation/{subset}.txt", segmented)
    _write_lines(root / "ImageSets/Main/trainval.txt", export.stems)
    _write_lines(root / "labels.txt", dataset.classes)
    export.write_sidecar(image_paths, is_skipped=np.zeros(len(dataset.objects), bool))
    return int(export.has_valid_box.sum())


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")


def _write_annotation(export: Export, image_row: int, file_name: str) -> None:
    classes, objects, size = export.dataset.classes, export.dataset.objects, export.get_size(image_row)
    rows, boxes_xyxy = export.get_objects(image_row)
    # Coordinates are 1-based and inclusive. They are rounded, because many readers accept only integers.
    top_left = np.minimum(boxes_xyxy[:, :2].round() + 1, size)
    boxes_xyxy = np.hstack([top_left, np.maximum(boxes_xyxy[:, 2:].round(), top_left)]).astype(int)
    elements = "".join(
        OBJECT_TEMPLATE.format(escape(classes[objects.label[row]], quote=False), bool(objects.crowd[row]), *box)
        for row, box in zip(rows.tolist(), boxes_xyxy.tolist(), strict=True)
    )
    is_segmented = export.masks and _write_masks(export, image_row, rows[:MAX_MASKS])
    text = ANNOTATION_TEMPLATE.format(escape(file_name, quote=False), *size, is_segmented, elements)
    (export.root / f"Annotations/{export.stems[image_row]}.xml").write_text(text, "utf-8")


def _write_masks(export: Export, image_row: int, rows: np.ndarray) -> bool:
    """Write the instance and class PNGs, unless none of the object `rows` has a mask. Smaller objects are on top."""
    dataset, (width, height), name = export.dataset, export.get_size(image_row), f"{export.stems[image_row]}.png"
    segmentations = {value: dataset.segmentation(row) for value, row in enumerate(rows.tolist(), 1)}
    if not (values := [value for value, segmentation in segmentations.items() if segmentation]):
        return False
    validate_mask_size(height, width)
    instances = np.full((height, width), BACKGROUND, np.uint8)
    voids = [dataset.images.records.get_fields(image_row).get("void"), *(dataset.field(row, "void") for row in rows)]
    for void in filter(None, voids):
        instances[decode_mask(void, height, width)] = VOID
    for value in sorted(values, key=lambda value: -dataset.objects.area[rows[value - 1]]):
        instances[decode_mask(segmentations[value], height, width)] = value
    write_label_image(export.root / "SegmentationObject" / name, instances)
    if len(dataset.classes) < VOID:
        class_values = np.arange(256, dtype=np.uint8)
        class_values[1 : len(rows) + 1] = dataset.objects.label[rows] + 1
        write_label_image(export.root / "SegmentationClass" / name, class_values[instances])
    return True
