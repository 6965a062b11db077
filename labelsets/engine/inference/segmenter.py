"""A trained semantic segmentation model."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import overload

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.dataset import DatasetLike, as_dataset
from ...data.validation import repair_image_sizes, validate_geometry
from ...errors import LabelsetsError
from ...evaluation import ensure_no_model_labels
from ...evaluation.mean_iou import MeanIouEvaluator, SemanticScores
from ...predictions import Segmentation
from ...utils.paths import StrPath, atomic_output
from ..data.batch import Batch
from ..data.detection import Collator, DetectionDataset
from ..data.sampler import TestTimeAugmentation, make_inference_specs
from ..models.base import Model
from ..models.ops.crf import apply_crf
from .inputs import ImageLike, load_inputs, make_output_stems
from .predictor import Predictor
from .runner import InferenceRunner

EXTRA_VIEWS = (TestTimeAugmentation(0.8), TestTimeAugmentation(1.2))  # as in BoxSup+


class Segmenter(Predictor[Model]):
    """A semantic run, from `Segmenter.load` or `train`. `multi_scale` averages three scales; `crf` refines edges."""

    task = "semantic"

    @overload
    def predict(self, images: ImageLike, *, multi_scale: bool = ..., crf: bool = ...) -> Segmentation: ...  # type: ignore[overload-overlap]
    @overload
    def predict(
        self, images: Iterable[ImageLike], *, multi_scale: bool = ..., crf: bool = ...
    ) -> list[Segmentation]: ...
    def predict(
        self, images: ImageLike | Iterable[ImageLike], *, multi_scale: bool = False, crf: bool = False
    ) -> Segmentation | list[Segmentation]:
        """Classify each pixel of one image, or of each of several `images`.

        An image is a path, a PIL image or a uint8 RGB array [H, W, 3]. Raise LabelsetsError if one cannot be read.
        """

        def segment_images(runner: InferenceRunner) -> list[Segmentation]:
            return self._map_images(runner, partial(_build_segmentation, runner.dataset), multi_scale, crf)

        return self._predict_images(images, segment_images)

    def predict_files(
        self,
        paths: Sequence[StrPath],
        output_directory: StrPath,
        *,
        draw: bool = False,
        images: StrPath | None = None,
        multi_scale: bool = False,
        crf: bool = False,
    ) -> int:
        """Write a palette PNG per image at `paths`, `classes.json`, and overlays if `draw`. Return the image count.

        `images` is as for `load`. Raise LabelsetsError if `output_directory` is not empty or no input can be read.
        """
        if Path(output_directory).suffix.lower() == ".json":
            raise LabelsetsError(f"a semantic run writes a directory of PNG files, not {output_directory}")
        with atomic_output(output_directory, is_directory=True) as directory:
            runner = self.create_runner(repair_image_sizes(load_inputs(paths, self.classes, images)[0]))
            stems = make_output_stems(runner.dataset.source)

            def save_segmentation(row: int, labels: np.ndarray) -> None:
                segmentation = _build_segmentation(runner.dataset, row, labels)
                segmentation.save(directory / f"{stems[row]}.png")
                if draw:
                    segmentation.draw().save(directory / "overlays" / f"{stems[row]}.jpg", quality=90)

            if draw:
                (directory / "overlays").mkdir()
            legend = json.dumps(["background", *self.classes], ensure_ascii=False, indent=2)
            (directory / "classes.json").write_text(legend + "\n", "utf-8")
            return len(self._map_images(runner, save_segmentation, multi_scale, crf))

    def evaluate(
        self,
        ground_truth: DatasetLike,
        *,
        bands: Sequence[int] = (),
        multi_scale: bool = False,
        crf: bool = False,
        trust_model_labels: bool = False,
    ) -> SemanticScores:
        """Return the mIoU on the images of `ground_truth` that have masks, also within `bands` pixels of a boundary.

        Raise LabelsetsError if it has no masks or an unreadable image, or model labels without `trust_model_labels`.
        """
        dataset = as_dataset(ground_truth, "val")
        if not trust_model_labels:
            ensure_no_model_labels(dataset)
        metric = MeanIouEvaluator(dataset := validate_geometry(dataset), self.taxonomy, bands)
        runner = self.create_runner(dataset := dataset.select(metric.rows))
        counts = self._map_images(runner, lambda row, y: metric.count_pixels(metric.rows[row], y), multi_scale, crf)
        runner.loader.ensure_no_errors()
        scores = metric.compute_scores(sum(counts, metric.zero_counts))
        return replace(scores, training_images=int(self.find_training_images(dataset).sum()))

    def _map_images[R](
        self, runner: InferenceRunner, function: Callable[[int, np.ndarray], R], multi_scale: bool, crf: bool
    ) -> list[R]:
        """Call `function` with each readable image's row and labels [H, W], in which the background is -1."""
        collator, sizes = Collator(runner.dataset), runner.dataset.sizes

        def process_batch(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
            rows, is_readable = batch.rows.cpu().numpy(), batch.is_readable.cpu().numpy()
            views, results = [self._compute_probabilities([batch])], np.empty(len(rows), object)
            for view in EXTRA_VIEWS if multi_scale else ():
                specs = make_inference_specs(rows, sizes, runner.input_config, view, 2**62)
                views.append(self._compute_probabilities(collator[spec].to(batch.images.device) for spec in specs))
            for index in np.flatnonzero(is_readable):
                row, (width, height) = int(rows[index]), batch.transform.sizes[index].int().tolist()
                planes, *others = (by_row[row] for by_row in views)
                if others:
                    planes = torch.stack([planes, *(_resize_planes(other, planes.shape[1:]) for other in others)]).mean(
                        0
                    )
                image = batch.images[index, :height, :width] if crf else None
                results[index] = function(row, _decode_labels(planes, image, sizes[row, ::-1].tolist()))
            return rows[is_readable], results[is_readable]

        empty = np.zeros(0, np.int64), np.empty(0, object)
        rows, results = runner.map_batches(process_batch, empty, self.models, "Segmenting")
        return results[np.argsort(rows)].tolist()

    def _compute_probabilities(self, batches: Iterable[Batch]) -> dict[int, Tensor]:
        """Return the unpadded probabilities [C + 1, h, w] by image row."""
        by_row = {}
        for batch in batches:
            probabilities = self.models[0](batch.images).softmax(1)
            sizes = (batch.transform.sizes * probabilities.shape[2] / batch.images.shape[1]).round().clamp(min=1).int()
            for row, planes, (width, height) in zip(batch.rows.tolist(), probabilities, sizes.tolist(), strict=True):
                by_row[row] = planes[:, :height, :width]
        return by_row


def _build_segmentation(dataset: DetectionDataset, row: int, labels: np.ndarray) -> Segmentation:
    dtype = np.uint8 if len(dataset.classes) < 255 else np.uint16
    return Segmentation(dataset.get_image_source(row), (labels + 1).astype(dtype), dataset.classes)


def _decode_labels(probabilities: Tensor, image: Tensor | None, size: Sequence[int]) -> np.ndarray:
    """Return the most probable class at each pixel of the original `size`, after a CRF on `image` if it is given."""
    # Only classes that are the argmax somewhere are upsampled, one at a time, so memory does not grow with the classes.
    background, candidates = len(probabilities) - 1, probabilities.argmax(0).unique()
    probabilities = probabilities[candidates]
    if image is not None:
        probabilities = apply_crf(_resize_planes(probabilities, image.shape[:2]), image)
    maximum, labels = probabilities.new_full(size, -1), probabilities.new_zeros(size, dtype=torch.int32)
    for label, plane in zip(candidates.tolist(), probabilities, strict=True):
        plane = _resize_planes(plane[None].contiguous(), size)[0]
        labels.masked_fill_(plane > maximum, -1 if label == background else label)
        maximum = torch.maximum(maximum, plane)
    return labels.cpu().numpy()


def _resize_planes(planes: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(planes[None], tuple(size), mode="bilinear")[0]
