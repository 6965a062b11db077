"""Counts for each label set and class, and the intersections of the label sets (thesis, Table 5.1)."""

import csv
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .data.dataset import Dataset, DatasetLike, as_dataset
from .data.supervision import estimate_annotation_cost
from .errors import LabelsetsError
from .utils.messages import format_truncated_list
from .utils.paths import StrPath, atomic_output

if TYPE_CHECKING:
    import pandas as pd

type Row = dict[str, Any]

MAX_OBJECTS_FOR_LEVELS = 50_000  # counting the levels parses every segmentation, which doubles a large file's time
DATASET_COLUMNS = ("images", "classes", "instances")
CLASS_COLUMNS = ("instances", "crowds", "images", "annotated", "unknown", "incomplete", "label_sets")


@dataclass(frozen=True, repr=False)
class Stats:
    """The result of `stats`. Instance counts include crowds and difficult objects."""

    datasets: list[Row]  # each label set's name and DATASET_COLUMNS
    total: Row
    intersections: list[list[int]]  # the number of classes that two label sets have in common
    common_classes: list[str]  # those in every label set
    classes: list[Row]  # each class's name and CLASS_COLUMNS, in order of decreasing frequency
    levels: list[Row] | None  # each supervision level's image count and estimated annotation hours

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {name}" for name, count in self.total.items())
        return f"<Stats: {counts}, {len(self.datasets)} label sets>"

    def to_json(self) -> dict[str, Any]:
        """Return the document that `labelsets stats --json` prints."""
        return asdict(self)

    def frames(self) -> dict[str, "pd.DataFrame"]:
        """Return the tables `datasets`, `intersections` and `classes`, each indexed by name."""
        import pandas as pd

        return {
            table: pd.DataFrame([row[1:] for row in rows], pd.Index([row[0] for row in rows], name="name"), header[1:])
            for table, (header, *rows) in self._build_tables().items()
        }

    def save_csv(self, path: StrPath) -> None:
        """Write the class table to a `.csv` file, or all tables to a directory. Raise LabelsetsError if it exists."""
        tables, is_file = self._build_tables(), Path(path).suffix.lower() == ".csv"
        with atomic_output(path, is_directory=not is_file) as temporary_path:
            for name in ["classes"] if is_file else tables:
                _write_csv(tables[name], temporary_path if is_file else temporary_path / f"{name}.csv")

    def _build_tables(self) -> dict[str, list[list[Any]]]:
        names = [row["name"] for row in self.datasets]
        intersections = [[name, *row] for name, row in zip(names, self.intersections, strict=True)]
        return {
            "datasets": [["name", *DATASET_COLUMNS], *([*row.values()] for row in self.datasets)],
            "intersections": [["name", *names], *intersections],
            "classes": [["name", *CLASS_COLUMNS], *([*row.values()] for row in self.classes)],
        }


def stats(dataset: DatasetLike, *, levels: bool = False) -> Stats:
    """Count the images, classes and instances of `dataset`. Raise LabelsetsError if it cannot be read.

    The supervision levels are counted if it has at most 50,000 objects, or if `levels` is true.
    """
    dataset = as_dataset(dataset)
    images, objects, class_count = dataset.images, dataset.objects, len(dataset.classes)
    membership = dataset.get_label_set_classes().to_dense()  # [label sets, classes]
    label_set_counts = (
        np.bincount(images.label_set, minlength=len(membership)),
        membership.sum(axis=1),
        np.bincount(images.label_set[objects.image], minlength=len(membership)),
    )
    annotated_counts = images.annotated.count_per_class()
    class_counts = (
        np.bincount(objects.label, minlength=class_count),
        np.bincount(objects.label[objects.crowd], minlength=class_count),
        dataset.get_present_classes().count_per_class(),
        annotated_counts,
        len(images) - annotated_counts,
        images.incomplete.count_per_class(),
        membership.sum(axis=0),
    )
    class_rows = _build_rows(dataset.classes, CLASS_COLUMNS, class_counts)
    return Stats(
        datasets=_build_rows([label_set.name for label_set in dataset.label_sets], DATASET_COLUMNS, label_set_counts),
        total=dict(zip(DATASET_COLUMNS, (len(images), class_count, len(objects)), strict=True)),
        intersections=(membership.astype(np.float32) @ membership.T).astype(int).tolist(),
        common_classes=list(dataset.get_class_names(membership.all(axis=0))),
        classes=sorted(class_rows, key=lambda row: (-row["instances"], row["name"])),
        levels=estimate_annotation_cost(dataset) if levels or len(objects) <= MAX_OBJECTS_FOR_LEVELS else None,
    )


def image_stats(dataset: DatasetLike, image: int | str) -> dict[str, Any]:
    """Return the object counts, C⁺ (`annotated`) and C⁻ (`unknown`) of one image of `dataset`.

    `image` is an id or a file name. Raise LabelsetsError unless it matches exactly one image.
    """
    dataset = as_dataset(dataset)
    row = _find_image_row(dataset, str(image))
    counts = np.bincount(dataset.objects.label[dataset.objects.image == row], minlength=len(dataset.classes))
    return {
        "id": dataset.images.id.item(row),
        "file_name": dataset.images.file_name[row],
        "source": dataset.sources[dataset.images.source[row]].name,
        "label_set": dataset.label_sets[dataset.images.label_set[row]].name,
        "objects": {dataset.classes[label]: int(counts[label]) for label in np.flatnonzero(counts)},
        "annotated": list(dataset.get_class_names(dataset.annotated(row))),
        "unknown": list(dataset.get_class_names(~dataset.annotated(row))),
        "incomplete": list(dataset.get_class_names(dataset.incomplete(row))),
    }


def _find_image_row(dataset: Dataset, image: str) -> int:
    ids = dataset.images.id
    rows = [row for row, id_ in enumerate(ids.tolist()) if str(id_) == image] or [
        row
        for row, name in enumerate(dataset.images.file_name.tolist())
        if image in name and image in (name, Path(name).name, Path(name).stem)
    ]
    if not rows:
        examples = format_truncated_list(ids, 3) or "none"
        raise LabelsetsError(f"no image has the id or file name '{image}'; the ids are {examples}")
    if len(rows) > 1:
        raise LabelsetsError(f"{len(rows)} images match '{image}'; give one id: {format_truncated_list(ids[rows])}")
    return rows[0]


def _build_rows(names: Sequence[str], keys: Sequence[str], columns: Sequence[np.ndarray]) -> list[Row]:
    rows = zip(names, *(column.tolist() for column in columns), strict=True)
    return [dict(zip(("name", *keys), row, strict=True)) for row in rows]


def _write_csv(rows: list[list[Any]], path: Path) -> None:
    def escape_formula(cell: object) -> object:  # a spreadsheet would evaluate a name such as "=cmd()"
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(map(escape_formula, row) for row in rows)
