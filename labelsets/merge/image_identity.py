"""Finding the image records that describe the same image. The first row of such a group is its canonical row."""

import logging
import os
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ..data.dataset import Dataset
from ..data.validation import PIXEL_TOLERANCE
from ..errors import LabelsetsError
from ..geometry.boxes import find_overlaps, has_area
from ..utils.messages import format_truncated_list

log = logging.getLogger(__name__)

SAME_BOX_IOU = 0.7
MAX_CANDIDATES = 8  # earlier images of a group of similar images that each later one is compared with
REGION_TOLERANCE = 1.5  # in gray levels, for the mean over a region, in which compression errors cancel out


def find_canonical_rows(dataset: Dataset, by_content: bool) -> np.ndarray:
    """Return, for each image, the first row with the same path or, if `by_content`, the same content."""
    canonical = _match_by_path(dataset)
    _validate_declared_sizes(dataset, canonical)
    return _match_by_content(dataset, np.unique(canonical))[canonical] if by_content else canonical


def _match_by_path(dataset: Dataset) -> np.ndarray:
    paths = [path.replace("\\", "/").rpartition("/") for path in dataset.images.file_name.tolist()]
    name_counts = Counter(name for _, _, name in paths)

    @cache
    def resolve_directory(source_index: int, directory: str) -> Any:
        source = dataset.sources[source_index]
        if source.image_root is None:  # then paths are comparable only within one annotation file
            return source.read_from or source_index, directory
        return os.path.realpath(source.image_root / directory.replace("\0", "?"))

    canonical, row_by_path = np.arange(len(paths)), dict[Any, int]()
    for row, (directory, _, name) in enumerate(paths):
        if name and name_counts[name] > 1:
            key = resolve_directory(int(dataset.images.source[row]), directory), name
            canonical[row] = row_by_path.setdefault(key, row)
    return canonical


def _validate_declared_sizes(dataset: Dataset, canonical: np.ndarray) -> None:
    """Raise LabelsetsError if records that resolve to one file declare different sizes."""
    images, duplicates = dataset.images, np.flatnonzero(canonical != np.arange(len(canonical)))
    sizes = images.sizes
    for row in np.union1d(duplicates, canonical[duplicates]).tolist():
        if b'"source_size"' in bytes(images.records.get_raw(row)):  # the declared size was replaced by the file's
            with suppress(TypeError, ValueError, LookupError, OverflowError):
                sizes[row] = images.records.get_fields(row)["source_size"]
    is_known = sizes.all(axis=1) & sizes[canonical].all(axis=1)
    for row in np.flatnonzero(is_known & (abs(sizes - sizes[canonical]) > PIXEL_TOLERANCE).any(axis=1)):
        sources = {n: dataset.sources[images.source[n]] for n in (canonical[row], row)}
        details = " and ".join(f"{source.name} declares {sizes[n, 0]}×{sizes[n, 1]}" for n, source in sources.items())
        raise LabelsetsError(
            f"two records resolve to {(sources[row].image_root or Path()) / images.file_name[row]}, but {details}; "
            "set each source's image directory with images: in a mix file, or correct the size"
        )


def _match_by_content(dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    """Return the canonical row of each image, comparing the files of `rows` only."""
    from ..images.duplicates import compute_fingerprints, group_duplicates

    canonical, sizes = np.arange(len(dataset)), dataset.images.sizes
    fingerprints: list[Any] = compute_fingerprints([dataset.image_path(row) for row in rows], sizes[rows].tolist())
    if errors := [error for error in fingerprints if isinstance(error, str)]:
        log.warning("%s images could not be compared: %s", f"{len(errors):,}", "; ".join(errors[:3]))
    objects_by_image, separate_names = dataset.objects.group_by_image(len(dataset)), []
    for members in group_duplicates(fingerprints):
        distinct: list[int] = []
        for index in members:
            for candidate in distinct[:MAX_CANDIDATES]:
                pair = {rows[n]: fingerprints[n] for n in (candidate, index)}
                if not _has_conflicting_labels(dataset, objects_by_image, sizes, pair):
                    canonical[rows[index]] = rows[candidate]
                    break
            else:
                distinct.append(index)
        separate_names += dataset.images.file_name[rows[distinct[1:]]].tolist()
    if separate_names:
        names = format_truncated_list(separate_names, 3)
        log.info("Similar images not merged, as their labels disagree: %s (%s)", f"{len(separate_names):,}", names)
    return canonical


def _has_conflicting_labels(
    dataset: Dataset, objects_by_image: list[np.ndarray], sizes: np.ndarray, fingerprints: dict[int, Any]
) -> bool:
    """Return whether the labels show two similar images, whose rows are the keys of `fingerprints`, to be different.

    They do if each has an object that the other lacks, or if one has such an object where their pixels differ.
    """
    from ..geometry.masks import get_box_slices
    from ..images.duplicates import compute_difference, has_same_pixels

    objects, scales = dataset.objects, np.tile(np.maximum(sizes[[*fingerprints]], 1), 2)
    rows = [objects_by_image[row][has_area(objects.box[objects_by_image[row]])] for row in fingerprints]
    boxes = [objects.box[object_rows] * scales[0] / scale for object_rows, scale in zip(rows, scales, strict=True)]
    pairs = find_overlaps(objects.label[rows[0]], boxes[0], objects.label[rows[1]], boxes[1], SAME_BOX_IOU)
    unmatched_rows, regions = (np.delete(rows[0], pairs.first), np.delete(rows[1], pairs.second)), []
    for unmatched, scale, other_row in zip(unmatched_rows, scales, reversed(fingerprints), strict=True):
        is_ground_truth = ~objects.crowd[unmatched] & ~objects.model_made[unmatched]
        is_missing = is_ground_truth & dataset.annotated(other_row)[objects.label[unmatched]]
        regions.append(objects.box[unmatched[is_missing]] / scale)
    if not any(map(len, regions)) or has_same_pixels(*fingerprints.values()):
        return False
    if all(map(len, regions)):
        return True
    difference = compute_difference(*fingerprints.values())
    patches = (difference[get_box_slices(box)] for box in np.concatenate(regions) * np.tile(difference.shape[1::-1], 2))
    return any(patch.size and abs(patch.mean((0, 1))).max() > REGION_TOLERANCE for patch in patches)
