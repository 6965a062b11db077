"""The `stats --report` page: the classes of each label set, the objects that a split lost, and sample images."""

from collections import defaultdict
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from ..data.dataset import Dataset, DatasetLike, as_dataset
from ..formats.split_manifest import MANIFEST_NAME, SplitRetention, read_manifest
from ..utils.paths import StrPath, ensure_new_output
from ..visualization.html import COLORS, write_page
from ..visualization.thumbnails import BoxOverlay, ThumbnailRenderer

MAX_LABEL_SETS = 24  # as columns; if there are more, the page shows those with the most images
MAX_SAMPLES = 12
MAX_BOXES = 40  # per sample
THUMBNAIL_SIZE = 400  # pixels


def stats_page(dataset: DatasetLike, path: StrPath, *, split: StrPath | None = None) -> None:
    """Write an overview of `dataset` to `path`. Raise LabelsetsError if `path` exists.

    If `split` is the split directory that `dataset` was loaded from, the page shows the objects that each class lost.
    """
    ensure_new_output(path)
    dataset = as_dataset(dataset)
    image_counts = np.bincount(dataset.images.label_set, minlength=len(dataset.label_sets))
    object_counts = np.bincount(dataset.images.label_set[dataset.objects.image], minlength=len(dataset.label_sets))
    shown = np.sort(np.argsort(-image_counts, kind="stable")[:MAX_LABEL_SETS]).tolist()
    membership = np.array([dataset.get_class_mask(dataset.label_sets[index].classes) for index in shown], int)
    instance_counts = np.bincount(dataset.objects.label, minlength=len(dataset.classes))
    annotated_counts = dataset.images.annotated.count_per_class()
    retention = read_manifest(Path(split), SplitRetention) if split and Path(split, MANIFEST_NAME).is_file() else None

    classes, groups = [], defaultdict(list)
    for label, name in enumerate(dataset.classes):
        kept, annotated = int(instance_counts[label]), int(annotated_counts[label])
        lost = retention.classes[name].lost if retention and name in retention.classes else 0
        classes.append({"name": name, "total": kept + lost, "kept": kept, "lost": lost, "annotated": annotated})
        groups[tuple(membership[:, label].tolist())].append(name)
    write_page(
        "overview.html",
        path,
        dataset=dataset,
        label_sets=[(dataset.label_sets[i], int(image_counts[i]), int(object_counts[i])) for i in shown],
        intersections=(membership @ membership.T).tolist(),
        groups=sorted(groups.items(), key=lambda group: (sum(group[0]), group[0]), reverse=True),
        classes=sorted(classes, key=lambda row: row["total"], reverse=True),
        missing_fraction=1 - annotated_counts.mean() / len(dataset) if annotated_counts.size and len(dataset) else None,
        lost_fraction=retention and retention.share_lost,
        samples=_select_samples(dataset, shown),
    )


def _select_samples(dataset: Dataset, label_sets: list[int]) -> list[dict[str, Any]]:
    """Render random images from the `label_sets` in round-robin order, those with objects first."""
    counts = np.bincount(dataset.objects.image, minlength=len(dataset))
    order = np.random.default_rng(0).permutation(len(counts))
    order = order[np.argsort(counts[order] == 0, kind="stable")]
    rounds = zip_longest(*(order[dataset.images.label_set[order] == i][:MAX_SAMPLES].tolist() for i in label_sets))
    renderer = ThumbnailRenderer(dataset, THUMBNAIL_SIZE)
    samples = (_render_sample(renderer, row) for row in chain.from_iterable(rounds) if row is not None)
    return list(islice(filter(None, samples), MAX_SAMPLES))


def _render_sample(renderer: ThumbnailRenderer, row: int) -> dict[str, Any] | None:
    dataset, objects, overlays = renderer.dataset, renderer.dataset.objects, []
    object_rows = np.flatnonzero(objects.image == row)
    colors = {label: COLORS[index % len(COLORS)] for index, label in enumerate(np.unique(objects.label[object_rows]))}
    # Only the first box of each class shows its name, so that names do not cover the image.
    names = {label: dataset.classes[label] for label in colors}
    for index in object_rows[np.isfinite(objects.box[object_rows]).all(axis=1)][:MAX_BOXES]:
        box, label = objects.box[index].tolist(), objects.label[index]
        overlays.append(BoxOverlay(box, colors[label], names.pop(label, ""), bool(objects.crowd[index])))
    if (thumbnail := renderer.render(row, overlays[::-1])) is None:
        return None
    annotated, incomplete = dataset.annotated([row])[0], dataset.incomplete([row])[0]
    is_present = np.isin(np.arange(len(dataset.classes)), objects.label[object_rows])
    return {
        "thumbnail": thumbnail,
        "label_set": dataset.label_sets[dataset.images.label_set[row]].name,
        "annotated": dataset.get_class_names(annotated & is_present) + dataset.get_class_names(annotated & ~is_present),
        "missing": dataset.get_class_names(incomplete) + dataset.get_class_names(~annotated & ~incomplete),
        "incomplete": dataset.get_class_names(incomplete),
    }
