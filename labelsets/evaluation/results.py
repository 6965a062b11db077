"""COCO results files: a JSON list of detections that uses a dataset's image and category ids."""

import codecs
import logging
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from hotcoco import mask as rle

from ..data.dataset import Dataset, DatasetLike, as_dataset
from ..data.detections import Detections
from ..data.taxonomy import NameIndex
from ..data.validation import infer_box_format
from ..errors import LabelsetsError
from ..geometry.masks import to_validated_rle
from ..geometry.segmentation import Finite, Rle
from ..utils.messages import format_truncated_list
from ..utils.paths import StrPath, atomic_output
from ..utils.progress import show_status
from . import identifiers
from .matching import map_classes
from .yolo_results import read_yolo_results

log = logging.getLogger(__name__)


class Result(msgspec.Struct, gc=False, omit_defaults=True):
    image_id: int | str
    category_id: int | str
    score: float
    bbox: tuple[float, ...] | None = None
    segmentation: Rle | list[list[Finite]] | None = None
    file_name: str | None = None  # takes precedence over `image_id`
    category_name: str | None = None  # takes precedence over `category_id`


@show_status("Reading")
def read_results(
    path: StrPath, ground_truth: DatasetLike, *, ids: str | None = None, keep_classes: bool = False
) -> Detections:
    """Read the boxes, masks or both in the results file at `path`. A detection without a box gets that of its mask.

    A directory is read as YOLO text files. `ids` is "dataset", "ultralytics" or "yolov5", for a file whose image or
    category ids fit several conventions. `keep_classes` keeps named classes that the dataset lacks, and makes an
    unlisted category id an error; otherwise both are skipped.

    Raise LabelsetsError if the file is invalid, or its ids are ambiguous or do not belong to `ground_truth`.
    """
    if ids not in (None, *identifiers.ID_CONVENTIONS):
        raise LabelsetsError(f"ids must be one of {', '.join(identifiers.ID_CONVENTIONS)}, not {ids!r}")
    dataset = as_dataset(ground_truth, role="val")
    try:
        if Path(path).is_dir():
            return read_yolo_results(Path(path), dataset)
        return _build_detections(_decode_results(Path(path)), dataset, path, ids, keep_classes)
    except ValueError as error:
        raise LabelsetsError(f"{path}: {error}") from error


def write_results(detections: Detections, ground_truth: DatasetLike, path: StrPath) -> None:
    """Write `detections` to `path` with the ids of `ground_truth`, and with names where those are ambiguous.

    Classes that `ground_truth` lacks are skipped. Raise LabelsetsError if it lacks all of them, or if `path` exists.
    """
    dataset = as_dataset(ground_truth, role="val")
    mapping, sources = map_classes(dataset, detections.taxonomy), dataset.images.source[detections.image]
    # For each source, the dataset's label for each evaluated class. Classes from that source take precedence.
    dataset_labels = np.full((len(mapping.from_dataset), len(mapping.classes) + 1), -1)
    for source in np.unique(sources).tolist():
        order = np.argsort(~mapping.is_source_class[source], kind="stable")
        targets, first_indices = np.unique(mapping.from_dataset[source, order], return_index=True)
        dataset_labels[source, targets] = order[first_indices]
    labels = dataset_labels[sources, mapping.from_model[detections.label]]
    if skipped_count := int((labels < 0).sum()):
        log.info("Skipped %s detections of classes that the dataset does not list.", f"{skipped_count:,}")
    detections, labels = detections.select(labels >= 0), labels[labels >= 0].tolist()
    image_rows, omitted = detections.image, [None] * len(detections)
    columns = (
        dataset.images.id[image_rows].tolist(),
        [dataset.category_ids[label] for label in labels],
        detections.score.astype(np.float64).round(6).tolist(),
        detections.box.astype(np.float64).round(3).tolist(),
        omitted if detections.masks is None else map(_to_rle_struct, detections.masks),
        dataset.images.file_name[image_rows].tolist() if identifiers.has_ambiguous_image_ids(dataset) else omitted,
        [dataset.classes[label] for label in labels] if identifiers.has_ambiguous_category_ids(dataset) else omitted,
    )
    with atomic_output(path) as temporary_path:
        temporary_path.write_bytes(msgspec.json.encode([Result(*row) for row in zip(*columns, strict=True)]))


def _decode_results(path: Path) -> list[Result]:
    text = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    if text[:1024].lstrip().startswith(b"{"):
        raise ValueError("this is a JSON object, such as a dataset; results are a JSON list of detections")
    try:
        return msgspec.json.decode(text, type=list[Result], strict=False)
    except msgspec.DecodeError as error:
        raise ValueError(f"not a COCO results list: {error}") from error
    except RecursionError as error:
        raise ValueError("its lists and objects are nested too deeply") from error


def _build_detections(
    results: list[Result], dataset: Dataset, path: StrPath, ids: str | None, keep_classes: bool
) -> Detections:
    image_ids, file_names = [result.image_id for result in results], [result.file_name or None for result in results]
    image, by_file = identifiers.find_image_rows(dataset, image_ids, file_names, ids)
    masks, area = None, None
    boxes: list[Any] = [result.bbox for result in results]
    if any(result.segmentation for result in results):
        masks = list(map(_encode_result, range(len(results)), results, dataset.images.sizes[image].tolist()))
        if not all(boxes):
            boxes, area = rle.toBbox(masks).tolist(), np.asarray(rle.area(masks), np.float64)
    for index, coordinates in enumerate(boxes):
        if coordinates is None or len(coordinates) != 4:
            raise ValueError(f"detection {index} needs a `bbox` of four numbers, or a `segmentation`")
    box = np.fromiter(chain.from_iterable(boxes), np.float64, 4 * len(boxes)).reshape(-1, 4)
    score = np.array([result.score for result in results], np.float64)
    if not (is_finite := np.isfinite(box).all(axis=1) & np.isfinite(score)).all():
        raise ValueError(f"detection {is_finite.argmin()} has a box or score that is not a finite number")
    sample = slice(None, None, len(box) // 10_000 + 1)
    if box_format := infer_box_format(box[sample], dataset.images.sizes[image[sample]]):
        raise ValueError(f"its boxes are {box_format}; convert them to left, top, width and height in pixels")

    classes, names = dataset.classes, {result.category_name for result in results}
    if keep_classes and names and all(names):
        classes = tuple(sorted(filter(None, names)))
    name_index = NameIndex(classes)
    label_by_name = {name: name_index.find(name) for name in names if name}
    if None not in names and min(label_by_name.values(), default=-1) >= 0:
        label = np.array([label_by_name.get(result.category_name or "", -1) for result in results], np.intp)
    else:
        label = identifiers.find_labels(dataset, [result.category_id for result in results], image, box, ids, by_file)
    detections = Detections(classes=classes, image=image, label=label, box=box, score=score, masks=masks, area=area)
    if not (unlisted_rows := np.flatnonzero(label < 0).tolist()):
        return detections
    unlisted_ids = format_truncated_list(dict.fromkeys(results[row].category_id for row in unlisted_rows))
    if len(unlisted_rows) == len(results):
        raise ValueError(f"none of its category ids ({unlisted_ids}) is in the dataset")
    if keep_classes:
        raise ValueError(f"the dataset lacks the category ids {unlisted_ids}; give each detection a category_name")
    log.warning("%s: skipped %d detections of unlisted category ids: %s", path, len(unlisted_rows), unlisted_ids)
    return detections.select(label >= 0)


def _encode_result(index: int, result: Result, image_size: list[int]) -> dict[str, Any]:
    if not result.segmentation:
        raise ValueError(f"detection {index} has no `segmentation`, although others do")
    try:
        return to_validated_rle(msgspec.to_builtins(result.segmentation), image_size[1], image_size[0])
    except ValueError as error:
        raise ValueError(f"detection {index}: {error}") from error


def _to_rle_struct(mask: dict[str, Any]) -> Rle:
    counts = mask["counts"]
    return Rle(list(map(int, mask["size"])), counts.decode() if isinstance(counts, bytes) else counts)
