"""Resolve the image ids and category ids in a results file.

COCO results use the dataset's ids. Ultralytics writes each file's stem and the YOLO class number plus 1, and YOLOv5
the stem and the class number.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..data.dataset import Dataset
from ..data.taxonomy import NameIndex
from ..geometry.boxes import find_overlaps
from ..utils.messages import format_truncated_list
from ..utils.names import get_basename

ID_CONVENTIONS = ("dataset", "ultralytics", "yolov5")
OPTION_HINT = "pass --results-ids with dataset, ultralytics (classes from 1) or yolov5 (classes from 0)"
SAMPLE_SIZE = 20_000  # detections compared with the ground truth, if the category ids fit several conventions

Id = int | str


def find_image_rows(
    dataset: Dataset, image_ids: Sequence[Id], file_names: Sequence[str | None], convention: str | None
) -> tuple[np.ndarray, bool]:
    """Return each detection's image row, and whether the file identifies images as Ultralytics does.

    Raise ValueError for an unknown image, or if the ids fit both the dataset's ids and its stems and these disagree.
    """
    keys = list(dict.fromkeys(zip(image_ids, file_names, strict=True)))
    paths = [name.replace("\\", "/") for name in dataset.images.file_name.tolist()]
    dataset_ids, stems = dataset.images.id.tolist(), [_get_stem(path) for path in paths]
    by_id, by_stem = (_find_indices([id_ for id_, _ in keys], known) for known in (dataset_ids, stems))
    is_unnamed = np.array([name is None for _, name in keys], bool)

    fits_ids, fits_stems = (bool((indices[is_unnamed] >= 0).all()) for indices in (by_id, by_stem))
    disagrees = is_unnamed & (by_id != by_stem)
    uses_stems = convention != "dataset" if convention else fits_stems and not fits_ids
    if not convention and fits_ids and fits_stems and disagrees.any():
        unnamed_ids = {id_ for id_, name in keys if name is None}
        if not (uses_stems := unnamed_ids <= set(stems) and not unnamed_ids <= set(dataset_ids)):
            index = int(disagrees.argmax())
            raise ValueError(
                f"image_id {keys[index][0]} is both the id of {paths[by_id[index]]} and the stem of "
                f"{paths[by_stem[index]]}; give each detection a file_name, or {OPTION_HINT}"
            )
    by_name = _find_named_images([name for _, name in keys], paths, by_id)
    rows = np.where(is_unnamed, by_stem if uses_stems else by_id, by_name)
    if (rows < 0).any():
        id_, name = keys[int(np.lexsort((by_stem, rows))[0])]  # preferably an id that is not a stem either
        index = list(zip(image_ids, file_names, strict=True)).index((id_, name))
        is_ambiguous = stems.count(_get_stem(str(name or id_))) > 1
        cause = "is the name of several images" if is_ambiguous else "the dataset does not have"
        raise ValueError(f"detection {index} is on image {name or id_}, which {cause}")
    row_by_key = dict(zip(keys, rows.tolist(), strict=True))
    detection_rows = np.fromiter(map(row_by_key.__getitem__, zip(image_ids, file_names, strict=True)), np.intp)
    return detection_rows, bool((~is_unnamed | (rows == by_stem)).all())


def find_labels(
    dataset: Dataset, ids: Sequence[Id], rows: np.ndarray, boxes: np.ndarray, convention: str | None, by_file: bool
) -> np.ndarray:
    """Return the label for each detection's category id in `ids`, or -1 if the dataset does not list it.

    `rows` and `boxes` locate the detections, and `by_file` is whether they identify images as Ultralytics does.
    Raise ValueError if the ids appear to be indices in the class list, which would shift every class.
    """
    index_by_id = {id_: index for index, id_ in enumerate(dict.fromkeys(ids))}
    unique_ids, inverse = list(index_by_id), np.fromiter(map(index_by_id.__getitem__, ids), np.intp, len(ids))
    yolo_labels = _get_yolo_labels(dataset)
    label_by_number = yolo_labels or dict(enumerate(range(len(dataset.classes))))
    indices = {
        "dataset": _find_indices(unique_ids, dataset.category_ids),
        "ultralytics": _find_indices(unique_ids, [number + 1 for number in label_by_number]),
        "yolov5": _find_indices(unique_ids, list(label_by_number)),
    }
    numbered_labels = np.array([*label_by_number.values(), -1], np.intp)
    labels = {name: matches if name == "dataset" else numbered_labels[matches] for name, matches in indices.items()}
    if convention is not None:
        return labels[convention][inverse]

    candidates = [name for name, matches in indices.items() if (matches >= 0).all()]
    is_numbered = yolo_labels and "ultralytics" in candidates and (by_file or "dataset" not in candidates)
    convention = "ultralytics" if is_numbered else "dataset"
    is_ambiguous = bool(candidates) and convention not in candidates
    if by_file and not is_ambiguous and any((labels[name] != labels[convention]).any() for name in candidates):
        # Under a wrong convention, almost no detection has the class of the object that it overlaps.
        sample = slice(None, None, len(rows) // SAMPLE_SIZE + 1)
        pairs = find_overlaps(rows[sample], boxes[sample], dataset.objects.image, dataset.objects.box, 0.5)
        detected, expected = inverse[sample][pairs.first], dataset.objects.label[pairs.second]
        agreement = {name: int((labels[name][detected] == expected).sum()) for name in candidates}
        best = max(agreement, key=agreement.__getitem__)
        if agreement[best] > 2 * agreement[convention]:
            convention, is_ambiguous = ("dataset", False) if best == "dataset" else (convention, agreement[best] > 1)
    if is_ambiguous:
        raise ValueError(
            f"its category ids ({format_truncated_list(unique_ids)}) appear to be indices in the dataset's class list; "
            f"use the dataset's ids, or {OPTION_HINT}"
        )
    return labels[convention][inverse]


def find_stem_rows(dataset: Dataset, file_names: Sequence[str]) -> np.ndarray:
    """Return the row of the image that has the stem of each of `file_names`. Raise ValueError unless there is one."""
    stems = [_get_stem(name) for name in dataset.images.file_name.tolist()]
    counts, row_by_stem = Counter(stems), dict(zip(stems, range(len(stems)), strict=True))
    for name in file_names:
        if (count := counts[_get_stem(name)]) != 1:
            raise ValueError(f"{name} has the stem of {count or 'no'} images of the dataset")
    return np.array([row_by_stem[_get_stem(name)] for name in file_names], np.intp)


def get_yolo_names(dataset: Dataset) -> dict[int, str]:
    """Return the class of each YOLO class number: as the dataset's files number them, or else in its class order."""
    source = dataset.sources[0]
    if any(other.yolo_classes != source.yolo_classes for other in dataset.sources):
        return {}
    names = {number: source.renames.get(name, name) for number, name in source.yolo_classes.items()}
    return names or dict(enumerate(dataset.classes))


def has_ambiguous_image_ids(dataset: Dataset) -> bool:
    """Return whether some image's id is another image's stem."""
    rows = _find_indices(dataset.images.id.tolist(), [_get_stem(name) for name in dataset.images.file_name.tolist()])
    return bool(((rows >= 0) & (rows != np.arange(len(rows)))).any())


def has_ambiguous_category_ids(dataset: Dataset) -> bool:
    """Return whether the dataset has YOLO class numbers that differ from its category ids."""
    return any(label < 0 or dataset.category_ids[label] != n + 1 for n, label in _get_yolo_labels(dataset).items())


def _get_yolo_labels(dataset: Dataset) -> dict[int, int]:
    """Return the label, or -1, for each YOLO class number, if all sources have the same numbering."""
    index, names = NameIndex(dataset.classes), get_yolo_names(dataset) if dataset.sources[0].yolo_classes else {}
    return {number: index.find(name) for number, name in names.items()}


def _find_named_images(names: Sequence[str | None], paths: list[str], by_id: np.ndarray) -> np.ndarray:
    """Return the row of each file name: by path, base name or stem. The id decides between images of one name."""
    rows = np.full(len(names), -1, np.intp)
    for get_key in (str, get_basename, _get_stem) if any(names) else ():
        keys = [get_key(path) for path in paths]
        counts, row_by_key = Counter(keys), dict(zip(keys, range(len(keys)), strict=True))
        for index in np.flatnonzero(rows < 0).tolist():
            if (name := names[index]) is not None and counts[key := get_key(name.replace("\\", "/"))]:
                rows[index] = row_by_key[key] if counts[key] == 1 else by_id[index] if keys[by_id[index]] == key else -1
    return rows


def _get_stem(path: str) -> str:
    return get_basename(path).rpartition(".")[0] or get_basename(path)


def _find_indices(requested: Sequence[Id], ids: Sequence[Any]) -> np.ndarray:
    """Return each requested id's index in `ids`, or -1 unless it occurs once. 42, "42" and "000042" all match."""

    def index_unique_keys(keys: Sequence[Any]) -> dict[Any, int]:
        counts = Counter(keys)
        return {key: index for index, key in enumerate(keys) if counts[key] == 1}

    exact, unpadded = index_unique_keys(ids), index_unique_keys([str(id_).lstrip("0") for id_ in ids])
    return np.array([exact.get(id_, unpadded.get(str(id_).lstrip("0"), -1)) for id_ in requested], np.intp)
