"""A trained detector."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import overload

import numpy as np

from ...data.dataset import Dataset, DatasetLike, as_dataset
from ...data.detections import DEFAULT_MIN_SCORE, Detections, add_detections
from ...data.supervision import ensure_box_labels
from ...data.validation import repair_image_sizes, validate_geometry
from ...errors import LabelsetsError
from ...evaluation import Scores, ensure_no_model_labels, evaluate, write_results
from ...evaluation.matching import LVIS_LIMIT, count_max_objects, is_lvis, map_classes
from ...geometry.boxes import xywh_to_xyxy
from ...predictions import Prediction
from ...utils.parallel import map_parallel
from ...utils.paths import StrPath, atomic_output
from ..config import ModelConfig, raise_limits
from ..data.detection import DetectionDataset, ensure_image_files
from ..models.base import DetectionModel
from .inputs import ImageLike, load_inputs, make_output_stems
from .predictor import Predictor

logger = logging.getLogger(__name__)


class Detector(Predictor[DetectionModel]):
    """A detection run, from `Detector.load` or `train`."""

    task = "detection"

    @overload
    def predict(self, images: ImageLike, *, min_score: float = ...) -> Prediction: ...  # type: ignore[overload-overlap]
    @overload
    def predict(self, images: Iterable[ImageLike], *, min_score: float = ...) -> list[Prediction]: ...
    def predict(
        self, images: ImageLike | Iterable[ImageLike], *, min_score: float = DEFAULT_MIN_SCORE
    ) -> Prediction | list[Prediction]:
        """Detect the objects that score at least `min_score` in one image, or in each of several `images`.

        An image is a path, a PIL image or a uint8 RGB array [H, W, 3]. Raise LabelsetsError if one cannot be read.
        """
        return self._predict_images(
            images,
            lambda runner: _group_by_image(runner.dataset, runner.detect_objects(self.models, min_score=min_score)),
        )

    def predict_files(
        self,
        paths: Sequence[StrPath],
        output_path: StrPath,
        *,
        draw: bool = False,
        min_score: float | None = None,
        images: StrPath | None = None,
    ) -> Detections:
        """Write a COCO dataset for the images or directories at `paths`, or COCO results if they are a dataset.

        `output_path` is a `.json` file, in which case `draw` writes to a directory with its stem, or a directory for
        both. `images` is as for `load`. Raise LabelsetsError if an output exists or no input can be read.
        """
        output_path, is_file = Path(output_path), Path(output_path).suffix.lower() == ".json"
        with ExitStack() as stack:
            json_path = drawing_directory = stack.enter_context(atomic_output(output_path, is_directory=not is_file))
            if draw and is_file:
                drawing_directory = stack.enter_context(atomic_output(output_path.with_suffix(""), is_directory=True))
            json_path = json_path if is_file else json_path / "predictions.json"
            dataset, is_labeled = load_inputs(paths, self.classes, images)
            threshold = DEFAULT_MIN_SCORE if min_score is None else min_score
            if is_labeled:
                map_classes(dataset := repair_image_sizes(dataset), self.taxonomy)  # fail before the inference pass
                detections = self.detect(dataset, min_score=min_score or 0)
                write_results(detections, dataset, json_path)
            else:
                runner = self.create_runner(dataset, self.run.settings.model)
                detections = runner.detect_objects(self.models, min_score=threshold)
                add_detections(dataset, detections).save(json_path)
            if draw:
                _save_drawings(dataset, detections.select(detections.score >= threshold), drawing_directory)
        return detections

    def detect(
        self, dataset: DatasetLike, *, masks: bool = True, min_score: float = 0, max_detections: int = 0
    ) -> Detections:
        """Return the detections from `min_score` up in every image of `dataset`, with `masks` if the model has them.

        The limit per image is at least `max_detections`. Raise LabelsetsError if an image cannot be read.
        """
        dataset = repair_image_sizes(as_dataset(dataset, "val"))
        runner = self.create_runner(dataset, self.get_limits(dataset, max_detections))
        detections = runner.detect_objects(self.models, masks=masks, min_score=min_score)
        runner.loader.ensure_no_errors()
        return replace(detections, sources=self.run.sources)

    def evaluate(
        self, ground_truth: DatasetLike, *, max_detections: int | None = None, trust_model_labels: bool = False
    ) -> Scores:
        """Return box AP, and mask AP if both the model and `ground_truth` have masks.

        `max_detections`, `trust_model_labels` and the errors are those of `labelsets.evaluation.evaluate`.
        """
        dataset = as_dataset(ground_truth, "val")
        if not trust_model_labels:
            ensure_no_model_labels(dataset)
        ensure_box_labels(dataset, "box AP")
        map_classes(dataset := validate_geometry(dataset), self.taxonomy)  # fail before the inference pass
        masks = self.run.settings.with_masks and any(map(dataset.segmentation, range(len(dataset.objects))))
        detections = self.detect(dataset, masks=masks, max_detections=max_detections or 0)
        scores = evaluate(
            dataset, detections, label_sets=self.label_sets, max_detections=max_detections, trust_model_labels=True
        )
        count = int(self.find_training_images(dataset).sum())
        mask_scores = None if scores.segm is None else replace(scores.segm, training_images=count)
        return Scores(replace(scores.bbox, training_images=count), mask_scores)

    def inspect(self, dataset: DatasetLike) -> tuple[Detections, tuple[np.ndarray, np.ndarray]]:
        """Return the detections in `dataset`, and the rows and box features of its objects that are not crowds."""
        index = DetectionDataset(ensure_image_files(as_dataset(dataset, "val")), self.taxonomy)
        runner = self.create_runner(index, self.get_limits(index.source))
        detections, object_rows, features = runner.detect_with_features(self.models)
        runner.loader.ensure_no_errors()
        rows = index.get_source_rows()[object_rows]
        return replace(detections, sources=self.run.sources), (np.sort(rows), features[np.argsort(rows)])

    def get_limits(self, dataset: Dataset, min_detections: int = 0) -> ModelConfig:
        """Return proposal and detection limits that cover the densest image of `dataset`, and `min_detections`."""
        object_count = max(min_detections, count_max_objects(dataset), LVIS_LIMIT * is_lvis(dataset))
        return raise_limits(self.run.settings.model, object_count)


def _group_by_image(dataset: DetectionDataset, detections: Detections) -> list[Prediction]:
    """Split `detections`, which are sorted by image."""
    offsets = np.searchsorted(detections.image, np.arange(len(dataset) + 1)).tolist()
    return [
        Prediction(
            source=dataset.get_image_source(row),
            size=tuple(dataset.sizes[row].tolist()),
            boxes=xywh_to_xyxy(detections.box[start:end]),
            names=[detections.classes[label] for label in detections.label[start:end].tolist()],
            scores=detections.score[start:end],
            rles=None if detections.masks is None else detections.masks[start:end],
        )
        for row, (start, end) in enumerate(pairwise(offsets))
    ]


def _save_drawings(dataset: Dataset, detections: Detections, directory: Path) -> None:
    predictions = _group_by_image(DetectionDataset(dataset.select(object_rows=[])), detections)
    stems = make_output_stems(dataset)

    def save_drawing(row: int) -> None:
        try:
            predictions[row].draw().save(directory / f"{stems[row]}.jpg", quality=90)
        except LabelsetsError as error:
            logger.warning("Not drawn: %s", error)

    map_parallel(save_drawing, range(len(stems)), 16, "Drawing")
