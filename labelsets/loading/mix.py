"""Mix files: YAML that specifies how to combine sources without modifying them (docs/format.md)."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ..data.dataset import Dataset, validate_limit
from ..data.tables import Source
from ..data.taxonomy import NameIndex, unify_names
from ..errors import LabelsetsError
from ..formats.discovery import sample_evenly
from ..utils.messages import format_truncated_list, suggest_name
from ..utils.yaml import NULL_SCALARS, read_yaml

# The class name that Ultralytics and the YOLO reader generate if the config file has only a class count.
PLACEHOLDER_NAME = re.compile(r"class_\d+")


class Entry(msgspec.Struct, forbid_unknown_fields=True):
    """One source of a mix file."""

    path: str
    images: str | None = None
    keep: list[str] | None = None
    drop: list[str] = []
    rename: dict[str, str] = {}
    absent: list[str] = []

    def with_path(self, path: Path) -> "Entry":
        return msgspec.structs.replace(self, path=str(path))


class Mix(msgspec.Struct, forbid_unknown_fields=True):
    sources: list[Entry]


def is_mix_file(path: Path) -> bool:
    document = read_yaml(path) if path.suffix.lower() in (".yaml", ".yml") and path.is_file() else None
    return isinstance(document, dict) and "sources" in document and "names" not in document


def read_entries(path: Path) -> list[Entry]:
    """Read the sources of a mix file, and resolve their paths against its directory."""
    document = read_yaml(path)
    if isinstance(sources := document["sources"], list):
        document["sources"] = list(map(_expand_shorthand, sources))
    try:
        entries = msgspec.convert(document, Mix).sources
    except msgspec.ValidationError as error:
        keys = ", ".join(Entry.__struct_fields__)
        raise LabelsetsError(f"{path}: {error}; a mix file is a list of sources, each with {keys}") from error
    validate_limit("sources", len(entries), path)
    if not entries:
        raise LabelsetsError(f"{path} lists no sources")

    def resolve_path(relative: str) -> str:
        return str(path.parent / os.path.expanduser(relative.replace("\\", "/")))  # noqa: PTH111 (Path's can raise)

    for entry in entries:
        entry.path, entry.images = resolve_path(entry.path), entry.images and resolve_path(entry.images)
        if not Path(entry.path).exists():
            raise LabelsetsError(f"{path}: {entry.path}: no such file or directory, relative to the mix file")
        if is_mix_file(Path(entry.path)):
            raise LabelsetsError(f"{path}: {entry.path} is itself a mix file; list its sources here instead")
    return entries


def apply_entries(entries: Sequence[Entry], datasets: list[Dataset], role: str) -> list[Dataset]:
    """Edit each dataset as its entry specifies, in preparation for merging."""
    if any(entry.rename for entry in entries):
        datasets = list(map(_record_source_classes, datasets))
    if len(datasets) > 1 and role == "train":  # before the edits, because it concerns the source's original classes
        datasets = list(map(Dataset.without_unused_classes, datasets, [entry.absent for entry in entries]))
    for dataset, entry in zip(datasets, entries, strict=True):  # before `keep` or `drop` removes the objects
        _validate_absent_classes(dataset, entry)
    datasets = list(map(_override_image_root, map(_select_and_rename, datasets, entries), entries))
    _validate_named_classes(datasets, entries)
    if not any(entry.absent for entry in entries):
        return datasets
    union: dict[int, dict[str, Any]] = {}
    for dataset, labels in zip(datasets, unify_names([dataset.classes for dataset in datasets]), strict=True):
        union = dict(zip(labels, dataset.categories, strict=True)) | union
    return [_add_absent_classes(*pair, [*union.values()]) for pair in zip(datasets, entries, strict=True)]


def _expand_shorthand(source: Any) -> Any:
    """Accept a path instead of a mapping, one name instead of a list, and a key without a value."""
    if not isinstance(source, dict):
        return {"path": source}
    lists = {key: [source[key]] for key in ("keep", "drop", "absent") if isinstance(source.get(key), str)}
    return {key: lists.get(key, value) for key, value in source.items() if value not in NULL_SCALARS}


def _record_source_classes(dataset: Dataset) -> Dataset:
    """Store each source's original classes, which a run uses to decide whose renames apply to another dataset."""
    pairs = zip(dataset.sources, dataset.taxonomy.sources, strict=True)
    return replace(dataset, sources=tuple(replace(source, classes=names.classes) for source, names in pairs))


def _resolve_renames(dataset: Dataset, entry: Entry) -> tuple[dict[int, str], list[str]]:
    """Return the new name for each label that `entry` renames, and all class names after renaming."""
    renames, labels = {}, NameIndex(dataset.classes).match([*entry.rename]).tolist()
    for label, (old, new) in zip(labels, entry.rename.items(), strict=True):
        if label < 0:
            raise LabelsetsError(f"{entry.path} has no class '{old}' to rename{suggest_name(old, dataset.classes)}")
        if not new.strip():
            raise LabelsetsError(f"{entry.path}: rename has no new name for '{old}'; to exclude a class, use drop")
        renames[label] = new
    return renames, [renames.get(label, name) for label, name in enumerate(dataset.classes)]


def _select_and_rename(dataset: Dataset, entry: Entry) -> Dataset:
    if entry.keep is None and not entry.drop and not entry.rename:
        return dataset
    renames, new_names = _resolve_renames(dataset, entry)
    old_index, new_index = NameIndex(dataset.classes), NameIndex(new_names)

    def select_classes(names: Sequence[str], action: str) -> np.ndarray:
        """A name refers to the original class or, if there is none, to the classes that were renamed to it."""
        labels, renamed_to = set(), set()
        for name in names:
            if (label := old_index.find(name)) >= 0:
                labels.add(label)
            elif (label := new_index.find(name)) >= 0:
                renamed_to.add(new_names[label])
            else:
                hint = suggest_name(name, [*dataset.classes, *new_names])
                raise LabelsetsError(f"{entry.path} has no class '{name}' to {action}{hint}")
        return np.array([label in labels or name in renamed_to for label, name in enumerate(new_names)], bool)

    def record_renames(source: Source) -> Source:
        labels = {name: old_index.find(source.renames.get(name, name)) for name in source.classes}
        new_renames = {name: renames[label] for name, label in labels.items() if label in renames}
        return replace(source, renames=source.renames | new_renames)

    is_kept = select_classes(dataset.classes if entry.keep is None else entry.keep, "keep")
    is_kept &= ~select_classes(entry.drop, "drop")
    dataset = replace(dataset, sources=tuple(map(record_renames, dataset.sources)))
    return dataset.rename_classes([name if is_kept[label] else None for label, name in enumerate(new_names)])


def _validate_named_classes(datasets: Sequence[Dataset], entries: Sequence[Entry]) -> None:
    """Raise if the class numbers of different datasets would be merged as if they were names."""
    paths = {
        Path(entry.path).resolve(): None
        for dataset, entry in zip(datasets, entries, strict=True)
        if any(record.get("unnamed") and PLACEHOLDER_NAME.fullmatch(record["name"]) for record in dataset.categories)
    }
    if len(paths) > 1:
        raise LabelsetsError(
            f"{format_truncated_list(paths, 2)} number their classes without naming them, so the classes cannot be "
            "matched; add 'names' to their YOLO config files, or rename the classes in a mix file"
        )


def _override_image_root(dataset: Dataset, entry: Entry) -> Dataset:
    """Unlike --images, which is a fallback for every DATA, an entry's `images` overrides the format's location."""
    if entry.images is None or not len(dataset):
        return dataset
    root, rows = Path(entry.images).resolve(), sample_evenly(range(len(dataset)))
    overridden = replace(dataset, sources=tuple(replace(source, image_root=root) for source in dataset.sources))
    if any(overridden.image_path(row).is_file() for row in rows):
        return overridden
    located_rows = (row for row in rows if dataset.sources[dataset.images.source[row]].image_root)
    if any(dataset.image_path(row).is_relative_to(root) for row in located_rows):
        return dataset
    raise LabelsetsError(f"{entry.path}: its images, such as {dataset.images.file_name[0]}, are not in {entry.images}")


def _add_absent_classes(dataset: Dataset, entry: Entry, all_categories: list[dict[str, Any]]) -> Dataset:
    """Add the classes of `entry.absent` to C⁺. `all_categories` is the union over all sources."""
    if not entry.absent:
        return dataset
    all_names = [category["name"] for category in all_categories]
    name_index, labels = NameIndex(all_names), NameIndex(dataset.classes).match(all_names)
    categories, absent_names = list(dataset.categories), []
    for name in entry.absent:
        if (index := name_index.find(name)) < 0:
            hint = suggest_name(name, all_names)
            raise LabelsetsError(f"{entry.path}: '{name}' is listed as absent, but no source has that class{hint}")
        if labels[index] < 0:
            labels[index] = len(categories)
            categories.append(all_categories[index])
        absent_names.append(categories[labels[index]]["name"])
    return dataset.relabel(categories, range(len(dataset.classes))).with_annotated(absent_names)


def _validate_absent_classes(dataset: Dataset, entry: Entry) -> None:
    if not entry.absent:
        return
    _, new_names = _resolve_renames(dataset, entry)
    is_absent = NameIndex(entry.absent).match(new_names) >= 0
    object_counts = np.bincount(dataset.objects.label, minlength=len(dataset.classes))
    image_counts = dataset.images.incomplete.count_per_class()
    for label in np.flatnonzero(is_absent & (object_counts + image_counts > 0)):
        evidence = f"{object_counts[label]:,} objects" if object_counts[label] else f"{image_counts[label]:,} images"
        raise LabelsetsError(f"{entry.path}: '{new_names[label]}' is listed as absent, but {evidence} have that class")
