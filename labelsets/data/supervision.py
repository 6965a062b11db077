"""Supervision levels. A label set says which classes were annotated in an image, and a supervision level says how."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from ..errors import LabelsetsError
from ..geometry.segmentation import Finite
from .dataset import Dataset
from .records import decode_json

LEVELS = ("tags", "points", "squiggles", "boxes", "masks")
TAGS, POINTS, SQUIGGLES, BOXES, MASKS = range(len(LEVELS))
# By level, as Bearman et al. measured it. Boxes are estimated as the tags plus a fifteenth of the work for masks.
SECONDS_PER_IMAGE = np.array([20.0, 22.1, 34.9, 34.6, 239.7])
INSTANCE_POINTS_SECONDS = 23.3  # per image, with a point on every instance instead of one per class


class SparseAnnotation(msgspec.Struct):
    """The fields of an annotation that has no box."""

    point: tuple[Finite, Finite] | None = None
    squiggle: list[tuple[Finite, Finite]] | None = None
    confidence: float = 1.0


class ImageSupervision(msgspec.Struct):
    supervision: Any = None
    background_squiggles: list[list[tuple[Finite, Finite]]] = []


class _RawSegmentation(msgspec.Struct, gc=False):
    segmentation: msgspec.Raw = msgspec.Raw()


_decode_sparse_annotation = msgspec.json.Decoder(SparseAnnotation, strict=False).decode
_decode_image_supervision = msgspec.json.Decoder(ImageSupervision, strict=False).decode
_decode_raw_segmentations = msgspec.json.Decoder(list[_RawSegmentation]).decode


def read_sparse_annotation(dataset: Dataset, object_row: int) -> SparseAnnotation:
    try:
        return _decode_sparse_annotation(dataset.objects.records.get_raw(object_row))
    except msgspec.ValidationError as error:
        raise LabelsetsError(f"annotation {dataset.objects.id[object_row]}: {error}") from error


def read_image_supervision(dataset: Dataset, image_row: int) -> ImageSupervision:
    try:
        return _decode_image_supervision(dataset.images.records.get_raw(image_row))
    except msgspec.ValidationError as error:
        raise LabelsetsError(f"{dataset.images.file_name[image_row]}: {error}") from error


def _iter_sparse_levels(dataset: Dataset) -> Iterator[tuple[int, int]]:
    """Yield the row and the level of each point or squiggle. Only objects without a box need decoding."""
    for row in np.flatnonzero(~(dataset.objects.box[:, 2:] > 0).all(axis=1)).tolist():
        if (sparse := read_sparse_annotation(dataset, row)).squiggle or sparse.point:
            yield row, SQUIGGLES if sparse.squiggle else POINTS


def get_object_levels(dataset: Dataset) -> np.ndarray:
    records, levels = dataset.objects.records, np.full(len(dataset.objects), BOXES)
    for rows in records.iter_blocks("Scanning for masks"):
        block = decode_json(records[rows].to_json_array(), _decode_raw_segmentations)
        lengths = np.array([len(record.segmentation) for record in block])
        levels[rows][lengths > len("null")] = MASKS
        for row in rows.start + np.flatnonzero((lengths > len("null")) & (lengths < 64)):  # short enough to be empty
            levels[row] = BOXES if dataset.segmentation(row) is None else MASKS
    for row, level in _iter_sparse_levels(dataset):
        levels[row] = level
    return levels


def get_image_levels(dataset: Dataset, object_levels: np.ndarray | None = None) -> np.ndarray:
    """Return the weakest level of each image's objects. Crowds count only in an image with no other object."""
    object_levels = get_object_levels(dataset) if object_levels is None else object_levels
    levels = np.full(len(dataset), 2 * len(LEVELS))  # an image without objects only lists absent classes: TAGS
    np.minimum.at(levels, dataset.objects.image, object_levels + len(LEVELS) * dataset.objects.crowd)
    return levels % len(LEVELS)


def estimate_annotation_seconds(dataset: Dataset, levels: np.ndarray) -> np.ndarray:
    """Return the time to annotate each image at its entry of `levels`."""
    instance_counts, is_points = np.bincount(dataset.objects.image, minlength=len(levels)), levels == POINTS
    is_per_instance = (is_points & (instance_counts > dataset.get_present_classes().count_per_row())).any()
    return np.where(is_per_instance & is_points, INSTANCE_POINTS_SECONDS, SECONDS_PER_IMAGE[levels])


def estimate_annotation_cost(dataset: Dataset) -> list[dict[str, Any]]:
    """Return, for each level in use, its image count and the hours to annotate those images."""
    levels = get_image_levels(dataset)
    seconds = estimate_annotation_seconds(dataset, levels)
    return [
        {"level": LEVELS[n], "images": int((levels == n).sum()), "hours": round(seconds[levels == n].sum() / 3600, 3)}
        for n in np.unique(levels)[::-1].tolist()
    ]


def ensure_box_labels(dataset: Dataset, operation: str) -> None:
    """Raise LabelsetsError for points, squiggles or tags, whose objects `operation` would treat as background."""
    levels = {int(dataset.objects.image[row]): level for row, level in _iter_sparse_levels(dataset)}
    # Open Images and LVIS also have images with only incomplete classes, but do not mark them as tagged.
    is_empty = np.bincount(dataset.objects.image, minlength=len(dataset)) == 0
    rows = np.flatnonzero(dataset.images.incomplete.any_per_row() & is_empty).tolist()
    levels |= {row: TAGS for row in rows if read_image_supervision(dataset, row).supervision == "tags"}
    if levels:
        names = " or ".join(LEVELS[level] for level in sorted(set(levels.values())))
        raise LabelsetsError(
            f"{operation} needs boxes or masks, but {len(levels):,} images, such as "
            f"{dataset.images.file_name[min(levels)]}, have only {names}; use those with train --task semantic"
        )
