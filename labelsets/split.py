"""Split a dataset into parts that label different classes (thesis, section 5.1). P counts parts and C classes."""

import json
import logging
import os
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from .data.dataset import Dataset, DatasetLike, Origin, as_dataset, validate_limit
from .data.tables import LabelSet
from .data.taxonomy import NameIndex
from .errors import LabelsetsError
from .formats.split_manifest import MANIFEST_NAME, Provenance, read_manifest
from .loading.loader import load
from .utils.messages import format_truncated_list
from .utils.paths import StrPath, atomic_output, to_relative_path
from .utils.progress import show_status

log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class Split:
    """Training parts that share no image, and validation parts that each have all images. `len` counts the parts."""

    train: tuple[Dataset, ...]
    val: tuple[Dataset, ...]
    manifest: dict[str, Any]  # the parameters of the split, and the instance counts of each part and class
    origin: Origin | None

    def __len__(self) -> int:
        return len(self.train)

    def __repr__(self) -> str:
        return "<Split: {mode}, {parts} parts, {share_lost:.1%} of the objects lost>".format_map(self.manifest)

    def save(self, directory: StrPath) -> None:
        """Write the parts and `split.json` to `directory`. Raise LabelsetsError if it exists and is not empty."""
        origin, root = self.origin or Origin((), None), Path(directory).resolve()
        original = self.manifest["original"] | {
            "paths": [to_relative_path(path, root) for path in origin.paths],
            "image_folder": origin.images and to_relative_path(origin.images, root),
        }
        text = json.dumps(self.manifest | {"original": original}, indent=2, ensure_ascii=False)
        with atomic_output(directory, is_directory=True) as temporary_path:
            for part, entry in zip(self.train + self.val, self.manifest["train"] + self.manifest["val"], strict=True):
                part.save(temporary_path / entry["file"])
            (temporary_path / MANIFEST_NAME).write_text(text + "\n", "utf-8")


@show_status("Splitting")
def split(
    dataset: DatasetLike,
    *,
    mode: str | None = None,
    parts: int | None = None,
    assign: str = "content",
    seed: int = 0,
    preset: str | None = None,
    val: DatasetLike | None = None,
) -> Split:
    """Distribute the classes of `dataset` among `parts` (3 by default), and assign each image to one part by `seed`.

    `mode` is "overlap" or "disjoint"; a `preset` has fixed class lists instead. With `assign="content"` an image goes
    to a part that labels one of its objects, and with "random" to any part. Validation parts are made from `val`.
    Raise LabelsetsError for an invalid argument, a dataset without images, or a `val` that has none of its classes.
    """
    if assign not in ("content", "random"):
        raise LabelsetsError(f"assign must be content or random, not '{assign}'")
    if not 0 <= seed < 2**32:
        raise LabelsetsError(f"the seed must be from 0 to {2**32 - 1}, not {seed}")
    if not len(dataset := as_dataset(dataset)):
        raise LabelsetsError(f"{dataset.sources[0].name} has no images to split")
    rng = np.random.RandomState(seed)  # unlike default_rng, its stream is the same in every version of numpy
    if preset is None:
        class_masks = _assign_classes(dataset, mode, 3 if parts is None else parts, rng)
    else:
        mode, class_masks = _resolve_preset(dataset, preset, mode, parts)

    image_parts = _assign_images(dataset, class_masks, assign, rng)
    train = tuple(_make_part(dataset, index, mask, image_parts == index) for index, mask in enumerate(class_masks))
    if empty_parts := [part.label_sets[0].name for part in train if not len(part)]:
        log.warning("No image was assigned to %s", format_truncated_list(empty_parts))
    val_parts = () if val is None else _make_validation_parts(as_dataset(val, "val"), dataset, class_masks)
    parameters = {"mode": mode, "preset": preset, "parts": len(train), "assign": assign, "seed": seed}
    return Split(train, val_parts, parameters | _summarize_split(dataset, train, val_parts), dataset.origin)


def source_of(directory: StrPath) -> Dataset | None:
    """Return the dataset that the split in `directory` was made from, or None if it is missing or has changed."""
    try:
        root = Path(directory).resolve()
        original = read_manifest(root, Provenance).original
        images = None if original.image_folder is None else root / original.image_folder
        dataset = load(*(os.path.normpath(root / path) for path in original.paths), images=images)
    except (LabelsetsError, OSError, ValueError):
        return None
    return dataset if _compute_checksum(dataset) == original.checksum else None


def load_presets() -> dict[str, dict[str, Any]]:
    """Return the presets by name. Each has a `description`, a `mode` and the class names of its `parts`."""
    from importlib.resources import files

    paths = sorted((path for path in files("labelsets.splits").iterdir() if path.name.endswith(".json")), key=str)
    return {path.name.removesuffix(".json"): json.loads(path.read_bytes()) for path in paths}


def _compute_checksum(dataset: Dataset) -> str:
    objects = dataset.objects
    checksum = zlib.crc32(msgspec.json.encode([dataset.classes, dataset.images.file_name.tolist()]))
    for column in (objects.image, objects.label, objects.box, objects.crowd, dataset.images.annotated):
        checksum = zlib.crc32(column.tobytes(), checksum)
    return f"{checksum:08x}"


def _count_instances(dataset: Dataset) -> np.ndarray:
    return np.bincount(dataset.objects.label, minlength=len(dataset.classes))


def _assign_classes(dataset: Dataset, mode: str | None, part_count: int, rng: "np.random.RandomState") -> np.ndarray:
    """Return the classes of each part as bool [P, C]."""
    if mode not in ("overlap", "disjoint"):
        raise LabelsetsError(f"give a mode (overlap or disjoint) or a preset ({' or '.join(load_presets())})")
    if part_count < 1:
        raise LabelsetsError(f"a split needs at least 1 part, not {part_count}")
    if part_count > len(dataset.classes):
        raise LabelsetsError(f"cannot make {part_count} parts from {len(dataset.classes)} classes; use fewer parts")
    validate_limit("label sets", part_count, "the split")
    counts = _count_instances(dataset)
    ranked = np.array(sorted(range(len(counts)), key=lambda label: (-counts[label], dataset.classes[label])))
    if mode == "disjoint":
        return _assign_disjoint_classes(ranked, counts, part_count)
    return _assign_overlapping_classes(ranked, part_count, rng)


def _assign_disjoint_classes(ranked: np.ndarray, instance_counts: np.ndarray, part_count: int) -> np.ndarray:
    """Assign the `ranked` classes round-robin from the last part down. A dominant class gets a part to itself."""
    class_masks = np.zeros((part_count, len(ranked)), bool)
    if part_count >= 3 and 4 * instance_counts[ranked[0]] > instance_counts.sum():
        class_masks[-1, ranked[0]] = True
        ranked, part_count = ranked[1:], part_count - 1
    class_masks[part_count - 1 - np.arange(len(ranked)) % part_count, ranked] = True
    return class_masks


def _assign_overlapping_classes(ranked: np.ndarray, part_count: int, rng: "np.random.RandomState") -> np.ndarray:
    """Assign the most frequent eighth of `ranked` to every part, 3/7 of the rest to two, and the others to one."""
    class_masks, common_count = np.zeros((part_count, len(ranked)), bool), max(1, len(ranked) // 8)
    class_masks[:, ranked[:common_count]] = True
    remaining = rng.permutation(ranked[common_count:])
    first_parts = np.arange(len(remaining)) % part_count  # round-robin, so that the parts are balanced for any seed
    class_masks[first_parts, remaining] = True
    if part_count > 1 and (shared_count := round(len(remaining) * 3 / 7)):
        second_parts = (first_parts[-shared_count:] + rng.randint(1, part_count, shared_count)) % part_count
        class_masks[second_parts, remaining[-shared_count:]] = True
    return class_masks


def _resolve_preset(dataset: Dataset, name: str, mode: str | None, part_count: int | None) -> tuple[str, np.ndarray]:
    """Return the mode of the preset `name`, and the classes of each part as bool [P, C]."""
    if (preset := load_presets().get(name)) is None:
        raise LabelsetsError(f"there is no preset '{name}'; choose {' or '.join(load_presets())}")
    index, class_lists = NameIndex(dataset.classes), preset["parts"]
    if mode not in (None, preset["mode"]) or part_count not in (None, len(class_lists)):
        raise LabelsetsError(f"the preset {name} is {preset['mode']} in {len(class_lists)} parts; omit mode and parts")
    if missing := format_truncated_list({c: None for names in class_lists for c in names if index.find(c) < 0}):
        raise LabelsetsError(f"the preset {name} has classes that are not in the dataset: {missing}")
    class_masks = np.array([np.isin(np.arange(len(dataset.classes)), index.match(names)) for names in class_lists])
    if excluded := dataset.get_class_names(~class_masks.any(axis=0)):
        log.warning("Classes in no part of %s, whose objects are lost: %s", name, format_truncated_list(excluded))
    return preset["mode"], class_masks


def _assign_images(dataset: Dataset, class_masks: np.ndarray, assign: str, rng: "np.random.RandomState") -> np.ndarray:
    """Sample each image's part from those that label one of its objects, or from all."""
    is_eligible = np.zeros((len(dataset), len(class_masks)), bool)
    if assign == "content":
        for index, mask in enumerate(class_masks):
            is_eligible[dataset.objects.image[mask[dataset.objects.label]], index] = True
    is_eligible[~is_eligible.any(axis=1)] = True
    choice = (rng.random_sample(len(dataset)) * is_eligible.sum(axis=1)).astype(int)
    return (is_eligible.cumsum(axis=1, dtype=np.int32) > choice[:, None]).argmax(axis=1)


def _make_part(dataset: Dataset, index: int, class_mask: np.ndarray, image_rows: np.ndarray | None = None) -> Dataset:
    """Restrict the objects and each image's C⁺ to `class_mask`."""
    part = dataset.select(image_rows, class_mask[dataset.objects.label])
    images = replace(part.images, label_set=np.zeros(len(part), np.int64))
    images = images.with_coverage(images.annotated & class_mask, images.incomplete & class_mask)
    return replace(part, images=images, label_sets=(LabelSet(f"part_{index}", dataset.get_class_names(class_mask)),))


def _make_validation_parts(val: Dataset, dataset: Dataset, class_masks: np.ndarray) -> tuple[Dataset, ...]:
    from .merge.concatenation import unify_classes

    labels = val.taxonomy.map_to(dataset.taxonomy).get_model_labels()  # in `dataset`, for each class of `val`
    unknown_names = format_truncated_list(val.get_class_names(labels < 0))
    if (labels < 0).all():
        raise LabelsetsError(f"the validation data has none of the classes being split; it has {unknown_names}")
    if (labels < 0).any():
        log.warning("Validation classes that the training data lacks are in no part: %s", unknown_names)
    # `val` is first so that it keeps its category ids, which results files refer to.
    val = unify_classes([val, dataset.select([])])[0]
    new_labels = NameIndex(dataset.classes).match(val.classes[len(labels) :])
    labels = np.append(labels, np.where(np.isin(new_labels, labels), -1, new_labels))
    return tuple(_make_part(val, index, mask[labels] & (labels >= 0)) for index, mask in enumerate(class_masks))


def _summarize_split(dataset: Dataset, train: tuple[Dataset, ...], val: tuple[Dataset, ...]) -> dict[str, Any]:
    def summarize_part(part: Dataset, file_name: str) -> dict[str, Any]:
        label_set, counts = part.label_sets[0], {"images": len(part), "instances": len(part.objects)}
        return {"file": file_name, "name": label_set.name, **counts, "classes": list(label_set.classes)}

    total_counts, kept_counts = _count_instances(dataset), np.sum([_count_instances(part) for part in train], axis=0)
    return {
        "original": {
            "sources": [source.name for source in dataset.sources],
            "images": len(dataset),
            "classes": len(dataset.classes),
            "instances": len(dataset.objects),
            "checksum": _compute_checksum(dataset),
        },
        "share_lost": float((total_counts - kept_counts).sum() / max(total_counts.sum(), 1)),
        "train": [summarize_part(part, f"train_{index}.json") for index, part in enumerate(train)],
        "val": [summarize_part(part, f"val_{index}.json") for index, part in enumerate(val)],
        "classes": {
            name: {"instances": total, "kept": kept, "lost": total - kept}
            for name, total, kept in zip(dataset.classes, total_counts.tolist(), kept_counts.tolist(), strict=True)
        },
    }
