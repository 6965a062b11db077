"""Write a YOLO directory in the Ultralytics layout."""

import logging
from functools import partial
from pathlib import Path

import numpy as np
import yaml

from ...geometry.masks import to_single_polygon
from ..export import Export

log = logging.getLogger(__name__)


def write_dataset(export: Export) -> int:
    """Write `data.yaml`, `images/` and `labels/`, and return the number of objects written."""
    dataset, image_paths = export.dataset, []
    for subset in export.subsets:
        label_directory = export.root / "labels" / subset
        label_directory.mkdir(parents=True)
        image_paths += export.write_subset(subset, f"images/{subset}", partial(_write_labels, export, label_directory))

    if "val" not in export.subsets:
        log.info("Ultralytics requires 'val', so data.yaml sets it to the training images; --val adds validation data")
    subsets = {"train": "images/train", "val": "images/val" if "val" in export.subsets else "images/train"}
    config = {**subsets, "nc": len(dataset.classes), "names": dict(enumerate(dataset.classes))}
    (export.root / "data.yaml").write_text(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), "utf-8")

    if crowd_count := dataset.objects.crowd.sum():
        log.warning(
            "YOLO has no ignore regions. Crowd, difficult and low-confidence objects skipped: %s", f"{crowd_count:,}"
        )
    rows = np.flatnonzero(export.has_valid_box & ~dataset.objects.crowd)
    if export.masks and (box_count := sum(dataset.segmentation(row) is None for row in rows.tolist())):
        log.warning("YOLO cannot mix boxes and polygons. Boxes written as polygons: %s", f"{box_count:,}")
    export.write_sidecar(image_paths, is_skipped=dataset.objects.crowd)
    return len(rows)


def _write_labels(export: Export, directory: Path, image_row: int, _file_name: str) -> None:
    dataset, (width, height), lines = export.dataset, export.get_size(image_row), []
    for row, (x0, y0, x1, y1) in zip(*(column.tolist() for column in export.get_objects(image_row)), strict=True):
        if dataset.objects.crowd[row]:
            continue
        points = np.array([[(x0 + x1) / 2, (y0 + y1) / 2], [x1 - x0, y1 - y0]])
        if export.masks:
            points = to_single_polygon(dataset.segmentation(row) or [], height, width)
            points = points if len(points) else np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]])
        coordinates = (points / (width, height)).clip(0, 1).ravel().tolist()
        lines.append(f"{dataset.objects.label[row]} {' '.join(f'{value:.6f}' for value in coordinates)}\n")
    (directory / f"{export.stems[image_row]}.txt").write_text("".join(lines))
