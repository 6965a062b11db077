"""LVIS: COCO in which each image lists its negative classes and those that are not exhaustively annotated.

The COCO reader reads it. An image's C⁺ is its present and negative classes, minus the non-exhaustive ones.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from ...data.class_matrix import ClassMatrix
from ...data.dataset import Dataset
from ...data.tables import make_id_column
from ...utils.paths import StrPath
from .records import IdIndex, Image


def get_file_name(record: dict[str, Any]) -> str:
    """Return a name such as `train2017/000000000009.jpg` for an image that has only `coco_url`, as in LVIS v1."""
    return "/".join(str(record.get("coco_url") or "").split("/")[-2:])


def decode_coverage(dataset: Dataset, images: list[Image], categories: IdIndex) -> tuple[ClassMatrix, ClassMatrix]:
    """Return each image's present or negative classes, and its non-exhaustive classes."""

    def build_matrix(id_lists: list[list[Any]]) -> ClassMatrix:
        rows = np.repeat(np.arange(len(id_lists)), list(map(len, id_lists)))
        labels = categories.find_rows([id_ for ids in id_lists for id_ in ids])
        return ClassMatrix.from_pairs(rows[labels >= 0], labels[labels >= 0], (len(dataset), len(dataset.classes)))

    verified = dataset.get_present_classes() | build_matrix([image.neg_category_ids or [] for image in images])
    return verified, build_matrix([image.not_exhaustive_category_ids or [] for image in images])


def write_dataset(dataset: Dataset, path: StrPath) -> None:
    """Write an LVIS file, from which the LVIS evaluator and federated losses read C⁺. It has the label sets too."""
    ids, present, objects = make_id_column(dataset.category_ids), dataset.get_present_classes(), dataset.objects
    id_lists = {
        "neg_category_ids": dataset.images.annotated & ~present,
        "not_exhaustive_category_ids": dataset.images.incomplete,
    }
    categories = []
    instance_counts = np.bincount(objects.label, minlength=len(ids)).tolist()
    for label, count in enumerate(present.count_per_class().tolist()):
        frequency = "r" if count <= 10 else "c" if count <= 100 else "f"
        statistics = {"image_count": count, "instance_count": instance_counts[label], "frequency": frequency}
        # Existing LVIS statistics are kept: they describe the training set, and group the classes in evaluation.
        categories.append(statistics | dataset.categories[label])
    # LVIS has no crowds, so its evaluator reads `ignore` and not `iscrowd`.
    records = objects.records.edit_rows(np.flatnonzero(objects.crowd), lambda record: record | {"ignore": 1})
    dataset = replace(dataset, categories=tuple(categories), objects=replace(objects, records=records))
    dataset.save(path, lambda row: {key: ids[matrix.to_dense(row)] for key, matrix in id_lists.items()})
