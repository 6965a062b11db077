"""Merging the records of one image, so that it has the union of their label sets and objects, with no object twice.

`canonical` [N] is each image's canonical row, which is kept, and `duplicates` are the other rows.
"""

import logging
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from ..data.dataset import Dataset
from ..data.supervision import read_image_supervision, read_sparse_annotation
from ..data.tables import LabelSet
from ..errors import LabelsetsError
from ..geometry.boxes import find_overlaps, has_area
from ..utils.messages import format_truncated_list
from ..utils.names import make_unique_name
from .image_identity import SAME_BOX_IOU, find_canonical_rows

log = logging.getLogger(__name__)

# These fields describe a record and not its image, so they are never copied from a duplicate.
PER_RECORD_FIELDS = {"id", "file_name", "source_id", "source_file_name", "source_size", "source", "label_set"}


def deduplicate_images(dataset: Dataset, by_content: bool = False) -> Dataset:
    """Merge the images that have the same path or, if `by_content`, the same content."""
    canonical = find_canonical_rows(dataset, by_content)
    if not len(duplicates := np.flatnonzero(canonical != np.arange(len(canonical)))):
        return dataset
    dataset = _scale_to_canonical_size(dataset, canonical)
    is_repeated = _find_repeated_objects(dataset, canonical)
    names = format_truncated_list(dict.fromkeys(dataset.images.file_name[canonical[duplicates]].tolist()), 3)
    message = "Merged %s duplicate image records (%s), and removed %s duplicate boxes"
    log.info(message, f"{len(duplicates):,}", names, f"{is_repeated.sum():,}")
    dataset = _merge_label_sets(_merge_image_records(dataset, canonical, duplicates), canonical, duplicates)
    dataset = replace(dataset, objects=replace(dataset.objects, image=canonical[dataset.objects.image]))
    return dataset.select(np.unique(canonical), ~is_repeated).with_coverage()


def _scale_to_canonical_size(dataset: Dataset, canonical: np.ndarray) -> Dataset:
    """Scale the annotations of each resized duplicate to the size of its canonical image."""
    images, objects, sizes = dataset.images, dataset.objects, dataset.images.sizes
    is_resized = (sizes != sizes[canonical]).any(axis=1) & (sizes > 0).all(axis=1) & (sizes[canonical] > 0).all(axis=1)
    if not is_resized.any():
        return dataset
    image_rows, rows = np.flatnonzero(is_resized), np.flatnonzero(is_resized[objects.image])
    records = [_scale_image_record(dataset, row, sizes[canonical[row]]) for row in image_rows.tolist()]
    images = replace(images, records=images.records.replace_rows(image_rows, records))
    new_sizes = sizes[canonical[objects.image[rows]]]
    scales = new_sizes / sizes[objects.image[rows]]
    objects = objects.with_boxes(rows, objects.box[rows] * np.tile(scales, 2), objects.area[rows] * scales.prod(axis=1))
    records = [_scale_object_record(dataset, row, scales[n], new_sizes[n]) for n, row in enumerate(rows.tolist())]
    return replace(
        dataset, images=images, objects=replace(objects, records=objects.records.replace_rows(rows, records))
    )


def _scale_image_record(dataset: Dataset, row: int, size: np.ndarray) -> dict[str, Any]:
    images = dataset.images
    record, scale = images.records.get_fields(row), size / (images.width[row], images.height[row])
    if squiggles := read_image_supervision(dataset, row).background_squiggles:
        record["background_squiggles"] = [_scale_points(squiggle, scale) for squiggle in squiggles]
    try:
        return record | ({"void": _scale_segmentation(record["void"], scale, size)} if record.get("void") else {})
    except (ValueError, TypeError, OverflowError) as error:
        raise LabelsetsError(f"{images.file_name[row]}: its void has points that are not numbers") from error


def _scale_object_record(dataset: Dataset, row: int, scale: np.ndarray, size: np.ndarray) -> dict[str, Any]:
    record, sparse = dataset.objects.records.get_fields(row), read_sparse_annotation(dataset, row)
    try:
        for key, segmentation in (("segmentation", dataset.segmentation(row)), ("void", record.get("void"))):
            if segmentation:
                record[key] = _scale_segmentation(segmentation, scale, size)
        if sparse.point:
            record["point"] = _scale_points(sparse.point, scale)[0]
        if sparse.squiggle:
            record["squiggle"] = _scale_points(sparse.squiggle, scale)
        if isinstance(points := record.get("keypoints"), list) and len(points) % 3 == 0:  # x, y, visibility
            record["keypoints"] = [v if n % 3 == 2 else round(v * scale[n % 3], 2) for n, v in enumerate(points)]
    except (ValueError, TypeError, OverflowError) as error:
        name = dataset.images.file_name[dataset.objects.image[row]]
        raise LabelsetsError(f"{name}: annotation {dataset.objects.id[row]} has points that are not numbers") from error
    return record


def _scale_points(points: Any, scale: np.ndarray) -> np.ndarray:
    return (np.reshape(points, (-1, 2)) * scale).round(2)


def _scale_segmentation(segmentation: Any, scale: np.ndarray, size: np.ndarray) -> Any:
    from ..geometry.masks import decode_mask, encode_mask

    if isinstance(segmentation, dict):
        return encode_mask(decode_mask(segmentation, *size[::-1].tolist()))
    return [_scale_points(polygon, scale).ravel() for polygon in segmentation]


def _match_objects(dataset: Dataset, canonical: np.ndarray) -> list[tuple[float, int, int]]:
    """Return (-IoU, first row, second row), sorted, for matching objects in different records of one image."""
    objects = dataset.objects
    rows = np.flatnonzero(np.bincount(canonical, minlength=len(canonical))[canonical[objects.image]] > 1)
    image, boxes = objects.image[rows], objects.box[rows]
    keys = canonical[image] * len(dataset.classes) + objects.label[rows]
    # Boxes without area match only if they are equal, including their points if they have any.
    identities: dict[Any, int] = {}
    for n in np.flatnonzero(~has_area(boxes)).tolist():
        sparse, keypoints = read_sparse_annotation(dataset, rows[n]), dataset.field(rows[n], "keypoints")
        identity = keys[n], repr((boxes[n].tolist(), sparse.point, sparse.squiggle, keypoints))
        keys[n], boxes[n] = -1 - identities.setdefault(identity, len(identities)), 1
    # A pair's first box is not in its image's last record, and its second is not in the first record.
    last_record = np.zeros_like(canonical)
    np.maximum.at(last_record, canonical, np.arange(len(canonical)))
    is_earlier, is_later = image != last_record[canonical[image]], image != canonical[image]
    pairs = find_overlaps(keys[is_earlier], boxes[is_earlier], keys[is_later], boxes[is_later], SAME_BOX_IOU)
    first, second = rows[is_earlier][pairs.first], rows[is_later][pairs.second]
    is_ordered = objects.image[first] < objects.image[second]
    return sorted(zip(*(column[is_ordered].tolist() for column in (-pairs.iou, first, second)), strict=True))


def _find_repeated_objects(dataset: Dataset, canonical: np.ndarray) -> np.ndarray:
    """Return bool [M], true for the objects to remove. A kept object replaces at most one from each other record."""
    objects = dataset.objects
    priority = (2 * ~objects.model_made + ~objects.crowd).tolist()

    def is_second_preferred(first: int, second: int) -> bool:
        """Prefer ground truth to a pseudo-label, then an object to an ignore region, then a mask to a box."""
        if priority[first] != priority[second] or objects.records.get_raw(first) == objects.records.get_raw(second):
            return priority[second] > priority[first]
        return dataset.segmentation(first) is None and dataset.segmentation(second) is not None

    is_repeated, image_rows = np.zeros(len(objects), bool), objects.image.tolist()
    merged_records: dict[int, set[int]] = {}  # the image rows that each kept object represents
    for _, first, second in _match_objects(dataset, canonical):
        records = [merged_records.get(row) or {image_rows[row]} for row in (first, second)]
        if not (is_repeated[first] or is_repeated[second] or records[0] & records[1]):
            kept, removed = (second, first) if is_second_preferred(first, second) else (first, second)
            is_repeated[removed], merged_records[kept] = True, records[0] | records[1]
    return is_repeated


def _merge_image_records(dataset: Dataset, canonical: np.ndarray, duplicates: np.ndarray) -> Dataset:
    """Add to each canonical image the C⁺ of its duplicates, and the fields that it lacks."""
    images, targets = dataset.images, canonical[duplicates]
    columns = {name: getattr(images, name).merge_rows(duplicates, targets) for name in ("annotated", "incomplete")}
    for name, missing in (("license", -1), ("width", 0), ("height", 0)):
        column = columns[name] = getattr(images, name).copy()
        source_rows = duplicates[(column[targets] == missing) & (column[duplicates] != missing)][::-1]
        column[canonical[source_rows]] = column[source_rows]
    records: dict[int, dict[str, Any]] = {}
    for duplicate, row in zip(duplicates.tolist(), targets.tolist(), strict=True):
        record = records[row] = records.get(row) or images.records.get_fields(row)
        fields = images.records.get_fields(duplicate)
        record |= {key: value for key, value in fields.items() if key not in record and key not in PER_RECORD_FIELDS}
    columns["records"] = images.records.replace_rows(np.array([*records]), [*records.values()])
    return replace(dataset, images=replace(images, **columns))


def _merge_label_sets(dataset: Dataset, canonical: np.ndarray, duplicates: np.ndarray) -> Dataset:
    """Give each canonical image the union of its records' label sets, and remove those that lose all their images."""
    label_sets, column = list(dataset.label_sets), dataset.images.label_set.copy()
    indices_by_row: dict[int, set[int]] = {}
    for duplicate, row in zip(duplicates.tolist(), canonical[duplicates].tolist(), strict=True):
        indices_by_row.setdefault(row, {int(column[row])}).add(int(column[duplicate]))

    @cache
    def add_union(indices: tuple[int, ...]) -> int:
        members = [dataset.label_sets[index] for index in indices]
        name = "+".join(dict.fromkeys(part for member in members for part in member.name.split("+")))
        classes = dataset.get_class_names(dataset.get_class_mask([c for member in members for c in member.classes]))
        if (union := LabelSet(name, classes)) not in label_sets:
            label_sets.append(union := LabelSet(make_unique_name(name, {other.name for other in label_sets}), classes))
        return label_sets.index(union)

    for row, indices in indices_by_row.items():
        if len(indices) > 1:
            column[row] = add_union(tuple(sorted(indices)))
    column = column[canonical]
    kept = np.setdiff1d(np.arange(len(label_sets)), np.setdiff1d(dataset.images.label_set, column))
    images = replace(dataset.images, label_set=np.searchsorted(kept, column))
    return replace(dataset, images=images, label_sets=tuple(label_sets[index] for index in kept))
