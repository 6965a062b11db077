"""Serialize a dataset as COCO JSON with label sets (docs/format.md). Unchanged annotations are copied as bytes."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import msgspec
import numpy as np

from ..geometry.segmentation import StandardSegmentation, parse_segmentation
from ..utils.paths import StrPath, atomic_output, resolve_published, to_relative_path
from ..utils.progress import show_status
from .class_matrix import ClassMatrix
from .records import decode_json, decode_shallow, encode_json
from .tables import REWRITE, Images, LabelSet, Objects, Source, make_id_column

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
# The image fields that state C⁺. They are recomputed, because a copy would be stale after a split or a merge.
COVERAGE_KEYS = ("annotated_classes", "incomplete_classes", "neg_category_ids", "not_exhaustive_category_ids")

type ImageFields = Callable[[int], dict[str, Any]]
type AnnotationIds = tuple[int, Any, Any]  # id, image_id and category_id


class Serializable(Protocol):
    """The members of `Dataset` that are serialized."""

    @property
    def header(self) -> dict[str, Any]: ...
    @property
    def categories(self) -> tuple[dict[str, Any], ...]: ...
    @property
    def label_sets(self) -> tuple[LabelSet, ...]: ...
    @property
    def sources(self) -> tuple[Source, ...]: ...
    @property
    def licenses(self) -> tuple[Any, ...]: ...
    @property
    def images(self) -> Images: ...
    @property
    def objects(self) -> Objects: ...
    def get_label_set_classes(self) -> ClassMatrix: ...


class StandardAnnotation(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    id: int
    image_id: Any
    category_id: Any
    bbox: msgspec.Raw
    area: msgspec.Raw
    iscrowd: int
    segmentation: msgspec.Raw = msgspec.Raw()
    source_id: Any = msgspec.UNSET


_decode_standard_annotations = msgspec.json.Decoder(list[StandardAnnotation]).decode
_decode_standard_segmentation = msgspec.json.Decoder(StandardSegmentation).decode


@show_status("Writing")
def write_coco(dataset: Serializable, path: StrPath, image_fields: ImageFields | None) -> None:
    """Write `dataset` to the new file `path`. `image_fields(row)` returns additional fields for an image record."""
    directory = resolve_published(path).parent
    header = {
        "labelsets_format": FORMAT_VERSION,
        "info": {},
        **{key: value for key, value in dataset.header.items() if value is not None or key != "info"},
        "licenses": dataset.licenses,
        "sources": [_serialize_source(source, directory) for source in dataset.sources],
        "label_sets": list(map(_serialize_label_set, dataset.label_sets)),
        "categories": dataset.categories,
    }
    with atomic_output(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(encode_json(header)[:-1])
        _write_list(file, b"images", _encode_images(dataset, image_fields))
        _write_list(file, b"annotations", _encode_annotations(dataset))
        file.write(b"}\n")
    if Path(path).suffix.lower() != ".json":
        log.warning("%s: labelsets can read this file only if its name ends in .json", path)


def _write_list(file: BinaryIO, key: bytes, blocks: Iterable[bytes | memoryview]) -> None:
    file.write(b',\n"%s":[' % key)
    for index, block in enumerate(blocks):
        file.writelines((b"," if index else b"", block))
    file.write(b"]")


def _serialize_source(source: Source, directory: Path) -> dict[str, Any]:
    paths = {"image_root": source.image_root and to_relative_path(source.image_root, directory)}
    if source.image_root is None and source.read_from:
        paths["read_from"] = to_relative_path(source.read_from, directory)
    names = {key: value for key, value in (("classes", source.classes), ("renames", source.renames)) if value}
    return {"name": source.name, **paths, **names, **source.fields}


def _serialize_label_set(label_set: LabelSet) -> dict[str, Any]:
    unused = {"unused_classes": label_set.unused_classes} if label_set.unused_classes else {}
    return {"name": label_set.name, "classes": label_set.classes, **unused, **label_set.fields}


def _encode_images(dataset: Serializable, image_fields: ImageFields | None) -> Iterator[memoryview]:
    """Yield blocks of comma-separated image records. An overwritten value is kept under a `source_` key."""
    classes = np.array([category["name"] for category in dataset.categories], object)
    label_set_classes = dataset.get_label_set_classes()
    license_ids = {str(entry.get("id")) for entry in dataset.licenses if isinstance(entry, dict)}
    for rows in dataset.images.records.iter_blocks("Writing images"):
        images = dataset.images[rows]
        records = decode_json(images.records.to_json_array())
        stale_keys = set().union(*records).intersection(COVERAGE_KEYS)
        columns = images.id, images.file_name, images.width, images.height, images.source, images.label_set
        for record, id_, name, width, height, source, label_set, license_ in zip(
            records, *(column.tolist() for column in (*columns, images.license)), strict=True
        ):
            if record.get("id", id_) != id_:
                record.setdefault("source_id", record["id"])
            if (record.get("file_name") or name) != name:
                record.setdefault("source_file_name", record["file_name"])
            if "source" in record and "label_set" not in record:  # another tool's field of the same name
                record.setdefault("source_source", record["source"])
            if license_ >= 0:
                record["license"] = dataset.licenses[license_]["id"]
            elif record.get("license") is not None and str(record["license"]) in license_ids:
                record["source_license"] = record.pop("license")  # a dangling id must not refer to another license
            record["id"], record["file_name"], record["width"], record["height"] = id_, name, width, height
            record["source"], record["label_set"] = dataset.sources[source].name, dataset.label_sets[label_set].name
            for key in stale_keys:
                record.pop(key, None)
        for row in np.flatnonzero((images.annotated ^ label_set_classes[images.label_set]).any_per_row()).tolist():
            records[row]["annotated_classes"] = classes[images.annotated.to_dense(row)]
        for row in np.flatnonzero(images.incomplete.any_per_row()).tolist():
            records[row]["incomplete_classes"] = classes[images.incomplete.to_dense(row)]
        if image_fields:
            for row, record in enumerate(records, rows.start):
                record.update(image_fields(row))
        yield memoryview(encode_json(records))[1:-1]


def _encode_annotations(dataset: Serializable) -> Iterator[bytes | memoryview]:
    """Yield blocks of comma-separated annotation records."""
    category_ids = make_id_column([category["id"] for category in dataset.categories])
    for rows in dataset.objects.records.iter_blocks("Writing annotations"):
        objects = dataset.objects[rows]
        id_columns = objects.id, dataset.images.id[objects.image], category_ids[objects.label]
        if all(map(np.array_equal, objects.stored_ids.T, id_columns)):
            yield objects.records.join_bytes()
        else:
            ids = list(zip(*(column.tolist() for column in id_columns), strict=True))
            yield memoryview(encode_json(_renumber_records(objects, ids) or _rewrite_records(objects, ids)))[1:-1]


def _renumber_records(objects: Objects, ids: list[AnnotationIds]) -> list[StandardAnnotation] | None:
    """Replace only the ids, using structs for speed. Return None if a record is outdated or has nonstandard fields."""
    if (objects.stored_ids[:, 0] == REWRITE).any():
        return None
    try:
        records = _decode_standard_annotations(objects.records.to_json_array())
    except msgspec.ValidationError:
        return None
    for record, new_ids in zip(records, ids, strict=True):
        if record.source_id is msgspec.UNSET and record.id != new_ids[0]:
            record.source_id = record.id
        record.id, record.image_id, record.category_id = new_ids
    return records


def _rewrite_records(objects: Objects, ids: list[AnnotationIds]) -> list[dict[str, Any]]:
    """Replace the ids, and in outdated records also the box, area, crowd flag and any nonstandard segmentation."""
    records = decode_json(objects.records.to_json_array(), decode_shallow)
    for record, new_ids in zip(records, ids, strict=True):
        if "id" in record and decode_json(record["id"]) not in (new_ids[0], None, str(new_ids[0])):
            record.setdefault("source_id", record["id"])
        record["id"], record["image_id"], record["category_id"] = new_ids
    rows = np.flatnonzero(objects.stored_ids[:, 0] == REWRITE)
    columns = rows, objects.box[rows], objects.area[rows], objects.crowd[rows].astype(int)
    for row, box, area, crowd in zip(*(column.tolist() for column in columns), strict=True):
        records[row].update(bbox=box, area=area, iscrowd=crowd)
        try:
            _decode_standard_segmentation(records[row].get("segmentation", b"null"))
        except msgspec.ValidationError:
            with suppress(msgspec.ValidationError):  # the commands that read masks report an invalid one
                segmentation = parse_segmentation(objects.records.get_raw(row))
                records[row]["segmentation"] = segmentation or records[row]["segmentation"]
    return records
