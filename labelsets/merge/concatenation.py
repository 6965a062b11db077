"""Concatenation of datasets. Every image keeps its C⁺."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import labelsets

from ..data.dataset import Dataset, DatasetLike, as_dataset, validate_limit
from ..data.tables import Images, LabelSet, Objects, Source, make_id_column, make_ids_unique
from ..data.taxonomy import unify_names
from ..errors import LabelsetsError
from ..utils.messages import format_truncated_list
from ..utils.names import make_unique_name
from ..utils.progress import show_status
from .deduplication import deduplicate_images

log = logging.getLogger(__name__)

ORIGIN = "the merged dataset"  # in error messages


@show_status("Merging")
def merge(*datasets: DatasetLike, dedupe: bool = False, role: str = "train") -> Dataset:
    """Merge `datasets`, which may be paths to load with `role`. Classes match by name, and unique ids are kept.

    Images with the same path become one image; with `dedupe`, so do images with the same content. A class that a file
    without label sets declares and never uses moves to its C⁻, unless `role` is "val".

    Raise LabelsetsError if `datasets` is empty or invalid, exceeds a limit, or declares two sizes for one file.
    """
    if not datasets:
        raise LabelsetsError("at least one dataset is required")
    paths = [path for path in datasets if not isinstance(path, Dataset)]
    if len(paths) == len(datasets):  # they are loaded together, because a mix file's edits depend on the other sources
        dataset = labelsets.load(*paths, role=role)
        return merge(dataset, dedupe=True, role=role) if dedupe else dataset
    inputs = [as_dataset(dataset, role) for dataset in datasets]
    validate_limit("label sets", sum(len(dataset.label_sets) for dataset in inputs), ORIGIN)
    validate_limit("sources", len({(s.name, s.image_root) for dataset in inputs for s in dataset.sources}), ORIGIN)
    if len(inputs) > 1 and role == "train":
        inputs = [dataset.without_unused_classes() for dataset in inputs]
    merged = deduplicate_images(concatenate_datasets(unify_classes(inputs)), dedupe)
    validate_limit("label sets", len(merged.label_sets), ORIGIN)  # deduplication adds unions of label sets
    images = replace(merged.images, id=make_ids_unique(merged.images.id))
    return replace(merged, images=images, objects=replace(merged.objects, id=make_ids_unique(merged.objects.id)))


def unify_classes(datasets: Sequence[Dataset]) -> list[Dataset]:
    """Give every dataset the union of their classes. The first that has a class determines its spelling and id."""
    union: dict[int, dict[str, Any]] = {}
    spellings: dict[str, None] = {}
    targets = unify_names([dataset.classes for dataset in datasets])
    for dataset, labels in zip(datasets, targets, strict=True):
        for category, label in zip(dataset.categories, labels, strict=True):
            merged = union.setdefault(label, dict(category))
            merged |= {key: value for key, value in category.items() if key not in merged}
            if merged["name"] != category["name"]:
                spellings[f"{category['name']} = {merged['name']}"] = None
    validate_limit("classes", len(union), ORIGIN)
    if spellings:
        log.info("Class names merged across sources: %s", format_truncated_list(spellings, 100))
    categories = _with_unique_ids([*union.values()])
    return [dataset.relabel(categories, labels) for dataset, labels in zip(datasets, targets, strict=True)]


def _with_unique_ids(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    ids = make_ids_unique(make_id_column([record["id"] for record in records])).tolist()
    return [
        record if id_ == record["id"] else {**record, "id": id_, "source_id": record.get("source_id", record["id"])}
        for record, id_ in zip(records, ids, strict=True)
    ]


def concatenate_datasets(datasets: list[Dataset]) -> Dataset:
    """Concatenate datasets that have the same classes."""
    header: dict[str, Any] = {}
    sources: dict[Any, Source] = {}
    label_sets: dict[Any, LabelSet] = {}
    licenses: list[Any] = []
    images, objects, row_offset = [], [], 0
    for dataset in datasets:
        source_indices = _add_sources(dataset, sources, header)
        names = [source.name for source in sources.values()]
        new_names = {old.name: names[index] for old, index in zip(dataset.sources, source_indices, strict=True)}
        source = source_indices[dataset.images.source]
        label_set = _add_label_sets(dataset, label_sets, new_names)[dataset.images.label_set]
        license_ = _add_licenses(dataset, licenses)[dataset.images.license]
        images.append(replace(dataset.images, source=source, label_set=label_set, license=license_))
        objects.append(replace(dataset.objects, image=dataset.objects.image + row_offset))
        row_offset += len(dataset)
    renumbered = iter(_with_unique_ids([entry for entry in licenses if _has_id(entry)]))
    return Dataset(
        categories=datasets[0].categories,
        label_sets=tuple(label_sets.values()),
        sources=tuple(sources.values()),
        images=Images.concatenate(images),
        objects=Objects.concatenate(objects),
        licenses=tuple(next(renumbered) if _has_id(entry) else entry for entry in licenses),
        header=header,
    )


def _add_sources(dataset: Dataset, sources: dict[Any, Source], header: dict[str, Any]) -> np.ndarray:
    """Return the index of each source of `dataset`. Its header fields that conflict with `header` go to its sources."""
    conflicts = {key: v for key, v in dataset.header.items() if v not in ({}, None) and header.setdefault(key, v) != v}
    indices = []
    for source in dataset.sources:
        key = source.name, source.image_root or source.read_from, frozenset(source.renames.items())
        if key not in sources:
            fields = {"header": conflicts, **source.fields} if conflicts else source.fields
            name = make_unique_name(source.name, {other.name for other in sources.values()})
            sources[key] = replace(source, name=name, fields=fields)
        elif source.classes:  # such as another part of a split
            sources[key] = replace(sources[key], classes=tuple(dict.fromkeys(sources[key].classes + source.classes)))
        indices.append([*sources].index(key))
    return np.array(indices, np.int64)


def _add_label_sets(dataset: Dataset, label_sets: dict[Any, LabelSet], source_names: dict[str, str]) -> np.ndarray:
    """Return the index of each label set of `dataset`. One that is named after its source is renamed with it."""
    indices = []
    for label_set in dataset.label_sets:
        name = source_names.get(label_set.name, label_set.name)
        if (key := (name, label_set.classes)) not in label_sets:
            label_sets[key] = replace(label_set, name=make_unique_name(name, {old.name for old in label_sets.values()}))
        indices.append([*label_sets].index(key))
    return np.array(indices, np.int64)


def _add_licenses(dataset: Dataset, licenses: list[Any]) -> np.ndarray:
    """Return the index of each license of `dataset`, followed by -1 so that "no license" (-1) maps to itself."""

    def strip_ids(entry: Any) -> Any:
        return {key: v for key, v in entry.items() if key not in ("id", "source_id")} if _has_id(entry) else [entry]

    existing, indices = [strip_ids(entry) for entry in licenses], []
    for entry in dataset.licenses:
        if strip_ids(entry) in existing:
            indices.append(existing.index(strip_ids(entry)))
        else:
            indices.append(len(licenses))
            licenses.append(entry)
    return np.array([*indices, -1], np.int64)


def _has_id(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("id"), int | float | str)
