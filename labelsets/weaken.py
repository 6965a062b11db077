"""Convert masks to weaker labels, to measure the trade-off between annotation cost and accuracy."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from .data import supervision
from .data.class_map import render_class_map
from .data.class_matrix import ClassMatrix
from .data.dataset import Dataset, DatasetLike, as_dataset
from .data.records import Records
from .data.supervision import BOXES, LEVELS, MASKS, POINTS, SQUIGGLES, TAGS
from .data.tables import Objects, Table
from .errors import LabelsetsError
from .geometry.masks import Mask, decode_mask
from .utils.parallel import map_batches
from .utils.progress import show_status

log = logging.getLogger(__name__)

MASK_FIELDS = ("segmentation", "void", "keypoints", "num_keypoints")  # these would leak an object's shape
MAX_SCRIBBLE_VERTICES = 12


@show_status("Weakening")
def weaken(
    dataset: DatasetLike,
    to: str,
    *,
    keep_masks: float = 0,
    budget: float | None = None,
    per_instance: bool = False,
    seed: int = 0,
) -> Dataset:
    """Return `dataset` with its masks converted `to` "boxes", "squiggles" (scribbles), "points" or "tags".

    A fraction `keep_masks` of the images keeps its masks. With `budget`, only as many images are kept as could be
    annotated in that many hours. An image gets one point or squiggle per class or, with `per_instance`, per object.
    `seed` fixes the sampling. Raise LabelsetsError for an invalid argument, or if `dataset` lacks the required labels.
    """
    if to not in LEVELS[:MASKS]:
        raise LabelsetsError(f"cannot weaken to '{to}'; choose from {', '.join(LEVELS[:MASKS])}")
    if not 0 <= keep_masks <= 1:
        raise LabelsetsError(f"keep_masks must be a fraction from 0 to 1, not {keep_masks}")
    if per_instance and to not in ("points", "squiggles"):
        raise LabelsetsError(f"only points and squiggles can be made per instance, not {to}")
    supervision.ensure_box_labels(dataset := as_dataset(dataset), "weaken")
    rng = np.random.default_rng(seed)
    levels = _assign_levels(dataset, LEVELS.index(to), keep_masks, rng)
    weakened = _to_tags(_to_sparse_labels(_to_boxes(dataset, levels), dataset, levels, per_instance, seed), levels)
    return weakened if budget is None else _select_within_budget(weakened, budget, rng)


def _assign_levels(dataset: Dataset, target: int, keep_masks: float, rng: np.random.Generator) -> np.ndarray:
    """Return the supervision level to convert each image to."""
    original_levels = supervision.get_image_levels(dataset)
    levels, mask_rows = np.minimum(original_levels, target), np.flatnonzero(original_levels == MASKS)
    if not len(mask_rows) and (target in (POINTS, SQUIGGLES) or keep_masks):
        raise LabelsetsError(f"the dataset has no masks to {'keep' if keep_masks else f'sample {LEVELS[target]} from'}")
    if target in (POINTS, SQUIGGLES) and (is_box_only := original_levels == BOXES).any():
        log.warning("Images that keep their boxes, as they have no masks to sample from: %s", f"{is_box_only.sum():,}")
        levels[is_box_only] = BOXES
    levels[rng.permutation(mask_rows)[: round(keep_masks * len(levels))]] = MASKS
    return levels


def _to_boxes(dataset: Dataset, levels: np.ndarray) -> Dataset:
    def remove_masks[T: Table](table: T, is_selected: np.ndarray) -> T:
        rows = np.flatnonzero(is_selected)
        records = table.records.edit_rows(rows, lambda old: {key: old[key] for key in old if key not in MASK_FIELDS})
        return replace(table, records=records)

    object_levels = levels[dataset.objects.image]
    boxes = dataset.objects.box[object_levels < MASKS]
    objects = remove_masks(dataset.objects, object_levels == BOXES)  # objects at lower levels are replaced later
    objects = objects.with_boxes(object_levels < MASKS, boxes, np.nan_to_num(boxes[:, 2:].prod(axis=1)))
    return replace(dataset, images=remove_masks(dataset.images, levels < MASKS), objects=objects)


def _to_sparse_labels(dataset: Dataset, source: Dataset, levels: np.ndarray, per_instance: bool, seed: int) -> Dataset:
    """Replace objects by points or scribbles that are sampled from their masks in `source`."""
    is_sparse, object_rows = np.isin(levels, (POINTS, SQUIGGLES)), source.objects.group_by_image(len(source))
    sample_batch = partial(_sample_sparse_labels, source, object_rows, levels, per_instance, seed)
    batches = map_batches(sample_batch, np.flatnonzero(is_sparse).tolist(), 64, "Sampling")
    samples = {row: vertices.round(1).tolist() for batch in batches for row, vertices in batch}
    objects, records = dataset.objects[np.array(list(samples), np.int64)], []
    for vertices, level, is_model_made in zip(samples.values(), levels[objects.image], objects.model_made, strict=True):
        record = {"point": vertices[0]} if level == POINTS else {"squiggle": vertices}
        records.append(record | {"origin": "model"} if is_model_made else record)
    boxes = np.reshape([[*vertices[0], 0, 0] for vertices in samples.values()], (-1, 4)).astype(float)
    objects = objects.with_records(Records.from_dicts(records))
    objects = replace(objects, box=boxes, area=np.zeros(len(objects)), crowd=np.zeros(len(objects), bool))
    return replace(dataset, objects=Objects.concatenate([dataset.objects[~is_sparse[dataset.objects.image]], objects]))


def _sample_sparse_labels(
    dataset: Dataset, by_image: list[np.ndarray], levels: np.ndarray, per_instance: bool, seed: int, rows: Sequence[int]
) -> list[tuple[int, np.ndarray]]:
    """Return object rows and vertices for the image `rows`. Like annotators, it takes the largest objects first."""
    objects, samples = dataset.objects, []
    for row in rows:
        class_map, rng = render_class_map(dataset, row, by_image[row]), np.random.default_rng([seed, row])
        sampled_labels: set[int] = set()
        for index in sorted(by_image[row].tolist(), key=lambda index: (objects.crowd[index], -objects.area[index])):
            label, segmentation = int(objects.label[index]), dataset.segmentation(index)
            if segmentation is None or (label in sampled_labels and not per_instance):
                continue
            visible_mask = decode_mask(segmentation, *class_map.shape) & (class_map == label)
            if visible_mask.any():
                samples.append((index, (sample_point if levels[row] == POINTS else sample_scribble)(visible_mask, rng)))
                sampled_labels.add(label)
    return samples


def sample_point(mask: Mask, rng: np.random.Generator) -> np.ndarray:
    """Return the center [1, 2] of a random pixel of `mask`, away from its boundary if possible."""
    return rng.choice(_find_interior_pixels(mask), 1) + 0.5


def sample_scribble(mask: Mask, rng: np.random.Generator) -> np.ndarray:
    """Return a sinusoidal polyline [P, 2] that follows the major axis of `mask` and stays inside it."""
    pixels = _find_interior_pixels(mask)
    centered = pixels - pixels.mean(axis=0)
    minor, major = (centered @ np.linalg.eigh(centered.T @ centered)[1]).T
    vertices, phase = [], rng.uniform(0, 2 * np.pi)
    for index, band in enumerate(np.array_split(np.argsort(major), min(MAX_SCRIBBLE_VERTICES, len(pixels)))):
        quantile = 0.5 + 0.2 * np.sin(phase + index)
        vertices.append(pixels[band[np.argsort(minor[band])[int(quantile * len(band))]]] + 0.5)
    polylines = [[vertices[0]]]
    for start, end in pairwise(vertices):
        x, y = np.linspace(start, end, 4 * int(np.abs(end - start).max()) + 2).astype(int).T
        if not mask[y, x].all():
            polylines.append([])
        polylines[-1].append(end)
    return np.array(max(polylines, key=len))


def _find_interior_pixels(mask: Mask) -> np.ndarray:
    """Return x and y [P, 2] of the pixels that are a margin away from the boundary, or of all if there are none."""
    y, x = np.nonzero(mask)
    margin = int(np.sqrt(len(x)) / 20)
    padded, is_interior = np.pad(mask, margin), np.ones(len(x), bool)
    for dy, dx in ((0, margin), (2 * margin, margin), (margin, 0), (margin, 2 * margin)):
        is_interior &= padded[y + dy, x + dx]
    return np.stack([x, y], axis=1)[is_interior if is_interior.any() else slice(None)]


def _to_tags(dataset: Dataset, levels: np.ndarray) -> Dataset:
    """Replace objects by tags. A tag is an incomplete class: it is known to be present, but has no objects."""
    images, is_removed = dataset.images, levels[dataset.objects.image] == TAGS
    removed, shape = dataset.select(object_rows=is_removed), (len(dataset), len(dataset.classes))
    # A class that has only a model's ignore regions moves to C⁻ too, but does not become a tag.
    annotated = images.annotated & ~ClassMatrix.from_pairs(removed.objects.image, removed.objects.label, shape)
    records = images.records.edit_rows(np.flatnonzero(levels == TAGS), lambda old: old | {"supervision": "tags"})
    images = images.with_coverage(annotated, images.incomplete | removed.get_present_classes())
    return replace(dataset, images=replace(images, records=records)).select(object_rows=~is_removed)


def _select_within_budget(dataset: Dataset, hours: float, rng: np.random.Generator) -> Dataset:
    """Sample images, stratified by level, until their annotation time reaches `hours`."""
    levels, sort_keys = supervision.get_image_levels(dataset), np.zeros(len(dataset))
    for level, image_count in zip(*np.unique(levels, return_counts=True), strict=True):
        sort_keys[levels == level] = (rng.permutation(image_count) + 0.5) / image_count
    order = np.argsort(sort_keys, kind="stable")
    rows = order[np.cumsum(supervision.estimate_annotation_seconds(dataset, levels)[order]) <= 3600 * hours + 1e-6]
    if not len(rows):
        raise LabelsetsError(f"a budget of {hours:g} hours is not enough to annotate one image")
    return dataset.select(np.sort(rows))
