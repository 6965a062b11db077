"""The `analyze` page: the thesis' error analysis (5.3.2), for one or two runs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..data.dataset import Dataset, DatasetLike, as_dataset
from ..data.detections import Detections
from ..data.validation import validate_geometry
from ..errors import LabelsetsError
from ..evaluation import ensure_no_model_labels, error_analysis, evaluate
from ..evaluation.error_analysis import ErrorAnalysis, analyze_errors
from ..utils.names import make_unique_name
from ..utils.paths import StrPath, ensure_new_output
from ..utils.progress import show_status
from ..visualization.charts import layout_scatter_plot
from ..visualization.html import COLORS, write_page
from ..visualization.thumbnails import BoxOverlay, Thumbnail, ThumbnailRenderer
from .features import compute_random_match_rate, find_neighbors, project_features, sample_rows

MAX_EXAMPLES = 8
THUMBNAIL_SIZE = 160  # pixels
MAIN_COLOR, GT_COLOR, MISMATCH_COLOR = "#ffb000", "#00d26a", "#ff4d4d"  # the first marks a detection or a query
ERROR_TYPES = {
    error_analysis.CORRECT: ("Correct", "The correct class, at IoU 0.5 or more"),
    error_analysis.WRONG_CLASS: ("Wrong class", "On an object of another class, at IoU 0.5 or more"),
    error_analysis.LOCALIZATION_ERROR: ("Localization error", "The correct class, at IoU 0.1 to 0.5"),
    error_analysis.DUPLICATE: ("Duplicate", "On an object that a detection with a higher score matched"),
    error_analysis.BACKGROUND: ("Background", "On no labeled object; check for unlabeled objects"),
    error_analysis.NOT_EVALUABLE: ("Not evaluable", "Its class is in the image's C⁻, so it may be correct"),
}
MISSED = ("Missed", "An object with no correct detection")

type Example = tuple[Thumbnail | None, str]  # with its caption


@dataclass(frozen=True, repr=False)
class RunOutput:
    """One detector's output on a dataset."""

    name: str
    detections: Detections
    features: tuple[np.ndarray, np.ndarray] | None = None  # object rows, and their features [M, D]
    label_sets: Mapping[str, Sequence[str]] | None = None

    def __repr__(self) -> str:
        return f"<RunOutput: {self.name!r}, {len(self.detections)} detections>"


def analyze(
    runs: StrPath | Sequence[StrPath],
    dataset: DatasetLike,
    path: StrPath,
    *,
    min_score: float | None = None,
    umap: bool = True,
    trust_model_labels: bool = False,
) -> None:
    """Run the detectors in `runs`, one or two run directories, on `dataset`. The rest is as for `analysis_page`."""
    from ..engine import Detector

    directories = [Path(run) for run in ([runs] if isinstance(runs, str | PathLike) else runs)]
    dataset = _validate_arguments(len(directories), dataset, path, trust_model_labels)
    detectors = [Detector.load(directory) for directory in directories]
    dataset = validate_geometry(dataset)
    for detector in detectors:
        detector.warn_of_training_images(dataset)
    names = [directory.resolve().name for directory in directories]
    pairs = zip(names if len(set(names)) == len(names) else map(str, directories), detectors, strict=True)
    outputs = [RunOutput(name, *detector.inspect(dataset), detector.label_sets) for name, detector in pairs]
    analysis_page(dataset, outputs, path, min_score=min_score, umap=umap, trust_model_labels=trust_model_labels)


@show_status("Rendering the page")
def analysis_page(
    dataset: DatasetLike,
    runs: Sequence[RunOutput],
    path: StrPath,
    *,
    min_score: float | None = None,
    umap: bool = True,
    trust_model_labels: bool = False,
) -> None:
    """Write the error analysis of one or two `runs` on the ground truth `dataset` to `path`.

    `min_score` defaults to each run's score with the best F1. Without `umap`, features are projected by PCA. Raise
    LabelsetsError if `path` exists, or `dataset` has no objects or, without `trust_model_labels`, model-labeled ones.
    """
    dataset = _validate_arguments(len(runs), dataset, path, trust_model_labels)
    renderer = ThumbnailRenderer(dataset, THUMBNAIL_SIZE)
    summaries: list[dict[str, Any]] = []
    for run in runs:
        name = make_unique_name(run.name, [summary["name"] for summary in summaries])
        scores = evaluate(dataset, run.detections, label_sets=run.label_sets, trust_model_labels=True)
        errors = analyze_errors(dataset, run.detections, min_score=min_score)
        summary = {"name": name, "scores": scores, **_summarize_errors(errors, renderer)}
        summaries.append(summary | {"features": _summarize_features(run, errors, renderer, umap)})
    counts = {name: count for summary in summaries for name, count in summary["scores"].bbox.instances.items() if count}
    counts = dict(Counter(counts).most_common())
    chart = layout_scatter_plot(counts, [summary["scores"].bbox.per_class for summary in summaries])
    write_page("analysis.html", path, dataset=dataset, runs=summaries, counts=counts, chart=chart)


def _validate_arguments(run_count: int, dataset: DatasetLike, path: StrPath, trust_model_labels: bool) -> Dataset:
    if run_count not in (1, 2):
        raise LabelsetsError(f"analyze takes one run, or two to compare, not {run_count}")
    dataset = as_dataset(dataset, role="val")
    if (dataset.objects.crowd | ~np.isfinite(dataset.objects.box).all(axis=1)).all():
        raise LabelsetsError("the dataset has no labeled objects, so there are no errors to analyze")
    ensure_new_output(path)
    if not trust_model_labels:
        ensure_no_model_labels(dataset)
    return dataset


def _summarize_errors(errors: ErrorAnalysis, renderer: ThumbnailRenderer) -> dict[str, Any]:
    classes, labels, gt_labels = errors.detections.classes, errors.detections.label, errors.gt_labels
    groups = [*(labels[errors.error_type == error_type] for error_type in ERROR_TYPES), gt_labels[errors.missed_rows]]
    table = np.stack([np.bincount(group, minlength=len(classes)) for group in groups], axis=1)
    examples = [_render_false_positives(errors, error_type, renderer) for error_type in ERROR_TYPES]
    rows = errors.missed_rows[sample_rows(len(errors.missed_rows), MAX_EXAMPLES)]
    examples.append([(renderer.crop_object(row, GT_COLOR, is_dashed=True), classes[gt_labels[row]]) for row in rows])
    columns = [*ERROR_TYPES.values(), MISSED], table.sum(axis=0).tolist(), examples
    is_confused = errors.error_type == error_analysis.WRONG_CLASS
    pairs = Counter(zip(gt_labels[errors.gt_rows[is_confused]], labels[is_confused], strict=True))
    return {
        "min_score": errors.min_score,
        "errors": [
            {"name": name, "meaning": meaning, "count": count, "examples": [pair for pair in rendered if pair[0]]}
            for (name, meaning), count, rendered in zip(*columns, strict=True)
        ],
        "by_class": dict(zip(classes, table.tolist(), strict=True)),
        "confusions": [(classes[gt], classes[label], count) for (gt, label), count in pairs.most_common(MAX_EXAMPLES)],
    }


def _render_false_positives(errors: ErrorAnalysis, error_type: int, renderer: ThumbnailRenderer) -> list[Example]:
    """Render the highest-scoring detections of `error_type`, at most one per image."""
    if error_type == error_analysis.CORRECT:
        return []
    detections, gt_boxes, examples = errors.detections, renderer.dataset.objects.box, []
    rows = np.flatnonzero(errors.error_type == error_type)
    rows = rows[np.argsort(-detections.score[rows], kind="stable")]
    for row in rows[_select_distinct(detections.image[rows])]:
        box, gt_row = detections.box[row].tolist(), errors.gt_rows[row]
        overlays = [BoxOverlay(gt_boxes[gt_row].tolist(), GT_COLOR, is_dashed=True)] if gt_row >= 0 else []
        caption = f"{detections.classes[detections.label[row]]} {detections.score[row]:.2f}"
        if error_type == error_analysis.WRONG_CLASS:
            caption += f", is {detections.classes[errors.gt_labels[gt_row]]}"
        examples.append(
            (renderer.render(detections.image[row], [*overlays, BoxOverlay(box, MAIN_COLOR)], box), caption)
        )
    return examples


def _summarize_features(
    run: RunOutput, errors: ErrorAnalysis, renderer: ThumbnailRenderer, umap: bool
) -> dict[str, Any] | None:
    if run.features is None:
        return None
    rows, features = run.features
    is_valid = ~renderer.dataset.objects.crowd[rows] & np.isfinite(features).all(axis=1)
    if is_valid.sum() < 2:
        return None
    rows, features = rows[is_valid], features[is_valid].astype(np.float32, copy=False)
    classes, labels = errors.detections.classes, errors.gt_labels[rows]
    queries, neighbors = find_neighbors(features)
    is_same_class = labels[neighbors] == labels[queries, None]
    query_counts, match_counts = np.bincount(labels[queries]), np.bincount(labels[queries], is_same_class[:, 0])

    gallery = []  # each row is a random query, of a class that no other row has, and its neighbors
    for index in _select_distinct(labels[queries]):
        colors = [MAIN_COLOR, *(GT_COLOR if is_same else MISMATCH_COLOR for is_same in is_same_class[index])]
        members = zip([queries[index], *neighbors[index]], colors, strict=True)
        gallery.append([(renderer.crop_object(rows[i], color), classes[labels[i]]) for i, color in members])

    sampled, points, method = project_features(features, umap)
    frequent_labels = [label for label, _ in Counter(labels.tolist()).most_common(len(COLORS))]
    return {
        "object_count": len(rows),
        "query_count": len(queries),
        "same_class": is_same_class.mean(axis=0).tolist(),
        "no_match": float((~is_same_class.any(axis=1)).mean()),
        "random_match": compute_random_match_rate(labels),
        "by_class": {classes[i]: match_counts[i] / query_counts[i] for i in np.flatnonzero(query_counts)},
        "gallery": [examples for examples in gallery if all(thumbnail for thumbnail, _ in examples)],
        "method": method,
        "point_count": len(sampled),
        "groups": {classes[label]: points[labels[sampled] == label].tolist() for label in frequent_labels},
        "others": points[~np.isin(labels[sampled], frequent_labels)].tolist(),
    }


def _select_distinct(keys: np.ndarray) -> np.ndarray:
    """Return the ascending indices at which a key first occurs, up to `MAX_EXAMPLES`."""
    return np.sort(np.unique(keys, return_index=True)[1])[:MAX_EXAMPLES]
