"""Validation of a dataset's image sizes and box format, for every command that relies on its coordinates."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import LabelsetsError
from ..geometry.boxes import has_area, xywh_to_xyxy, xyxy_to_xywh
from ..geometry.segmentation import get_polygon_box
from ..utils.messages import format_truncated_list
from .dataset import Dataset
from .tables import Images

log = logging.getLogger(__name__)

PIXEL_TOLERANCE = 2  # by which annotation tools disagree about an edge
SAMPLED_IMAGE_COUNT, SAMPLED_POLYGON_COUNT = 16, 200  # per source
# Without polygons or areas, xyxy boxes are inferred if this many extend far beyond the image when read as xywh.
MIN_OUT_OF_BOUNDS_COUNT, MIN_OUT_OF_BOUNDS_FRACTION = 3, 0.2
XYXY, CXCYWH = "corners (x1, y1, x2, y2)", "centers (center x, center y, width, height)"
NORMALIZED = "fractions of the image's size"


def validate_geometry(dataset: Dataset) -> Dataset:
    """Return `dataset` with its images' actual sizes. Raise LabelsetsError if its box coordinates are ambiguous."""
    validate_box_format(dataset)
    return repair_image_sizes(dataset)


def repair_image_sizes(dataset: Dataset, *, best_effort: bool = False) -> Dataset:
    """Replace each wrong declared size by the image's actual size, if the boxes are clearly in the actual pixels.

    Otherwise raise LabelsetsError. With `best_effort`, which suits commands that use no pixels, nothing is raised, and
    all of a source's images are measured only if a sample of them has a wrong size.
    """
    images, declared, sizes = dataset.images, dataset.images.sizes, dataset.images.sizes
    for index, source in enumerate(dataset.sources):
        if source.image_root is None or not len(rows := np.flatnonzero(images.source == index)):
            continue
        sample = rows[:: max(1, len(rows) // SAMPLED_IMAGE_COUNT)]
        if best_effort and (_measure_images(source.image_root, images, sample, declared) == declared[sample]).all():
            continue
        sizes[rows] = _measure_images(source.image_root, images, rows, declared)
        mismatched = rows[(sizes[rows] != declared[rows]).any(axis=1) & declared[rows].all(axis=1)]
        if not len(mismatched):
            continue
        origin, mismatch_count = source.read_from or source.name, f"{len(mismatched):,}"
        if (row := _find_ambiguous_image(dataset, mismatched, declared, sizes)) is None:
            names = format_truncated_list(images.file_name[mismatched].tolist(), 3)
            log.warning("%s: wrong sizes replaced by the actual sizes: %s (%s)", origin, mismatch_count, names)
        elif best_effort:
            sizes[rows] = declared[rows]
        else:
            raise LabelsetsError(
                f"{origin}: declares {declared[row, 0]}×{declared[row, 1]} for {dataset.image_path(row)}, which is "
                f"{sizes[row, 0]}×{sizes[row, 1]}, and its boxes are not clearly in that image's pixels (wrong sizes: "
                f"{mismatch_count}); correct the sizes and boxes, or name the annotated images' directory with images: "
                "in a mix file"
            )
    if not len(changed := np.flatnonzero((sizes != declared).any(axis=1))):
        return dataset
    rows = changed[declared[changed].all(axis=1)]
    fields = [images.records.get_fields(row) | {"source_size": declared[row]} for row in rows.tolist()]
    records = images.records.replace_rows(rows, fields)
    return replace(dataset, images=replace(images, width=sizes[:, 0], height=sizes[:, 1], records=records))


def _measure_images(root: Path, images: Images, rows: np.ndarray, declared: np.ndarray) -> np.ndarray:
    """Return the actual size of each image in `rows`, or its `declared` size if the file is unreadable."""
    from ..images.io import read_sizes

    sizes = read_sizes(root, images.file_name[rows].tolist(), declared[rows].tolist())
    return np.where(sizes > 0, sizes, declared[rows])


def _find_ambiguous_image(dataset: Dataset, rows: np.ndarray, declared: np.ndarray, actual: np.ndarray) -> int | None:
    """Return one of the wrongly sized `rows` whose boxes may be in the declared pixels, or None."""
    rows = rows[(abs(declared[rows] - actual[rows]) > PIXEL_TOLERANCE).any(axis=1)]
    object_rows = np.flatnonzero(np.isin(dataset.objects.image, rows))
    image, bottom_right = dataset.objects.image[object_rows], xywh_to_xyxy(dataset.objects.box[object_rows])[:, 2:]
    is_ambiguous = (bottom_right > actual[image] + PIXEL_TOLERANCE).any(axis=1)
    # In an image that is larger than declared, boxes in either size's pixels would fit.
    if not (bottom_right > declared[image] + PIXEL_TOLERANCE).any():
        is_ambiguous |= (actual[image] > declared[image] + PIXEL_TOLERANCE).any(axis=1)
    if is_ambiguous.any():
        return int(image[is_ambiguous.argmax()])
    for object_row, row in zip(object_rows.tolist(), image.tolist(), strict=True):
        if isinstance(rle := dataset.segmentation(object_row), dict) and rle["size"][::-1] == declared[row].tolist():
            return row
    return None


def validate_box_format(dataset: Dataset) -> None:
    """Raise LabelsetsError if a source's boxes are evidently not xywh in pixels."""
    for origin, detail in find_box_format_faults(dataset):
        raise LabelsetsError(f"{origin}: {detail}")


def find_box_format_faults(dataset: Dataset) -> Iterator[tuple[str, str]]:
    """Yield the annotation file and a description, for each source whose boxes are in another format."""
    rows = np.flatnonzero(has_area(dataset.objects.box) & ~dataset.objects.model_made)
    sources, image_sizes = dataset.images.source[dataset.objects.image[rows]], dataset.images.sizes
    for index in np.unique(sources).tolist():
        source_rows, source = rows[sources == index], dataset.sources[index]
        if box_format := _infer_source_box_format(dataset, source_rows, image_sizes):
            example = ", ".join(f"{value:g}" for value in dataset.objects.box[source_rows[0]])
            hint = "convert them to left, top, width and height in pixels"
            yield str(source.read_from or source.name), f"its boxes, such as [{example}], are {box_format}; {hint}"


def _infer_source_box_format(dataset: Dataset, rows: np.ndarray, image_sizes: np.ndarray) -> str | None:
    """Compare the boxes with their polygons if they have any, and otherwise with their areas and their images."""
    boxes = dataset.objects.box[rows]
    if (box_format := infer_box_format(boxes, image_sizes[dataset.objects.image[rows]])) == NORMALIZED:
        return box_format

    sample = rows[:: max(1, len(rows) // SAMPLED_POLYGON_COUNT)].tolist()
    if polygons := {row: rings for row in sample if isinstance(rings := dataset.segmentation(row), list)}:
        bounds = np.array([get_polygon_box(np.concatenate(rings).reshape(-1, 2)) for rings in polygons.values()])
        boxes = dataset.objects.box[[*polygons]]
        from_centers = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, 2:]])
        as_xywh = {None: boxes, XYXY: xyxy_to_xywh(boxes), CXCYWH: from_centers}
        fits = {name: abs(converted - bounds).max(axis=1) <= PIXEL_TOLERANCE for name, converted in as_xywh.items()}
        return next((name for name in (XYXY, CXCYWH) if (fits[name] & ~fits[None]).mean() > 0.5), box_format)

    area, xyxy_extent = dataset.objects.area[rows], xyxy_to_xywh(boxes)[:, 2:]
    has_xyxy_area = (xyxy_extent > 0).all(axis=1) & np.isclose(area, xyxy_extent.prod(axis=1), 1e-3)
    has_xyxy_area &= ~np.isclose(area, boxes[:, 2] * boxes[:, 3], 0.05)
    return XYXY if has_xyxy_area.mean() > 0.5 else box_format


def infer_box_format(boxes: np.ndarray, sizes: np.ndarray) -> str | None:
    """Return the format that `boxes` evidently have instead of xywh, or None, given their images' `sizes` [M, 2]."""
    start, extent = boxes[:, :2], boxes[:, 2:]
    is_normalized = (boxes <= 1).all(axis=1) & (extent > 0).all(axis=1) & (extent < 1).any(axis=1)
    if (is_normalized & (sizes != 1).all(axis=1)).sum() > len(boxes) / 2:
        return NORMALIZED
    sizes = np.where(sizes > 0, sizes, np.inf)
    valid_xyxy_count = ((start <= extent) & (extent <= sizes + PIXEL_TOLERANCE)).all(axis=1).sum()
    out_of_bounds_count = (start + extent > 1.1 * sizes).any(axis=1).sum()
    is_out_of_bounds = out_of_bounds_count >= max(MIN_OUT_OF_BOUNDS_COUNT, MIN_OUT_OF_BOUNDS_FRACTION * len(boxes))
    return XYXY if is_out_of_bounds and valid_xyxy_count >= 0.98 * len(boxes) else None


def find_ignored_classes(dataset: Dataset) -> list[str]:
    """Return the classes that have ignore regions and no other object."""
    labels, is_crowd = dataset.objects.label, dataset.objects.crowd
    object_counts = np.bincount(labels[~is_crowd], minlength=len(dataset.classes))
    return [dataset.classes[label] for label in np.unique(labels[is_crowd]) if not object_counts[label]]
