"""Read the YOLO labels of Ultralytics and Darknet: boxes or polygons, normalized by the image size."""

import codecs
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...data.dataset import Dataset
from ...data.tables import ExtraFields, rank_within_groups
from ...errors import LabelsetsError
from ...geometry.segmentation import get_polygon_area, get_polygon_box
from ...images.io import read_sizes
from ...utils.messages import log_repairs
from ...utils.parallel import map_batches
from .. import discovery, files
from ..sidecar import SIDECAR_NAME, apply_sidecar
from .groups import ImageGroup
from .layout import Layout, find_layout, is_config, is_image_list, is_yolo_directory

log = logging.getLogger(__name__)

MIN_FLAG_COUNT = 6  # this many values of 0 or 1 are read as visibility flags, not as coordinates


@dataclass
class LabelBatch:
    """M lines of label files, with normalized coordinates."""

    image: np.ndarray  # [M] rows in the dataset
    class_number: np.ndarray  # [M]
    box: np.ndarray  # [M, 4] xywh
    polygons: dict[int, np.ndarray]  # vertices [P, 2] by row


def detect_format(path: Path) -> bool:
    if path.is_dir():
        return is_yolo_directory(path)
    return is_image_list(path) if path.suffix.lower() == ".txt" else is_config(path)


def read_dataset(path: Path, images: Path | None, role: str) -> Dataset:
    """Read a `data.yaml`, an `obj.data`, an image list or a directory. If it has subsets, `role` selects one."""
    layout = find_layout(path, images, role)
    groups, batches, row_offset = layout.groups, list[LabelBatch](), 0
    root, file_names = _collect_image_paths(groups, path)
    for group in groups:
        label_files = [(row, name) for row, name in enumerate(group.label_names, row_offset) if name]
        read_batch = partial(_read_batch, group.label_directory, layout)
        batches += map_batches(read_batch, label_files, files.FILE_BATCH_SIZE, "Reading YOLO labels")
        row_offset += len(group.file_names)
    separate_directories = (group.label_directory for group in groups if group.label_directory != group.image_directory)
    if not batches and not any(map(Path.is_dir, separate_directories)):
        raise LabelsetsError(f"{path}: found no label files for its images, in {groups[0].label_directory}")
    for group in groups:
        _validate_orphans(group)
        log_repairs(group.label_directory, "label files skipped because they have no image", group.orphans)
    unlabeled = [name for group in groups for name in group.list_unlabeled()]
    log_repairs(path, "images without a label file, read as background", unlabeled, logging.INFO)

    sizes = read_sizes(root, file_names)
    unreadable = [file_names[row] for row in np.flatnonzero(sizes[:, 0] == 0)]
    log_repairs(path, "missing or unreadable images, whose boxes have no size", unreadable)
    scale = np.where(sizes > 0, sizes, np.nan)
    image = np.concatenate([np.zeros(0, np.int64), *(batch.image for batch in batches)])
    class_numbers = np.concatenate([np.zeros(0), *(batch.class_number for batch in batches)])
    boxes = np.concatenate([np.zeros((0, 4)), *(batch.box for batch in batches)]) * np.tile(scale[image], 2)
    dataset = Dataset.from_columns(
        name=discovery.get_source_name(layout.root, layout.subset),
        classes=list(layout.names.values()),
        file_name=file_names,
        width=sizes[:, 0],
        height=sizes[:, 1],
        image=image,
        label=np.searchsorted(list(layout.names), class_numbers),
        box=boxes.round(4),
        extra=_scale_polygons(batches, scale) if any(batch.polygons for batch in batches) else None,
        image_id=files.parse_image_ids([name.rpartition("/")[2].rpartition(".")[0] for name in file_names]),
        class_extra=[{"id": number + 1} | ({} if layout.has_names else {"unnamed": True}) for number in layout.names],
        image_root=root,
        read_from=path,
    )
    # `layout.root` is not the export's root if the class names are in the label directory, or outside the export.
    candidates = [layout.root, *(directory.parent for directory in (root, root.parent) if directory.name == "images")]
    export_root = next((directory for directory in candidates if (directory / SIDECAR_NAME).is_file()), layout.root)
    dataset = apply_sidecar(dataset, export_root, declares_classes=True)
    return replace(dataset, sources=tuple(replace(source, yolo_classes=layout.names) for source in dataset.sources))


def _validate_orphans(group: ImageGroup) -> None:
    """Raise if a label file that has no image may belong to an image that has no label file."""
    if not (group.orphans and (unlabeled := group.list_unlabeled())):
        return
    affixes_by_name = {name: _list_affixes(name) for name in unlabeled}
    by_stem = {affixes[0]: name for name, affixes in affixes_by_name.items()}
    by_affix = {affix: name for name, affixes in affixes_by_name.items() for affix in affixes}
    for orphan in group.orphans:
        affixes = _list_affixes(orphan)
        similar = by_affix.get(affixes[0]) or next((by_stem[affix] for affix in affixes if affix in by_stem), None)
        if not similar and len(unlabeled) < len(group.file_names):
            continue
        if files.LABEL_LINE.match(files.read_small_files(group.label_directory, [orphan])[0].decode(errors="replace")):
            raise LabelsetsError(
                f"{group.label_directory / orphan} has no image, and {similar or unlabeled[0]} has no label file; "
                "give them the same stem if they belong together, or else remove the label file"
            )


def _list_affixes(file_name: str) -> list[tuple[str, ...]]:
    """Return the words of the file's stem, followed by each prefix and suffix of them."""
    words = discovery.split_file_name(file_name.rpartition(".")[0])
    return [words, *(affix for index in range(1, len(words)) for affix in (words[:index], words[index:]))]


def _collect_image_paths(groups: list[ImageGroup], path: Path) -> tuple[Path, list[str]]:
    """Return the common directory of all images, and their paths relative to it."""
    if not groups:
        raise LabelsetsError(f"{path}: contains no images and no YOLO label files")
    if missing := [group.file_names[0] for group in groups if group.image_directory is None]:
        raise LabelsetsError(
            f"{path}: its images, such as {missing[0]}, were not found, and YOLO boxes need their sizes; "
            "give their directory with --images"
        )
    directories = [group.image_directory.resolve() for group in groups if group.image_directory]
    root = Path(os.path.commonpath(directories))
    prefixes = ["" if directory == root else f"{directory.relative_to(root).as_posix()}/" for directory in directories]
    return root, [prefix + name for prefix, group in zip(prefixes, groups, strict=True) for name in group.file_names]


def _read_batch(directory: Path, layout: Layout, label_files: Sequence[tuple[int, str]]) -> LabelBatch:
    """Read `label_files`, which are pairs of an image row and a file name in `directory`."""
    image_rows, names = zip(*label_files, strict=True)
    fields, line_records = list[str](), []
    for file_index, content in enumerate(files.read_small_files(directory, names)):
        try:
            text = content.removeprefix(codecs.BOM_UTF8).decode()
        except UnicodeDecodeError:
            raise LabelsetsError(f"{directory / names[file_index]}: is not UTF-8 text; save it as UTF-8") from None
        for line_number, line in enumerate(text.splitlines(), 1):
            line_fields = _split_comma_line(line) if "," in line else line.split()
            if line_fields and line_fields[0][0] != "#":
                fields += line_fields
                line_records.append((file_index, line_number, len(line_fields)))
    file_indices, line_numbers, lengths = np.array(line_records, np.int64).reshape(-1, 3).T
    starts = np.cumsum(lengths) - lengths

    def locate_field(index: int) -> str:
        row = np.searchsorted(starts, index, side="right") - 1
        return f"{directory / names[file_indices[row]]}: line {line_numbers[row]}"

    def reject_lines(is_invalid: Any, cause: str) -> None:
        if is_invalid.any():
            start, length = starts[is_invalid][0], lengths[is_invalid][0]
            raise LabelsetsError(f"{locate_field(start)} ({' '.join(fields[start : start + length])[:60]}): {cause}")

    values = files.parse_numbers(fields, locate_field, "a value")
    # A track id may follow the box, the polygon or the keypoints. A score in that position is not an integer.
    last_values, is_long = values[starts + lengths - 1], lengths > 5
    may_have_id = is_long & (last_values >= 0) & (last_values == last_values.round())
    has_keypoints = layout.has_keypoints or _has_visibility_flags(values, starts, lengths)
    has_keypoints |= (may_have_id == is_long).all() and _has_visibility_flags(values, starts, lengths - is_long)
    if not has_keypoints:
        has_score_and_id = may_have_id & (lengths == 7) & (last_values > 1)
        reject_lines(has_score_and_id, "expected a label, not a tracker's output with a score")
        may_have_id &= lengths % 2 == 0
        lengths = lengths - (may_have_id & ((lengths == 6) | (last_values > 1) | (may_have_id == is_long).all()))
    is_polygon = (lengths > 5) & (not has_keypoints)
    is_malformed = (lengths < 5) | (is_polygon & (lengths % 2 == 0))
    reject_lines(
        is_malformed, "expected a class and then 4 numbers for a box, or x y pairs for a polygon, and no score"
    )
    class_numbers = values[starts]
    reject_lines(~np.isin(class_numbers, list(layout.names)), "the class number has no name")
    values[np.isinf(values)] = np.nan
    boxes, polygons = values[starts[:, None] + np.arange(1, 5)], {}
    boxes[:, :2] -= boxes[:, 2:] / 2
    for row in np.flatnonzero(is_polygon).tolist():
        polygons[row] = values[starts[row] + 1 : starts[row] + lengths[row]].reshape(-1, 2)
        boxes[row] = get_polygon_box(polygons[row])
    reject_lines((abs(boxes) > files.MAX_FRACTION).any(axis=1), "expected fractions of the image size, not pixels")
    return LabelBatch(np.array(image_rows)[file_indices], class_numbers, boxes, polygons)


def _has_visibility_flags(values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> bool:
    """Return whether each line with more than 5 values is a box and keypoints: x, y and a visibility of 0, 1 or 2."""
    starts, lengths = starts[lengths > 5], lengths[lengths > 5]
    if not len(lengths) or ((lengths - 5) % 3).any():
        return False
    line_starts = np.repeat(starts, (lengths - 5) // 3)  # for each keypoint
    keypoints = values[(line_starts + 3 * rank_within_groups(line_starts))[:, None] + np.arange(5, 8)]
    boxes = values[line_starts[:, None] + np.arange(1, 5)]
    flags, is_in_box = keypoints[:, 2], (abs(keypoints[:, :2] - boxes[:, :2]) <= boxes[:, 2:] / 2).all(axis=1)
    # A polygon on the image border also has values of 0 and 1, so another indication is required.
    is_unambiguous = (flags == 2).any() or len(flags) >= MIN_FLAG_COUNT or (flags.any() and is_in_box[flags > 0].all())
    return bool(np.isin(flags, (0, 1, 2)).all() and is_unambiguous)


def _split_comma_line(line: str) -> list[str]:
    """Split `0 0,5 0,5 0,2 0,2`, which has decimal commas, or `0,0.5,0.5,0.2,0.2`, in which they are delimiters."""
    fields = line.split()
    is_decimal = len(fields) >= 5 and "." not in line and not any(field.endswith(",") for field in fields)
    return fields if is_decimal else line.replace(",", " ").split()


def _scale_polygons(batches: list[LabelBatch], scale: np.ndarray) -> ExtraFields:
    """Return each object's `segmentation` and `area` in pixels, or None. `scale` has the image sizes [N, 2]."""

    def make_fields(polygon: np.ndarray | None, image_row: int) -> dict[str, Any] | None:
        if polygon is None or not np.isfinite(vertices := (polygon * scale[image_row]).round(3)).all():
            return None
        return {"segmentation": [vertices.ravel()], "area": round(get_polygon_area(vertices), 3)}

    return [
        make_fields(batch.polygons.get(row), image_row)
        for batch in batches
        for row, image_row in enumerate(batch.image.tolist())
    ]
