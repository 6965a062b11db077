"""The sidecar file of an exported VOC or YOLO directory: a COCO file with the images and their label sets.

Its annotations are the objects that the format cannot store, and a marker for each pseudo-label in the label files.
"""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..data.dataset import Dataset, JsonValue
from ..data.records import Records
from ..data.tables import LabelSet, Objects, make_ids_unique
from ..data.taxonomy import NameIndex
from ..errors import LabelsetsError
from ..utils.messages import format_truncated_list, log_repairs
from ..utils.names import get_basename, make_unique_name
from .discovery import find_images

SIDECAR_NAME = "labelsets.json"
MARKER_KEY = "in_folder"
RESET_HINT = "remove it to count every class as annotated in every image"


def make_marker(dataset: Dataset, object_row: int) -> dict[str, JsonValue]:
    return {"origin": "model", "score": dataset.field(object_row, "score"), MARKER_KEY: True}


def apply_sidecar(dataset: Dataset, directory: Path, *, declares_classes: bool) -> Dataset:
    """Return `dataset` with the label sets, ids, licenses and objects of the sidecar in `directory`, if there is one.

    If the format `declares_classes`, a class that only the sidecar has is an error.
    """
    path = directory / SIDECAR_NAME
    if not path.is_file():
        return dataset
    from .coco.reader import read_dataset

    sidecar = read_dataset(path)
    targets = NameIndex(sidecar.classes).match(dataset.classes)
    is_undeclared = ~np.isin(np.arange(len(sidecar.classes)), targets) & declares_classes
    if names := dataset.get_class_names(targets < 0) + sidecar.get_class_names(is_undeclared):
        raise LabelsetsError(f"{path} and the labels disagree about the class '{names[0]}'; fix it, or {RESET_HINT}")
    dataset = dataset.relabel(sidecar.categories, targets.tolist())

    rows = _find_sidecar_rows(dataset, sidecar, path)
    is_new, stored, loaded_source = rows < 0, sidecar.images[rows], dataset.sources[0]
    repair = "images added since it was written, whose C⁺ is their objects' classes and those common to all images"
    log_repairs(path, repair, dataset.images.file_name[is_new].tolist())
    # A new image's label set is unknown, so it gets one with the classes that are annotated in every image.
    is_common = sidecar.images.annotated.count_per_class() == len(sidecar)
    name = make_unique_name(loaded_source.name, [label_set.name for label_set in sidecar.label_sets])
    label_sets = (*sidecar.label_sets, LabelSet(name, sidecar.get_class_names(is_common)))
    used_label_sets, label_set = np.unique(np.where(is_new, len(label_sets) - 1, stored.label_set), return_inverse=True)
    default_source = stored.source[is_new.argmin()]
    used_sources, source = np.unique(np.where(is_new, default_source, stored.source), return_inverse=True)
    image_root, read_from = loaded_source.image_root, loaded_source.read_from
    sources = tuple(replace(sidecar.sources[n], image_root=image_root, read_from=read_from) for n in used_sources)
    if len(sources) == 1:
        sources = (replace(sources[0], name=loaded_source.name),)

    # Keep the image fields that the reader produced, such as `void` from a mask PNG.
    records, loaded = Records.concatenate([sidecar.images.records, Records.empty(1)])[rows], dataset.images.records
    nonempty_rows = np.flatnonzero(loaded.end - loaded.start > len("{}"))
    merged_records = [records.get_fields(row) | loaded.get_fields(row) for row in nonempty_rows.tolist()]
    new_last_order = np.argsort(is_new, kind="stable")  # so that only new images are renumbered
    images = replace(
        dataset.images,
        id=make_ids_unique(stored.id[new_last_order])[np.argsort(new_last_order)],
        records=records.replace_rows(nonempty_rows, merged_records),
        label_set=label_set,
        source=source,
        license=np.where(is_new, -1, stored.license),
        annotated=(dataset.get_present_classes() | is_common) & is_new[:, None] | stored.annotated & ~is_new[:, None],
        incomplete=stored.incomplete & ~is_new[:, None],
    )

    extra = sidecar.select(rows[~is_new]).objects
    extra = replace(extra, image=np.flatnonzero(~is_new)[extra.image])
    is_marker = np.array([MARKER_KEY in extra.records.get_fields(row) for row in range(len(extra))], bool)
    objects = Objects.concatenate([_apply_markers(dataset.objects, extra[is_marker]), extra[~is_marker]])
    objects = replace(objects, id=np.arange(1, len(objects) + 1))
    label_sets = tuple(label_sets[index] for index in used_label_sets)
    return replace(sidecar, sources=sources, label_sets=label_sets, images=images, objects=objects).with_coverage()


def _find_sidecar_rows(dataset: Dataset, sidecar: Dataset, path: Path) -> np.ndarray:
    """Return each image's row in `sidecar`, or -1. Raise if images may have been renamed, which would lose their C⁺."""
    stored_names, names = sidecar.images.file_name.tolist(), dataset.images.file_name.tolist()
    rows, matched_rows = np.full(len(names), -1), set()
    for get_key in (get_basename, lambda name: get_basename(name).rpartition(".")[0]):
        row_by_key = {get_key(name): row for row, name in enumerate(stored_names) if row not in matched_rows}
        for image_row in np.flatnonzero(rows < 0).tolist():
            rows[image_row] = row_by_key.pop(get_key(names[image_row]), -1)
        matched_rows.update(rows.tolist())
    if (rows >= 0).all():
        return rows
    unmatched = [name for row, name in enumerate(stored_names) if row not in matched_rows]
    missing = [name for name, file in zip(unmatched, find_images([path.parent], unmatched)[1], strict=True) if not file]
    has_information = len(sidecar.objects) or (~sidecar.images.annotated).any_per_row().any()
    if not stored_names or (missing and (has_information or (rows < 0).all())):
        unlisted = format_truncated_list(dataset.images.file_name[rows < 0].tolist(), 2)
        raise LabelsetsError(
            f"{path} does not list {unlisted}, and lists missing images ({format_truncated_list(missing, 2)}); "
            f"if they were renamed, restore their names or update its file_name fields; {RESET_HINT}"
        )
    return rows


def _apply_markers(objects: Objects, markers: Objects) -> Objects:
    """Assign each marker to the nearest touching object of its image and class; the labels may have been edited."""
    if not len(markers):
        return objects
    candidates, records = defaultdict(list), {}
    for row, key in enumerate(zip(objects.image.tolist(), objects.label.tolist(), strict=True)):
        candidates[key].append(row)
    for marker_row, key in enumerate(zip(markers.image.tolist(), markers.label.tolist(), strict=True)):
        boxes, box = objects.box[candidates[key]], markers.box[marker_row]
        touches = ((boxes[:, :2] <= box[:2] + box[2:] + 1) & (box[:2] <= boxes[:, :2] + boxes[:, 2:] + 1)).all(axis=1)
        if touches.any():
            row = candidates[key].pop(int(np.where(touches, abs(boxes - box).sum(axis=1), np.inf).argmin()))
            score = markers.records.get_fields(marker_row).get("score")
            records[row] = objects.records.get_fields(row) | {"origin": "model", "score": score}
    rows = np.array(list(records), np.int64)
    model_made = np.isin(np.arange(len(objects)), rows)
    return replace(objects, records=objects.records.replace_rows(rows, list(records.values())), model_made=model_made)
