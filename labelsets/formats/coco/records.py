"""Decode COCO's image and annotation records into columns."""

import mmap
import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from ...data.records import BLOCK_SIZE, LARGE_RECORD_COUNT, Records
from ...data.tables import REWRITE, Objects, make_id_column, make_ids_unique
from ...errors import LabelsetsError
from ...geometry.boxes import rotate_box
from ...geometry.segmentation import StandardSegmentation, get_polygon_box
from ...utils.messages import log_repairs
from ...utils.parallel import map_batches

Id = int | float | str
Int64 = Annotated[int, msgspec.Meta(ge=-(2**63) + 1, le=2**63 - 1)]
Size = Annotated[float, msgspec.Meta(ge=0, le=2**31)]


class Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str | None = None
    width: Size | None = None
    height: Size | None = None
    license: Any = None
    source: Any = None
    label_set: Any = None
    annotated_classes: list[str] | None = None
    incomplete_classes: list[str] | None = None
    neg_category_ids: list[Id] | None = None
    not_exhaustive_category_ids: list[Id] | None = None

    @property
    def is_federated(self) -> bool:
        return self.neg_category_ids is not None or self.not_exhaustive_category_ids is not None


class AnnotationFlags(msgspec.Struct, gc=False, kw_only=True):
    origin: Any = None
    ignore: Any = None
    attributes: Any = None


class Annotation(AnnotationFlags, gc=False):
    """An annotation that follows the COCO specification, and so can be copied to an output unchanged."""

    id: Int64
    image_id: Int64
    category_id: Int64
    bbox: tuple[float, float, float, float]
    area: float
    iscrowd: Literal[0, 1]


class ValidatedAnnotation(Annotation, gc=False):
    segmentation: StandardSegmentation = None  # readable by pycocotools; validating it adds 50% to the decoding time


class LenientAnnotation(AnnotationFlags, gc=False):
    """An annotation in any of the forms that exporters write."""

    image_id: Id | None
    category_id: Id | None
    id: Any = None
    bbox: list[float | None] | dict[str, Any] | None = None
    area: float | None = None
    iscrowd: bool | float | None = None


# The keys of a box that is written as a JSON object.
XYWH_KEYS = [(*start, *size) for start in (("x", "y"), ("left", "top")) for size in (("width", "height"), ("w", "h"))]
XYXY_KEYS = [("xmin", "ymin", "xmax", "ymax"), ("x1", "y1", "x2", "y2"), ("left", "top", "right", "bottom")]

_decode_annotations = msgspec.json.Decoder(list[Annotation]).decode
_decode_validated = msgspec.json.Decoder(list[ValidatedAnnotation]).decode
# Packing each annotation into a structured row with one call is faster than one pass over the records per field.
ROW_DTYPE = np.dtype([("stored_ids", "i8", 3), ("box", "f8", 4), ("area", "f8"), ("crowd", "?"), ("model_made", "?")])
_pack_row = struct.Struct("=3q5d??").pack


class RecordNames(Sequence[str]):
    """Names such as `annotations[7]` for the true entries of `mask`. They are formatted only if they are logged."""

    def __init__(self, mask: np.ndarray, key: str = "annotations") -> None:
        self.rows, self.key = np.flatnonzero(mask), key

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return f"{self.key}[{self.rows[index]}]"


def parse_float_id(value: Id) -> int | str:
    """Return 7 for 7.0, which is how a data frame with missing values writes it."""
    return (int(value) if value.is_integer() else str(value)) if isinstance(value, float) else value


def parse_text_id(value: Any) -> Any:
    """Return 7 for "7", but keep "007"."""
    return int(value) if isinstance(value, str) and re.fullmatch(r"0|-?[1-9][0-9]{0,30}", value) else value


class IdIndex:
    """Maps ids to their rows, and unlisted ids to -1. 7, 7.0 and "7" are the same id."""

    def __init__(self, ids: Sequence[Any]) -> None:
        self.ids = ids

    @cached_property
    def row_by_id(self) -> dict[Any, int]:
        return {parse_text_id(id_): row for row, id_ in enumerate(self.ids) if id_ is not None}

    @cached_property
    def sorted_integers(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted ids that fit int64, and their rows. The first entry is a sentinel below every id."""
        ids, rows = make_id_column(self.ids), np.arange(len(self.ids))
        if ids.dtype == object:
            integers = {id_: row for id_, row in self.row_by_id.items() if isinstance(id_, int) and abs(id_) < 2**63}
            ids, rows = np.array([*integers], np.int64), np.array([*integers.values()], np.int64)
        order = np.argsort(ids)
        return np.append(-(2**63), ids[order]), np.append(-1, rows[order])

    def find_rows(self, ids: Sequence[Any]) -> np.ndarray:
        rows = {id_: self.row_by_id.get(parse_text_id(id_), -1) for id_ in set(ids)}
        return np.fromiter(map(rows.__getitem__, ids), np.int64, len(ids))

    def find_integer_rows(self, ids: np.ndarray) -> np.ndarray:
        sorted_ids, rows = self.sorted_integers
        indices = np.searchsorted(sorted_ids, ids, "right") - 1
        return np.where(sorted_ids[indices] == ids, rows[indices], -1)


def decode_records[T](records: Records, rows: slice, schema: type[T], location: str) -> list[T]:
    """Decode `rows` of `records`, accepting numbers as strings. An error names `location[row]`."""
    try:
        return msgspec.json.decode(_to_utf8_array(records[rows]), type=list[schema], strict=False)  # type: ignore[valid-type]
    except msgspec.ValidationError as error:
        cause, _, json_path = str(error).partition(" - at `$[")
        index, _, field = json_path.rstrip("`").partition("]")
        raise LabelsetsError(f"{location}[{rows.start + int(index or 0)}]{field}: {cause}") from error


def _to_utf8_array(records: Records) -> bytes:
    """Return a JSON array, or raise UnicodeDecodeError. The decoder does not validate the fields that it skips."""
    if not (text := records.to_json_array()).isascii():
        text.decode()
    return text


def read_objects(records: Records, images: IdIndex, categories: IdIndex, path: Path) -> Objects:
    """Decode the annotations. Missing boxes and areas are NaN, and unlisted images and classes are -1."""
    row_count = len(records)
    allocate: Any = _allocate_shared if row_count > LARGE_RECORD_COUNT else np.empty
    objects = Objects(
        records=records,
        **{name: allocate(row_count, np.dtype(np.int64)) for name in ("id", "image", "label")},
        **{name: allocate(row_count, ROW_DTYPE[name]) for name in ROW_DTYPE.names or ()},
    )
    rotations = allocate(row_count, np.dtype(np.float64))

    def decode_batch(batch: Sequence[int]) -> None:
        for rows in (slice(start, start + BLOCK_SIZE) for start in batch[::BLOCK_SIZE]):
            annotations = _decode_block(objects, rows, images, categories, path)
            rotations[rows] = _apply_attributes(objects[rows], annotations)

    if row_count > LARGE_RECORD_COUNT:
        map_batches(decode_batch, range(row_count), 16 * BLOCK_SIZE, "Reading annotations")
    else:
        decode_batch(range(row_count))
    _validate_category_ids(objects, categories, path)
    ids = make_ids_unique(objects.id, min_id=1)
    log_repairs(path, "missing, repeated or non-positive annotation ids replaced", RecordNames(ids != objects.id))
    return _apply_rotations(replace(objects, id=ids), rotations)


def _allocate_shared(row_count: int, dtype: np.dtype) -> np.ndarray:
    """Return an array that forked workers can fill, so that their results are neither pickled nor duplicated."""
    return np.ndarray(row_count, dtype, mmap.mmap(-1, row_count * dtype.itemsize))


def _decode_block(objects: Objects, rows: slice, images: IdIndex, categories: IdIndex, path: Path) -> Sequence[Any]:
    """Decode the records at `rows` into the columns of `objects`, and return them as structs."""
    block, is_large = objects[rows], len(objects) > LARGE_RECORD_COUNT
    try:
        if is_large:  # an exporter writes all polygons in one form, so validating a sample is sufficient
            _decode_validated(block.records[::64].to_json_array())
        decode = _decode_annotations if is_large else _decode_validated
        annotations: Sequence[Any] = decode(_to_utf8_array(block.records))
    except msgspec.ValidationError:
        annotations = decode_records(objects.records, rows, LenientAnnotation, f"{path}: annotations")
        block.stored_ids[:] = REWRITE
        block.id[:] = [_parse_annotation_id(a.id) for a in annotations]
        block.image[:] = images.find_rows([a.image_id for a in annotations])
        block.label[:] = categories.find_rows([a.category_id for a in annotations])
        block.box[:] = [_parse_box(a.bbox, path, row) for row, a in enumerate(annotations, rows.start)]
        block.area[:] = [a.area for a in annotations]
        block.crowd[:] = [bool(a.iscrowd) for a in annotations]
        block.model_made[:] = [a.origin == "model" for a in annotations]
        return annotations
    packed_rows = [
        _pack_row(a.id, a.image_id, a.category_id, x, y, width, height, a.area, a.iscrowd, a.origin == "model")
        for a in annotations
        for x, y, width, height in (a.bbox,)  # faster than unpacking in the call
    ]
    table = np.frombuffer(b"".join(packed_rows), ROW_DTYPE)
    for name in ROW_DTYPE.names or ():
        getattr(block, name)[:] = table[name]
    block.id[:] = block.stored_ids[:, 0]
    block.image[:] = images.find_integer_rows(block.stored_ids[:, 1])
    block.label[:] = categories.find_integer_rows(block.stored_ids[:, 2])
    return annotations


def _apply_attributes(block: Objects, annotations: Sequence[AnnotationFlags]) -> np.ndarray:
    """Update the crowd flags of `block` from `ignore` and `attributes`, and return the rotations in degrees."""
    rotations = np.zeros(len(block))
    for row in [row for row, a in enumerate(annotations) if a.ignore or a.attributes is not None]:
        attributes, is_crowd = annotations[row].attributes, block.crowd[row]
        if isinstance(attributes, dict):
            with suppress(TypeError, ValueError):
                rotations[row] = np.nan_to_num(float(attributes.get("rotation") or 0) % 360)
            # CVAT, whose exports have `attributes`, sets iscrowd on every mask that it writes as RLE.
            is_manual_crowd = is_crowd and not block.model_made[row]
            if is_manual_crowd and isinstance(block.records.get_fields(row).get("segmentation"), dict):
                is_crowd = _is_true(attributes.get("is_crowd")) or _is_true(attributes.get("iscrowd"))
        if (is_crowd := is_crowd or _is_true(annotations[row].ignore)) != block.crowd[row]:
            block.crowd[row], block.stored_ids[row] = is_crowd, REWRITE
    return rotations


def _validate_category_ids(objects: Objects, categories: IdIndex, path: Path) -> None:
    """Raise if the annotations count classes from 0 and the categories from 1, or the reverse."""
    unlisted, (ids, labels) = np.flatnonzero(objects.label < 0), (column[1:] for column in categories.sorted_integers)
    if not len(unlisted) or not len(ids) or len(ids) < len(categories.ids) or ids[-1] - ids[0] != len(ids) - 1:
        return
    sample = unlisted[:: len(unlisted) // 100 + 1].tolist()
    unlisted_ids = {str(objects.records.get_fields(row).get("category_id")) for row in sample}
    for base, unlisted_id, unused_label in ((1, 0, labels[-1]), (0, len(ids), labels[0])):
        if unlisted_ids == {str(unlisted_id)} and ids[0] == base and not (objects.label == unused_label).any():
            raise LabelsetsError(
                f"{path}: its categories count from {base} and its annotations seem to count from {1 - base}, "
                f"which would shift every class; renumber them, or list category {unlisted_id}"
            )


def _apply_rotations(objects: Objects, rotations: np.ndarray) -> Objects:
    """Convert each box that has a rotation and no segmentation to a polygon and its bounding box."""
    records = {}
    for row in np.flatnonzero(rotations).tolist():
        record = objects.records.get_fields(row)
        if (record.get("segmentation") or []) in ([], [[]]) and np.isfinite(objects.box[row]).all():
            vertices = rotate_box(objects.box[row], rotations[row])
            # The attribute is reset, so that the box is not rotated again if the polygon is removed.
            attributes = record["attributes"] | {"rotation": 0, "source_rotation": record["attributes"]["rotation"]}
            records[row] = record | {"segmentation": [vertices.ravel()], "attributes": attributes}
            objects.box[row], objects.stored_ids[row] = get_polygon_box(vertices), REWRITE
    if not records:
        return objects
    return replace(objects, records=objects.records.replace_rows(np.array([*records]), [*records.values()]))


def _is_true(flag: Any) -> bool:
    return str(flag).lower() in ("1", "1.0", "true")


def _parse_annotation_id(value: Any) -> int:
    """Return `value` as a positive int64, or 0 if it is not one."""
    if type(value) is int:
        return value if 0 < value < 2**63 else 0
    text = str(parse_float_id(value))
    return int(text) if text.isdecimal() and len(text) < 20 and int(text) < 2**63 else 0


def _parse_box(bbox: list[float | None] | dict[str, Any] | None, path: Path, row: int) -> Sequence[float | None]:
    if isinstance(bbox, dict):
        keys = next((keys for keys in (*XYWH_KEYS, *XYXY_KEYS) if bbox.keys() >= set(keys)), ())
        try:
            x, y, right, bottom = (float(bbox[key]) for key in keys)
        except (TypeError, ValueError):
            raise LabelsetsError(f"{path}: annotations[{row}].bbox needs the numbers x, y, width and height") from None
        return (x, y, right - x, bottom - y) if keys in XYXY_KEYS else (x, y, right, bottom)
    if bbox and len(bbox) != 4:
        raise LabelsetsError(f"{path}: annotations[{row}].bbox has {len(bbox)} numbers, not x, y, width and height")
    return bbox or (None,) * 4
