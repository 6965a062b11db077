"""A dataset as columns, with each image's C⁺ (the classes annotated in it) and C⁻ (all other classes).

N counts images, M objects and C classes. A `Dataset` is immutable: methods return a new one that shares its arrays.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

import labelsets

from ..errors import LabelsetsError
from ..geometry.boxes import clip_boxes, xywh_to_xyxy
from ..geometry.segmentation import parse_segmentation
from ..utils.messages import format_truncated_list
from ..utils.paths import StrPath
from .class_matrix import ClassMatrix
from .records import Records, decode_json
from .serialization import write_coco
from .tables import ExtraFields, Images, LabelSet, Objects, Source, make_id_column, make_text_column
from .taxonomy import (
    ClassMapping,
    NameIndex,
    SourceClasses,
    Taxonomy,
    find_ambiguous_keys,
    hash_keywords,
    normalize_name,
    rename_categories,
)

log = logging.getLogger(__name__)

# Every image stores a bit per class, and `stats` compares every pair of label sets.
LIMITS = {"classes": 50_000, "label sets": 2_000, "sources": 2_000}

type DatasetLike = Dataset | StrPath
type JsonValue = dict[str, Any] | list[Any] | str | float | None

_decode_raw_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


@dataclass(frozen=True)
class Origin:
    """The arguments of `load`, as absolute paths."""

    paths: tuple[Path, ...]
    images: Path | None


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Dataset:
    """Images, objects, classes and label sets, from `labelsets.load` or `from_columns`. `len` counts the images."""

    categories: tuple[dict[str, Any], ...]  # COCO category records: id, name and any other fields
    label_sets: tuple[LabelSet, ...]
    sources: tuple[Source, ...]
    images: Images
    objects: Objects
    licenses: tuple[Any, ...] = ()
    header: dict[str, Any] = field(default_factory=dict)  # `info` and unknown top-level fields
    origin: Origin | None = None

    @classmethod
    def from_columns(
        cls,
        *,
        name: str,
        classes: Sequence[str],
        file_name: Sequence[str] | np.ndarray = (),
        width: ArrayLike = (),
        height: ArrayLike = (),
        image: ArrayLike = (),
        label: ArrayLike = (),
        box: ArrayLike = (),
        crowd: ArrayLike | None = None,
        area: ArrayLike | None = None,
        extra: ExtraFields | None = None,
        image_id: Sequence[int | str] | np.ndarray | None = None,
        image_extra: ExtraFields | None = None,
        class_extra: ExtraFields | None = None,
        annotated: ArrayLike | ClassMatrix | None = None,
        incomplete: ArrayLike | ClassMatrix | None = None,
        image_root: StrPath | None = None,
        read_from: StrPath | None = None,
    ) -> "Dataset":
        """Build a dataset with one source and one label set, both called `name`.

        Per image: `file_name` (relative to `image_root`), `width`, `height`, and optionally `image_id` (from 1).
        Per object: `image` (a row), `label` (an index in `classes`), `box` (xywh), and optionally `crowd` and `area`.
        `extra`, `image_extra` and `class_extra` are additional COCO fields per object (such as `segmentation`), image
        and class. `annotated` is C⁺ as bool [N, C], all true by default. A class in C⁻ is `incomplete` if it is marked
        so or has objects in the image. `read_from` is the annotation file to name in messages.

        Raise LabelsetsError if columns differ in length, an index is out of range, or `classes` exceeds the limit.
        """
        validate_limit("classes", len(classes), read_from or name)
        shape = image_count, _ = len(file_name), len(classes)
        images = Images(
            id=np.arange(1, image_count + 1) if image_id is None else make_id_column(image_id),
            records=Records.empty(image_count) if image_extra is None else Records.from_dicts(image_extra),
            file_name=make_text_column(file_name),
            width=np.broadcast_to(width, image_count).astype(np.int64),
            height=np.broadcast_to(height, image_count).astype(np.int64),
            source=np.zeros(image_count, np.int64),
            label_set=np.zeros(image_count, np.int64),
            license=np.full(image_count, -1),
            annotated=_to_class_matrix(annotated, shape, default=True),
            incomplete=_to_class_matrix(incomplete, shape, default=False),
        )
        class_fields = enumerate(zip(classes, class_extra or [None] * len(classes), strict=True), 1)
        root, annotation_path = (None if path is None else Path(path).resolve() for path in (image_root, read_from))
        dataset = cls(
            categories=tuple({"id": id_, "name": text, **(fields or {})} for id_, (text, fields) in class_fields),
            label_sets=(LabelSet(name, tuple(classes)),),
            sources=(Source(name, root, annotation_path),),
            images=images,
            objects=Objects.from_columns(shape, image, label, box, crowd, area, extra),
        )
        return dataset.normalize_classes(read_from or name, has_coverage=annotated is not None)

    def __len__(self) -> int:
        return len(self.images)

    def __repr__(self) -> str:
        names = format_truncated_list([label_set.name for label_set in self.label_sets])
        return f"<Dataset: {len(self)} images, {len(self.objects)} objects, {len(self.classes)} classes; {names}>"

    @cached_property
    def classes(self) -> tuple[str, ...]:
        return tuple(category["name"] for category in self.categories)

    @cached_property
    def category_ids(self) -> tuple[int | float | str, ...]:
        return tuple(category["id"] for category in self.categories)

    @cached_property
    def taxonomy(self) -> Taxonomy:
        """The classes, with each source's names for them. These default to the classes of the source's label sets."""
        names: list[dict[str, None]] = [{} for _ in self.sources]
        for pair in np.unique(self.images.source * len(self.label_sets) + self.images.label_set).tolist():
            source, label_set = divmod(pair, len(self.label_sets))
            names[source].update(dict.fromkeys(self.label_sets[label_set].classes or self.classes))
        keywords = (hash_keywords(source.name, source.image_root, source.read_from) for source in self.sources)
        sources = (
            SourceClasses(source.name, source.classes or tuple(default_names), source.renames, next(keywords))
            for source, default_names in zip(self.sources, names, strict=True)
        )
        return Taxonomy(self.classes, tuple(sources))

    @cached_property
    def _row_by_id(self) -> dict[str, int]:
        return {str(id_): row for row, id_ in enumerate(self.images.id.tolist())}

    def image_rows(self, ids: ArrayLike) -> np.ndarray:
        """Return the image row of each of `ids`, a list, array or tensor. Raise LabelsetsError for an unknown id."""
        try:
            values: Any = ids.tolist() if hasattr(ids, "tolist") else ids
            return np.array([self._row_by_id[str(id_)] for id_ in values], np.int64)
        except KeyError as error:
            raise LabelsetsError(f"no image has the id {error.args[0]}") from None

    def annotated(self, rows: ArrayLike | slice | None = None) -> np.ndarray:
        """Return C⁺ of the image `rows` (all by default) as bool [N, C]. C⁻ is its negation."""
        return self.images.annotated.to_dense(_to_index(rows))

    def incomplete(self, rows: ArrayLike | slice | None = None) -> np.ndarray:
        """Return the classes in C⁻ that are known to be present in the image `rows`, as bool [N, C]."""
        return self.images.incomplete.to_dense(_to_index(rows))

    def image_path(self, row: int) -> Path:
        """Return the path of image `row`. Raise LabelsetsError if its source's image directory was not found."""
        source, name = self.sources[self.images.source[row]], self.images.file_name[row]
        if source.image_root is None:
            raise LabelsetsError(
                f"{source.read_from or source.name}: its images, such as {name}, were not found; "
                "give their directory with --images"
            )
        return source.image_root / name.replace("\\", "/")

    def field(self, row: int, name: str) -> JsonValue:
        """Return the stored field `name` of object `row`, such as `score`, or None."""
        raw_value = decode_json(self.objects.records.get_raw(row), _decode_raw_fields).get(name)
        return None if raw_value is None else decode_json(raw_value)

    def segmentation(self, row: int) -> list[list[float]] | dict[str, Any] | None:
        """Return the COCO polygons or RLE of object `row`, or None. Raise LabelsetsError if they are invalid."""
        try:
            return parse_segmentation(self.objects.records.get_raw(row))
        except msgspec.ValidationError as error:
            if not self.field(row, "segmentation"):  # {} and "" are equivalent to []
                return None
            source = self.sources[self.images.source[self.objects.image[row]]]
            raise LabelsetsError(f"{source.name}: annotation {self.objects.id[row]}: {error}") from error

    def get_class_mask(self, names: Sequence[str]) -> np.ndarray:
        """Return bool [C], true for the classes in `names`."""
        requested = set(names)
        return np.array([name in requested for name in self.classes], bool)

    def get_class_names(self, mask: ArrayLike) -> tuple[str, ...]:
        """Return the names of the classes for which `mask`, bool [C], is true."""
        return tuple(self.classes[label] for label in np.flatnonzero(mask).tolist())

    def get_label_set_classes(self) -> ClassMatrix:
        """Return a matrix with one row per label set."""
        masks = [self.get_class_mask(label_set.classes) for label_set in self.label_sets]
        return ClassMatrix.from_dense(np.array(masks, bool).reshape(len(masks), len(self.classes)))

    def get_present_classes(self) -> ClassMatrix:
        """Return the classes that have objects in each image. Ignore regions that a model added do not count."""
        is_uncertain = self.objects.crowd & self.objects.model_made
        rows = ~is_uncertain if is_uncertain.any() else slice(None)
        shape = len(self), len(self.classes)
        return ClassMatrix.from_pairs(self.objects.image[rows], self.objects.label[rows], shape)

    def get_valid_boxes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows, sorted by image, of the objects with a valid box, and their clipped float32 xyxy boxes."""
        objects, boxes_xyxy = self.objects, xywh_to_xyxy(self.objects.box)
        clipped = clip_boxes(boxes_xyxy, self.images.sizes[objects.image]).astype(np.float32)
        is_valid = np.isfinite(boxes_xyxy).all(axis=1) & (clipped[:, 2:] > clipped[:, :2]).all(axis=1)
        is_clipped = is_valid & (np.abs(clipped - boxes_xyxy) > 0.05).any(axis=1)  # by more than rounding error
        is_skipped = ~is_valid
        for row in np.flatnonzero(is_skipped).tolist():
            is_skipped[row] = not (self.field(row, "point") or self.field(row, "squiggle"))
        for action, mask in (("with no area or a NaN skipped", is_skipped), ("clipped to the image", is_clipped)):
            if mask.any():
                names = format_truncated_list(dict.fromkeys(self.images.file_name[objects.image[mask]].tolist()), 3)
                log.warning("Boxes %s: %s (in %s)", action, f"{mask.sum():,}", names)
        rows = np.flatnonzero(is_valid)[np.argsort(objects.image[is_valid], kind="stable")]
        return rows, clipped[rows]

    def select(self, image_rows: ArrayLike | None = None, object_rows: ArrayLike | None = None) -> "Dataset":
        """Return the images at `image_rows`, in that order, with those of the objects at `object_rows` in them.

        Rows are distinct indices or a boolean mask; None selects all. The classes and C⁺ are unchanged.
        """
        images, kept_rows = self.images, np.arange(len(self.objects))[_to_index(object_rows)]
        new_rows = np.arange(len(images))
        if image_rows is not None:
            selected = new_rows[_to_index(image_rows)]
            images, new_rows = images[selected], np.full(len(images), -1)
            new_rows[selected] = np.arange(len(selected))
            kept_rows = kept_rows[new_rows[self.objects.image[kept_rows]] >= 0]
        objects = self.objects[kept_rows]
        return replace(self, images=images, objects=replace(objects, image=new_rows[objects.image]))

    def save(self, path: StrPath, image_fields: Callable[[int], dict[str, Any]] | None = None) -> None:
        """Write a COCO file with label sets to `path`, atomically. Raise LabelsetsError if `path` exists.

        `image_fields(row)` returns additional fields for an image record.
        """
        write_coco(self, path, image_fields)

    def with_objects(
        self,
        image: ArrayLike,
        label: ArrayLike,
        box: ArrayLike,
        crowd: ArrayLike | None,
        extra: ExtraFields | None = None,
    ) -> "Dataset":
        """Return the dataset with additional objects, given as in `from_columns`. C⁺ is unchanged."""
        new = Objects.from_columns((len(self), len(self.classes)), image, label, box, crowd, None, extra)
        new = replace(new, id=new.id + int(self.objects.id.max(initial=0)))
        return replace(self, objects=Objects.concatenate([self.objects, new])).with_coverage()

    def with_coverage(self, annotated: ClassMatrix | None = None, incomplete: ClassMatrix | None = None) -> "Dataset":
        """Return the dataset with another C⁺, if given. Classes in C⁻ that have objects are marked incomplete."""
        annotated = self.images.annotated if annotated is None else annotated
        incomplete = self.images.incomplete if incomplete is None else incomplete
        if (~annotated).any_per_row().any():
            incomplete = incomplete | self.get_present_classes()
        return replace(self, images=self.images.with_coverage(annotated, incomplete))

    def with_annotated(self, names: Sequence[str]) -> "Dataset":
        """Return the dataset with the classes `names` in every label set and in every image's C⁺."""
        mask = self.get_class_mask(names)
        label_sets = tuple(
            replace(
                label_set,
                classes=self.get_class_names(mask | self.get_class_mask(label_set.classes)),
                unused_classes=self.get_class_names(~mask & self.get_class_mask(label_set.unused_classes)),
            )
            for label_set in self.label_sets
        )
        return replace(self, label_sets=label_sets).with_coverage(self.images.annotated | mask)

    def without_unused_classes(self, exempt: Sequence[str] = ()) -> "Dataset":
        """Move each label set's `unused_classes` to C⁻, except `exempt`. Datasets often share one class list."""
        if not any(label_set.unused_classes for label_set in self.label_sets):
            return self
        label_sets, is_unused = list(self.label_sets), np.zeros((len(self.label_sets), len(self.classes)), bool)
        is_exempt = NameIndex(exempt).match(self.classes) >= 0
        for index, label_set in enumerate(self.label_sets):
            if not label_set.unused_classes:
                continue
            labels = self.objects.label[(self.images.label_set == index)[self.objects.image]]
            is_unused[index] = self.get_class_mask(label_set.unused_classes) & ~is_exempt
            is_unused[index, labels] = False
            if names := format_truncated_list(self.get_class_names(is_unused[index])):
                hint = "if they do not occur, say so with absent"
                log.info("%s declares but never uses %s: treated as not annotated (%s)", label_set.name, names, hint)
            classes = self.get_class_names(self.get_class_mask(label_set.classes) & ~is_unused[index])
            label_sets[index] = replace(label_set, classes=classes, unused_classes=())
        annotated = self.images.annotated & ClassMatrix.from_dense(~is_unused)[self.images.label_set]
        return replace(self, images=replace(self.images, annotated=annotated), label_sets=tuple(label_sets))

    def normalize_classes(self, origin: object, *, has_coverage: bool) -> "Dataset":
        """Finalize a dataset that was read from `origin`. `has_coverage` is whether the file stated C⁺."""
        dataset = self.rename_classes(self.classes).with_coverage()
        if ambiguous := find_ambiguous_keys(dataset.classes):
            names = format_truncated_list([f"'{c}'" for c in dataset.classes if normalize_name(c) in ambiguous], 10)
            log.info("%s: similar names are separate classes; a mix file's rename joins them: %s", origin, names)
        if has_coverage or not len(dataset.objects):  # a file without annotations contains negative images
            return dataset
        unused = dataset.get_class_names(np.bincount(dataset.objects.label, minlength=len(dataset.classes)) == 0)
        return replace(dataset, label_sets=tuple(replace(old, unused_classes=unused) for old in dataset.label_sets))

    def rename_classes(self, names: Sequence[str | None]) -> "Dataset":
        """Give each class its entry of `names`. None drops it with its objects; classes with one name are merged."""
        return self.relabel(*rename_categories(self.categories, names))

    def relabel(self, categories: Sequence[dict[str, Any]], targets: Sequence[int]) -> "Dataset":
        """Move each class to its entry of `targets`, an index in `categories`, or drop it if that is -1.

        A merged class is annotated only where all of its members were. A new class is in C⁻ everywhere.
        """
        indices, names = np.array(targets, np.int64), [category["name"] for category in categories]
        label_sets = tuple(label_set.remap(self.classes, indices, names) for label_set in self.label_sets)
        dataset = replace(self, categories=tuple(categories), label_sets=label_sets)
        if np.array_equal(indices, np.arange(len(categories))):
            return dataset
        objects = replace(self.objects, label=indices[self.objects.label])
        return replace(dataset, objects=objects if (indices >= 0).all() else objects[objects.label >= 0]).with_coverage(
            self.images.annotated.remap(indices, len(names), np.logical_and),
            self.images.incomplete.remap(indices, len(names), np.logical_or),
        )

    def apply_mapping(self, mapping: ClassMapping) -> "Dataset":
        """Return the dataset in `mapping.classes`, with each source's labels and C⁺ remapped. Rows are unchanged."""
        if mapping.is_identity:
            return self
        images, names = self.images, mapping.classes
        label_sets = [replace(label_set, classes=(), unused_classes=()) for label_set in self.label_sets]
        annotated, incomplete = ([ClassMatrix.full((0, len(names)), False)] for _ in range(2))
        for source in np.unique(images.source).tolist():
            rows, targets = np.flatnonzero(images.source == source), mapping.get_coverage_targets(source)
            annotated.append(images.annotated[rows].remap(targets, len(names), np.logical_and))
            incomplete.append(images.incomplete[rows].remap(mapping.from_dataset[source], len(names), np.logical_or))
            for index in np.unique(images.label_set[rows]).tolist():
                label_sets[index] = self.label_sets[index].remap(self.classes, targets, names)
        order = np.argsort(np.argsort(images.source, kind="stable"))
        first_labels = np.unique(mapping.from_dataset, return_index=True)[1] % len(self.classes)
        categories = tuple(self.categories[n] | {"name": name} for n, name in zip(first_labels, names, strict=True))
        labels = mapping.from_dataset[images.source[self.objects.image], self.objects.label]
        dataset = replace(
            self, categories=categories, label_sets=tuple(label_sets), objects=replace(self.objects, label=labels)
        )
        return dataset.with_coverage(*(ClassMatrix.concatenate(parts)[order] for parts in (annotated, incomplete)))


def as_dataset(dataset: DatasetLike, role: str = "train") -> Dataset:
    """Return `dataset`, loaded with `role` if it is a path. Public functions call this on their arguments."""
    # The loader is in a higher layer, so it is resolved at call time through the package's public API.
    return dataset if isinstance(dataset, Dataset) else labelsets.load(dataset, role=role)


def validate_limit(name: str, count: int, origin: object) -> None:
    """Raise LabelsetsError, naming `origin`, if `count` exceeds `LIMITS[name]`."""
    if count > LIMITS[name]:
        raise LabelsetsError(f"{origin}: {count:,} {name} are more than the limit of {LIMITS[name]:,}")


def _to_index(rows: ArrayLike | slice | None) -> np.ndarray | slice:
    if rows is None or isinstance(rows, slice):
        return rows or slice(None)
    return np.asarray(rows) if np.size(np.asarray(rows)) else np.zeros(0, np.int64)


def _to_class_matrix(mask: ArrayLike | ClassMatrix | None, shape: tuple[int, int], *, default: bool) -> ClassMatrix:
    if mask is None or isinstance(mask, ClassMatrix):
        return ClassMatrix.full(shape, default) if mask is None else mask
    dense = np.asarray(mask, bool)
    if dense.size != shape[0] * shape[1] or (dense.ndim > 1 and dense.shape != shape):
        raise LabelsetsError(
            f"annotated and incomplete must have the shape {shape} (images, classes), not {dense.shape}"
        )
    return ClassMatrix.from_dense(dense.reshape(shape))
