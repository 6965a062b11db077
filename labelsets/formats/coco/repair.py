"""Fill in what a COCO file omits: the image directory and sizes, and the objects' boxes and areas."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...data.dataset import Dataset
from ...errors import LabelsetsError
from ...geometry.segmentation import get_polygon_area, get_polygon_box
from ...images.io import read_sizes
from ...utils.messages import log_repairs
from ..discovery import get_search_directories, locate_files
from .records import RecordNames


def locate_images(dataset: Dataset, path: Path, user_directory: Path | None) -> Dataset:
    """Set the image directory of each source of `dataset`, which was read from `path`."""
    sources, file_names = list(dataset.sources), dataset.images.file_name.copy()
    for index, source in enumerate(sources):
        rows = np.flatnonzero(dataset.images.source == index) if len(sources) > 1 else slice(None)
        # A recorded directory is never replaced by a search result, because other images may have the same names.
        directories = [source.image_root] if source.image_root else get_search_directories(path)
        root, file_names[rows] = locate_files(file_names[rows], directories, user_directory, path)
        root = root or user_directory or source.image_root
        sources[index] = replace(source, image_root=root and root.resolve())
    return replace(dataset, sources=tuple(sources), images=replace(dataset.images, file_name=file_names))


def fill_sizes(dataset: Dataset, path: Path) -> Dataset:
    """Read each missing width and height from the image file."""
    images, sizes = dataset.images, dataset.images.sizes
    if not (is_missing := ~sizes.all(axis=1)).any():
        return dataset
    for index, source in enumerate(dataset.sources):
        if source.image_root:
            rows = np.flatnonzero(is_missing & (images.source == index))
            sizes[rows] = read_sizes(source.image_root, images.file_name[rows].tolist())
    log_repairs(path, "sizes read from the image files", images.file_name[is_missing & sizes.all(axis=1)].tolist())
    return replace(dataset, images=replace(images, width=sizes[:, 0], height=sizes[:, 1]))


def fill_boxes(dataset: Dataset, path: Path) -> Dataset:
    """Compute each missing or zero box and area from the segmentation, or the area from the box."""
    objects = dataset.objects
    lacks_area, lacks_box = ~(objects.area > 0), ~((objects.box[:, 2] > 0) & (objects.box[:, 3] > 0))
    if not len(rows := np.flatnonzero(lacks_area | lacks_box)):
        return dataset
    box, area = objects.box.copy(), objects.area.copy()
    is_reversed = (box[:, 2:] < 0) & (box[:, :2] + box[:, 2:] >= 0)  # the origin is the right or the bottom edge
    box[:, :2] += np.where(is_reversed, box[:, 2:], 0)
    box[:, 2:] *= np.where(is_reversed, -1, 1)
    is_from_mask = np.zeros(len(box), bool)
    for row in rows.tolist():
        if segmentation := dataset.segmentation(row):
            try:
                mask_box, mask_area = _measure_segmentation(segmentation)
            except (ValueError, TypeError, OverflowError) as error:
                raise LabelsetsError(f"{path}: annotation {objects.id[row]} has an invalid mask: {error}") from error
            is_from_mask[row] = lacks_box[row] and (mask_area > 0 or np.isnan(box[row]).all())
            box[row] = mask_box if is_from_mask[row] else box[row]
            area[row] = mask_area if lacks_area[row] else area[row]
    area = np.where(area > 0, area, np.nan_to_num(box[:, 2] * box[:, 3]).clip(0))
    is_changed = is_from_mask | is_reversed.any(axis=1) | (area != objects.area)
    log_repairs(path, "areas computed", RecordNames(area != objects.area))
    log_repairs(path, "boxes computed from their segmentations", RecordNames(is_from_mask))
    log_repairs(path, "boxes with a negative size corrected", RecordNames(is_reversed.any(axis=1) & ~is_from_mask))
    return replace(dataset, objects=objects.with_boxes(is_changed, box[is_changed], area[is_changed]))


def _measure_segmentation(segmentation: list[list[float]] | dict[str, Any]) -> tuple[Sequence[float], float]:
    """Return the xywh box and the area of `segmentation`."""
    if isinstance(segmentation, dict):
        from hotcoco import mask  # unlike pycocotools, it validates the run lengths

        return list(mask.to_bbox(segmentation)), float(mask.area(segmentation))
    polygons = [np.reshape(polygon, (-1, 2)) for polygon in segmentation]
    return get_polygon_box(np.vstack(polygons)), sum(map(get_polygon_area, polygons))
