"""Read COCO JSON: standard, with label sets (docs/format.md), or with the LVIS extensions."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ...data.class_matrix import ClassMatrix
from ...data.dataset import Dataset, validate_limit
from ...data.serialization import FORMAT_VERSION
from ...data.tables import Images, LabelSet, Source, make_id_column, make_text_column
from ...data.taxonomy import NameIndex, canonicalize_name, migrate_flat_renames
from ...errors import LabelsetsError
from ...utils.messages import log_repairs, suggest_name
from ..discovery import get_file_source_name
from . import lvis, repair
from .records import Id, IdIndex, Image, RecordNames, decode_records, parse_float_id, parse_text_id, read_objects
from .scanner import Document, open_document, open_lenient

log = logging.getLogger(__name__)

KNOWN_KEYS = {"labelsets_format", "sources", "label_sets", "renames", "licenses", "categories", "images", "annotations"}


class CategoryEntry(msgspec.Struct):
    id: Id
    name: str | int


class SourceEntry(msgspec.Struct):
    name: str
    image_root: str | None = None
    read_from: str | None = None
    classes: tuple[str, ...] = ()
    renames: dict[str, str] = {}


class LabelSetEntry(msgspec.Struct):
    name: str
    classes: list[str]
    unused_classes: list[str] = []


class ClassResolver:
    """Resolves the class names that a label set or an image lists."""

    def __init__(self, classes: Sequence[str], path: Path) -> None:
        self.classes, self.path, self.index = classes, path, NameIndex(classes)
        self.labels_by_name: dict[str, list[int]] = {}  # a name may have several category ids
        for label, name in enumerate(classes):
            self.labels_by_name[name] = self.labels_by_name.setdefault(classes[self.index.find(name)], [])
            self.labels_by_name[name].append(label)

    def find_labels(self, names: Sequence[str], owner: str) -> list[int]:
        labels = []
        for name in names:
            if name not in self.labels_by_name:
                if (label := self.index.find(name)) < 0:
                    hint = suggest_name(name, self.classes)
                    raise LabelsetsError(f"{self.path}: {owner} lists '{name}', which is not in 'categories'{hint}")
                self.labels_by_name[name] = self.labels_by_name[self.classes[label]]
            labels += self.labels_by_name[name]
        return labels


def detect_format(path: Path) -> bool:
    return path.suffix.lower() == ".json" and not path.is_dir()


def read_dataset(path: Path, images: Path | None = None, role: str = "train") -> Dataset:
    """Read a COCO or LVIS file. `images` is the image directory, which is searched after the standard locations."""
    try:
        dataset = _decode_document(open_document(path), path)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        dataset = None  # retried outside this block, so that the traceback does not keep the first attempt in memory
    try:
        dataset = _decode_document(open_lenient(path), path) if dataset is None else dataset
    except (msgspec.DecodeError, RecursionError) as error:
        raise LabelsetsError(f"{path}: cannot be read: {error}") from error
    return repair.fill_boxes(repair.fill_sizes(repair.locate_images(dataset, path, images), path), path)


def _decode_document(document: Document, path: Path) -> Dataset:
    fields, records = document.fields, document.images
    _validate_fields(fields, path)
    categories = _decode_categories(fields, path)
    category_index = IdIndex([category["id"] for category in categories])
    blocks = (decode_records(records, rows, Image, f"{path}: images") for rows in records.iter_blocks("Reading images"))
    entries = [entry for block in blocks for entry in block]
    if not (is_first := _mark_first_entries(entries, path)).all():
        log_repairs(path, "duplicate image records skipped", RecordNames(~is_first, "images"))
        records, entries = records[is_first], [entries[row] for row in np.flatnonzero(is_first)]
    ids = [entry.id if type(entry.id) is int else parse_float_id(entry.id) for entry in entries]

    objects = read_objects(document.annotations, IdIndex(ids), category_index, path)
    has_image, has_class = objects.image >= 0, objects.label >= 0
    log_repairs(path, "annotations skipped because their image is not listed", RecordNames(~has_image))
    log_repairs(path, "annotations skipped because their class is not listed", RecordNames(has_image & ~has_class))

    classes = tuple(category["name"] for category in categories)
    is_native = "labelsets_format" in fields or "label_sets" in fields
    sources = _decode_sources(fields, path) if is_native else ()
    label_sets = _decode_label_sets(fields, classes, path)
    header = {key: value for key, value in fields.items() if key not in KNOWN_KEYS}
    if not is_native:  # another tool's fields, under names that this format reserves
        header |= {f"source_{key}": fields[key] for key in ("sources", "renames") if key in fields}
    licenses = fields.get("licenses") or []
    licenses = licenses if isinstance(licenses, list) else [licenses]
    license_index = IdIndex([_to_scalar(entry.get("id")) if isinstance(entry, dict) else None for entry in licenses])
    license_ids = [entry.license if type(entry.license) is int else _to_scalar(entry.license) for entry in entries]
    file_names = [entry.file_name or lvis.get_file_name(records.get_fields(row)) for row, entry in enumerate(entries)]
    no_classes = ClassMatrix.full((len(entries), len(classes)), False)
    images = Images(
        id=make_id_column(ids),
        records=records,
        file_name=make_text_column(file_names),
        width=np.array([entry.width or 0 for entry in entries]).round().astype(np.int64),
        height=np.array([entry.height or 0 for entry in entries]).round().astype(np.int64),
        source=_find_group_indices(entries, "source", sources, path),
        label_set=_find_group_indices(entries, "label_set", label_sets, path),
        license=license_index.find_rows(license_ids),
        annotated=no_classes,
        incomplete=no_classes,
    )
    dataset = Dataset(
        categories=categories,
        label_sets=label_sets or (LabelSet(get_file_source_name(path), classes),),
        sources=sources or (Source(get_file_source_name(path), None, path.resolve()),),
        images=images,
        objects=objects if (is_listed := has_image & has_class).all() else objects[is_listed],
        licenses=tuple(licenses),
        header=header,
    )
    dataset, has_class_lists = _decode_coverage(dataset, entries, category_index, path)
    has_coverage = bool(label_sets) or has_class_lists
    dataset = dataset if has_coverage else _drop_root_category(dataset)
    dataset = dataset.normalize_classes(path, has_coverage=has_coverage)
    renames = _convert_field(fields, "renames", dict[str, str], path, {}) if is_native else {}
    return _migrate_renames(dataset, renames) if renames else dataset


def _validate_fields(fields: Any, path: Path) -> None:
    if isinstance(fields, list):
        if not fields or (isinstance(fields[0], dict) and "image_id" in fields[0]):
            raise LabelsetsError(f"{path} is a list of results, not a dataset; score it with eval DATA --results FILE")
        raise LabelsetsError(f"{path} is not a COCO dataset: it contains a list, not 'images' and 'categories'")
    fields = fields if isinstance(fields, dict) else {}
    if (version := _convert_field(fields, "labelsets_format", int, path, 0)) > FORMAT_VERSION:
        raise LabelsetsError(f"{path} has labelsets_format {version}; upgrade labelsets, which reads {FORMAT_VERSION}")
    for key in ("images", "categories"):
        if key not in fields:
            raise LabelsetsError(f"{path} is not a COCO dataset: it has no '{key}'")
    if fields.get("images") or fields.get("annotations"):
        raise msgspec.DecodeError("its records were not located")
    for key, limit_name in (("categories", "classes"), ("label_sets", "label sets"), ("sources", "sources")):
        validate_limit(limit_name, len(fields[key]) if isinstance(fields.get(key), list) else 0, path)


def _convert_field[T](fields: dict[str, Any], key: str, schema: type[T], path: Path, default: T) -> T:
    try:
        return default if fields.get(key) is None else msgspec.convert(fields[key], schema, strict=False)
    except msgspec.ValidationError as error:
        cause, _, json_path = str(error).partition(" - at `$")
        raise LabelsetsError(f"{path}: {key}{json_path.rstrip('`')}: {cause}") from error


def _to_scalar(value: Any) -> Any:
    return None if isinstance(value, (list, dict)) else value


def _decode_categories(fields: dict[str, Any], path: Path) -> tuple[dict[str, Any], ...]:
    categories: dict[int | str, dict[str, Any]] = {}
    for index, entry in enumerate(_convert_field(fields, "categories", list[CategoryEntry], path, [])):
        id_, name = parse_text_id(parse_float_id(entry.id)), str(entry.name)
        category = categories.setdefault(id_, fields["categories"][index] | {"id": id_, "name": name})
        if canonicalize_name(category["name"]) != canonicalize_name(name):
            raise LabelsetsError(f"{path}: '{category['name']}' and '{name}' both have category id {entry.id}")
    return tuple(categories.values())


def _mark_first_entries(entries: list[Image], path: Path) -> np.ndarray:
    """Return whether each entry is the first with its id. Raise if two files have one id, which is ambiguous."""
    ids = {entry.id for entry in entries}
    if len(ids) == len(entries) and str not in set(map(type, ids)):
        return np.ones(len(entries), bool)
    entry_by_id: dict[Any, Image] = {}
    pairs = [(entry, entry_by_id.setdefault(parse_text_id(entry.id), entry)) for entry in entries]
    for entry, first in pairs:
        if entry.file_name != first.file_name:
            raise LabelsetsError(f"{path}: {first.file_name} and {entry.file_name} both have image id {entry.id}")
    return np.array([entry is first for entry, first in pairs])


def _decode_sources(fields: dict[str, Any], path: Path) -> tuple[Source, ...]:
    def resolve_path(relative: str | None) -> Path | None:
        if relative and "\0" in relative:
            raise LabelsetsError(f"{path}: the source path {relative!r} contains a null character")
        return None if relative is None else (path.resolve().parent / relative.replace("\\", "/")).resolve()

    sources = []
    for index, entry in enumerate(_convert_field(fields, "sources", list[SourceEntry], path, [])):
        paths = resolve_path(entry.image_root), resolve_path(entry.read_from) or path.resolve()
        classes = tuple(dict.fromkeys([*entry.classes, *entry.renames]))
        extra = _get_extra_fields(fields["sources"][index], entry)
        sources.append(Source(entry.name, *paths, classes=classes, renames=entry.renames, fields=extra))
    return tuple(sources)


def _decode_label_sets(fields: dict[str, Any], classes: Sequence[str], path: Path) -> tuple[LabelSet, ...]:
    resolver, label_sets = ClassResolver(classes, path), []
    for index, entry in enumerate(_convert_field(fields, "label_sets", list[LabelSetEntry], path, [])):
        declared, unused = (
            tuple(classes[label] for label in resolver.find_labels(names, f"label set '{entry.name}'"))
            for names in (entry.classes, entry.unused_classes)
        )
        label_sets.append(LabelSet(entry.name, declared, unused, _get_extra_fields(fields["label_sets"][index], entry)))
    return tuple(label_sets)


def _get_extra_fields(record: dict[str, Any], entry: msgspec.Struct) -> dict[str, Any]:
    return {key: value for key, value in record.items() if key not in entry.__struct_fields__}


def _find_group_indices(entries: list[Image], key: str, groups: Sequence[Source | LabelSet], path: Path) -> np.ndarray:
    """Return the index of each image's source or label set. If there is only one, images need not name it."""
    if not groups:
        return np.zeros(len(entries), np.int64)
    index_by_name: dict[str | None, int] = {group.name: index for index, group in enumerate(groups)}
    if len(index_by_name) < len(groups):
        raise LabelsetsError(f"{path}: two entries of '{key}s' have the same name")
    if len(groups) == 1:
        index_by_name[None] = 0
    indices = np.array([index_by_name.get(_to_scalar(getattr(entry, key)), -1) for entry in entries], np.int64)
    if (indices < 0).any():
        entry = entries[indices.argmin()]
        problem = f"no {key}" if getattr(entry, key) is None else f"{key} '{getattr(entry, key)}', which is not listed"
        raise LabelsetsError(f"{path}: image {entry.id} has {problem}")
    return indices


def _decode_coverage(dataset: Dataset, entries: list[Image], categories: IdIndex, path: Path) -> tuple[Dataset, bool]:
    """Set C⁺ from `annotated_classes`, else the LVIS lists, else the label set. Also return whether a list was used."""
    resolver, shape = ClassResolver(dataset.classes, path), (len(dataset), len(dataset.classes))

    def build_matrix(name_lists: list[list[str] | None]) -> ClassMatrix:
        rows = [row for row, names in enumerate(name_lists) if names]
        label_lists = [resolver.find_labels(name_lists[row] or (), f"image {entries[row].id}") for row in rows]
        return ClassMatrix.from_pairs(np.repeat(rows, [*map(len, label_lists)]), [*chain(*label_lists)], shape)

    annotated = dataset.get_label_set_classes()[dataset.images.label_set]
    incomplete = build_matrix([entry.incomplete_classes for entry in entries])
    is_federated = np.array([entry.is_federated for entry in entries], bool)[:, None]
    if is_federated.any():
        verified, non_exhaustive = lvis.decode_coverage(dataset, entries, categories)
        annotated = annotated & ~is_federated | verified & is_federated
        incomplete |= non_exhaustive
    has_list = np.array([entry.annotated_classes is not None for entry in entries], bool)[:, None]
    if has_list.any():
        annotated = annotated & ~has_list | build_matrix([entry.annotated_classes for entry in entries])
    images = dataset.images.with_coverage(annotated & ~incomplete, incomplete)
    return replace(dataset, images=images), bool(has_list.any() or is_federated.any())


def _drop_root_category(dataset: Dataset) -> Dataset:
    """Drop the unused category that Roboflow lists first, as the parent of all others."""
    if len(dataset.categories) < 2:
        return dataset
    root, *children = dataset.categories
    is_parent = all(child.get("supercategory") == root["name"] for child in children)
    if root.get("supercategory") != "none" or not is_parent or (dataset.objects.label == 0).any():
        return dataset
    log.info("%s: dropped '%s', the unused root category", dataset.sources[0].read_from, root["name"])
    return dataset.relabel(children, range(-1, len(children)))


def _migrate_renames(dataset: Dataset, renames: dict[str, str]) -> Dataset:
    """Move the entries of a top-level `renames` table to the sources."""
    migrated = [migrate_flat_renames(source.name, source.classes, renames) for source in dataset.taxonomy.sources]
    pairs = zip(dataset.sources, migrated, strict=True)
    sources = tuple(replace(old, classes=new.classes, renames=new.renames) for old, new in pairs)
    return replace(dataset, sources=sources)
