"""The tables of a `Dataset`. N counts images, M objects and C classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ..errors import LabelsetsError
from .class_matrix import ClassMatrix
from .records import Records
from .taxonomy import remap_class_mask

# In `Objects.stored_ids`: the record's box, area or crowd flag is missing or outdated, so the columns are serialized.
REWRITE = np.iinfo(np.int64).min

type ExtraFields = Sequence[Mapping[str, Any] | None]


@dataclass(frozen=True)
class LabelSet:
    """The classes that one group of images was annotated for."""

    name: str
    classes: tuple[str, ...]
    # Those of `classes` that a file without label sets declared and never used. Merging for training moves them to C⁻.
    unused_classes: tuple[str, ...] = field(default=(), compare=False, repr=False)
    fields: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def remap(self, old_names: Sequence[str], targets: np.ndarray, new_names: Sequence[str]) -> "LabelSet":
        """Return the label set after each class of `old_names` has moved to its index in `new_names`."""

        def remap_names(names: set[str]) -> tuple[str, ...]:
            mask = np.array([name in names for name in old_names] if names else (), bool)
            mask = remap_class_mask(mask, targets, len(new_names), np.logical_and) if names else mask
            return tuple(new_names[label] for label in np.flatnonzero(mask).tolist())

        return replace(self, classes=remap_names({*self.classes}), unused_classes=remap_names({*self.unused_classes}))


@dataclass(frozen=True)
class Source:
    """The origin of a group of images."""

    name: str
    image_root: Path | None  # absolute; None if the images were not found
    read_from: Path | None = None  # the annotation file, which distinguishes sources that have no `image_root`
    # The original class names, recorded when a mix file edits them, and the mix file's renames.
    classes: tuple[str, ...] = field(default=(), compare=False, repr=False)
    renames: dict[str, str] = field(default_factory=dict, compare=False, repr=False)
    # The original name for each class number, if the source was read from YOLO files. It is not saved.
    yolo_classes: dict[int, str] = field(default_factory=dict, compare=False, repr=False)
    fields: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Table:
    """Columns of equal length."""

    id: np.ndarray
    records: Records  # each row as it was read; a column takes precedence over the record's field

    def __len__(self) -> int:
        return len(self.id)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self):,} rows; {', '.join(column.name for column in fields(self))}>"

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return type(self)(**{column.name: getattr(self, column.name)[rows] for column in fields(self)})

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        def concatenate_column(chunks: list[Any]) -> Any:
            return np.concatenate(chunks) if isinstance(chunks[0], np.ndarray) else chunks[0].concatenate(chunks)

        return cls(**{c.name: concatenate_column([getattr(part, c.name) for part in parts]) for c in fields(cls)})


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Images(Table):
    """One row per image. `id` is int64, or has dtype object if some id is a string or exceeds int64."""

    file_name: np.ndarray
    width: np.ndarray  # 0 if unknown
    height: np.ndarray
    source: np.ndarray  # index in Dataset.sources
    label_set: np.ndarray  # index in Dataset.label_sets
    license: np.ndarray  # index in Dataset.licenses, or -1
    annotated: ClassMatrix  # C⁺
    incomplete: ClassMatrix  # the classes in C⁻ that are known to be present

    @property
    def sizes(self) -> np.ndarray:
        """Width and height [N, 2]."""
        return np.stack([self.width, self.height], axis=1)

    def with_coverage(self, annotated: ClassMatrix, incomplete: ClassMatrix) -> Self:
        """Return the table with another C⁺. A class that is in both matrices is annotated."""
        return replace(self, annotated=annotated, incomplete=incomplete & ~annotated)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Objects(Table):
    """One row per annotation. Ids are unique and positive."""

    image: np.ndarray  # row in Dataset.images
    label: np.ndarray  # index in Dataset.classes
    box: np.ndarray  # xywh, float64 [M, 4]
    area: np.ndarray
    crowd: np.ndarray  # true for an ignore region
    model_made: np.ndarray
    stored_ids: np.ndarray  # [M, 3] the record's id, image_id and category_id; it is copied while they are current

    @classmethod
    def from_columns(
        cls,
        shape: tuple[int, int],
        image: ArrayLike,
        label: ArrayLike,
        box: ArrayLike,
        crowd: ArrayLike | None,
        area: ArrayLike | None,
        extra: ExtraFields | None,
    ) -> Self:
        """Validate the object columns of `Dataset.from_columns` for a dataset of `shape` (N, C). Ids start at 1."""
        image, label = np.asarray(image, np.int64), np.asarray(label, np.int64)
        box, row_count = np.asarray(box, np.float64).reshape(-1, 4), len(image)
        if not row_count == len(label) == len(box) == len(image if extra is None else extra):
            raise LabelsetsError("image, label, box and extra must have one entry for each object")
        for name, indices, limit in (("image", image, shape[0]), ("label", label, shape[1])):
            if ((indices < 0) | (indices >= limit)).any():
                raise LabelsetsError(f"an object's {name} must be an index from 0 to {limit - 1}")
        area = box[:, 2] * box[:, 3] if area is None else np.array(area, np.float64)
        model_made = np.zeros(row_count, bool)
        for row, record in enumerate(() if extra is None else extra):
            if record:
                model_made[row], area[row] = record.get("origin") == "model", record.get("area", area[row])
        return cls(
            id=np.arange(1, row_count + 1),
            records=Records.empty(row_count) if extra is None else Records.from_dicts(extra),
            image=image,
            label=label,
            box=box,
            area=area,
            crowd=np.broadcast_to(False if crowd is None else crowd, row_count).astype(bool),
            model_made=model_made,
            stored_ids=np.full((row_count, 3), REWRITE),
        )

    def with_boxes(self, rows: np.ndarray | slice, box: np.ndarray, area: np.ndarray) -> Self:
        """Return the table with another `box` and `area` at `rows`. Saving writes them into the records."""
        boxes, areas, stored_ids = self.box.copy(), self.area.copy(), self.stored_ids.copy()
        boxes[rows], areas[rows], stored_ids[rows] = box, area, REWRITE
        return replace(self, box=boxes, area=areas, stored_ids=stored_ids)

    def with_records(self, records: Records) -> Self:
        """Return the table with other `records`, which need not contain the fields that have a column."""
        return replace(self, records=records, stored_ids=np.full((len(self), 3), REWRITE))

    def group_by_image(self, image_count: int) -> list[np.ndarray]:
        """Return the object rows of each image."""
        return group_rows(self.image, image_count)


def group_rows(keys: np.ndarray, key_count: int) -> list[np.ndarray]:
    """Return the ascending rows at which `keys` has each value from 0 to `key_count` - 1."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.searchsorted(keys[order], np.arange(1, key_count)))


def rank_within_groups(sorted_keys: np.ndarray) -> np.ndarray:
    """Return each entry's index within its run of equal keys."""
    return np.arange(len(sorted_keys)) - np.searchsorted(sorted_keys, sorted_keys)


def argmax_by_group(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the row of the highest of `values` for each distinct key."""
    order = np.lexsort((-values, keys))
    return order[np.unique(keys[order], return_index=True)[1]]


def make_id_column(ids: Sequence[Any] | np.ndarray) -> np.ndarray:
    """Return `ids` as int64 if they all fit, and otherwise with dtype object."""
    values = ids.tolist() if isinstance(ids, np.ndarray) else list(ids)
    is_integer = all(issubclass(value_type, int | np.integer) for value_type in set(map(type, values)))
    fits_int64 = is_integer and min(values, default=0) > -(2**63) and max(values, default=0) < 2**63
    return np.array(values, np.int64 if fits_int64 else object)


def make_text_column(texts: Sequence[str] | np.ndarray) -> np.ndarray:
    return np.array(texts, np.dtypes.StringDType())


def make_ids_unique(ids: np.ndarray, min_id: int | None = None) -> np.ndarray:
    """Keep the first occurrence of each id. Renumber repeats, and ids below `min_id`, from the maximum up."""
    keys = make_text_column(list(map(str, ids))) if ids.dtype == object else ids
    is_kept = np.ones(len(ids), bool)
    if not (keys[1:] > keys[:-1]).all():
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        is_kept[order[1:][keys[1:] == keys[:-1]]] = False
    if min_id is not None:
        is_kept &= ids >= min_id
    if is_kept.all():
        return ids
    numbers = ids
    if ids.dtype == object:
        numbers = np.array([int(text) for text in map(str, ids) if text.isdecimal() and len(text) < 20], object)
    max_id, ids = int(np.max(numbers, initial=0)), ids.copy()
    if max_id < 2**62:
        ids[~is_kept] = max_id + 1 + np.arange(len(ids) - is_kept.sum())
    else:  # the ids are hashes, and numbers above them would overflow
        used_ids = numbers[numbers <= len(ids)].astype(np.int64)
        ids[~is_kept] = np.setdiff1d(np.arange(1, len(ids) + 1), used_ids)[: (~is_kept).sum()]
    return ids
