"""Inference passes over a dataset. The batches are sharded by rank, and every rank receives the full result."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn

from ...data.detections import DEFAULT_MIN_SCORE, Detections
from ...geometry.boxes import xyxy_to_xywh
from ...utils.progress import show_progress
from ..config import MAX_DETECTIONS, InputConfig, ModelConfig
from ..data.batch import OBJECT, Batch
from ..data.detection import Collator, DetectionDataset
from ..data.loader import BatchLoader
from ..data.sampler import NO_AUGMENTATION, TestTimeAugmentation, make_inference_specs
from ..models.base import BatchedDetections, DetectionModel, merge_detections
from ..models.conv_fusion import cache_packed_weights
from ..models.ops.mask_paste import paste_masks
from ..runtime import distributed

MAX_BATCH_PIXELS = {"cuda": 2**23, "cpu": 2**19}  # enough to saturate a GPU, and few enough for a CPU's caches
NO_DETECTIONS = (np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros((0, 4)), np.zeros(0), np.zeros(0, object))

type Columns = tuple[np.ndarray, ...]
type Features = dict[DetectionModel, Any]  # the result of each model's `extract_features`


@dataclass(frozen=True)
class InferenceRunner:
    dataset: DetectionDataset
    input_config: InputConfig
    loader: BatchLoader
    # The initial limits, which double for an image that nearly reaches them. None fixes them at the model's.
    limits: ModelConfig | None = None
    truncated_rows: set[int] = field(default_factory=set)  # the images that nearly reach limits that cannot rise

    def detect_objects(
        self,
        models: Sequence[DetectionModel],
        view: TestTimeAugmentation = NO_AUGMENTATION,
        masks: bool = True,
        min_score: float = 0,
    ) -> Detections:
        """Return the merged detections of `models` in original pixels, sorted by image and descending score."""
        masks = masks and models[0].has_mask_head

        def process_batch(batch: Batch) -> Columns:
            return self._detect_batch(batch, {m: m.extract_features(batch.images) for m in models}, masks, min_score)

        return self._to_detections(
            self.map_batches(process_batch, NO_DETECTIONS, models, "Detecting", view=view), masks
        )

    def extract_object_features(self, model: DetectionModel, view: TestTimeAugmentation = NO_AUGMENTATION) -> Columns:
        """Algorithm 2: return the rows in `dataset.objects` of all objects but crowds, and their box features."""

        def process_batch(batch: Batch) -> Columns:
            return self._extract_batch_features(batch, {model: model.extract_features(batch.images)})

        rows = np.unique(self.dataset.objects.image[~self.dataset.objects.crowd])
        return self.map_batches(process_batch, _get_empty_features([model]), [model], "Extracting features", rows, view)

    def detect_with_features(self, models: Sequence[DetectionModel]) -> tuple[Detections, np.ndarray, np.ndarray]:
        """Do `detect_objects` and `extract_object_features` in one pass. The models' features are concatenated."""
        masks, empty = models[0].has_mask_head, NO_DETECTIONS + _get_empty_features(models)

        def process_batch(batch: Batch) -> Columns:
            features = {model: model.extract_features(batch.images) for model in models}
            return self._detect_batch(batch, features, masks, 0) + self._extract_batch_features(batch, features)

        *columns, object_rows, features = self.map_batches(process_batch, empty, models, "Detecting")
        return self._to_detections(columns, masks), object_rows, features

    def _detect_batch(self, batch: Batch, features: Features, masks: bool, min_score: float) -> Columns:
        limits, is_pending, chunks = self.limits or next(iter(features)).config, batch.is_readable, []
        while True:
            arguments = batch.transform.sizes, limits, min(min_score, DEFAULT_MIN_SCORE), masks
            detections = merge_detections([m.predict(features[m], *arguments) for m in features], limits.max_detections)
            # An object uses several proposals, and some detections are false positives.
            capacity = min(limits.test_proposals / 4, 0.75 * limits.max_detections)
            confident_counts = (detections.scores >= DEFAULT_MIN_SCORE).sum(1)
            is_saturated = is_pending & (confident_counts > capacity) & (self.limits is not None)
            if not limits.adaptive_limits or limits.max_detections >= MAX_DETECTIONS:
                self.truncated_rows.update(batch.rows[is_saturated].tolist())
                is_saturated = torch.zeros_like(is_pending)
            is_selected = (detections.scores >= min_score) & (is_pending & ~is_saturated)[:, None]
            chunks.append(self._to_columns(batch, detections, is_selected & (detections.scores > 0)))
            if not is_saturated.any():
                return _concatenate_columns(chunks)
            is_pending = is_saturated
            limits = replace(limits, test_proposals=2 * limits.test_proposals, max_detections=2 * limits.max_detections)

    def _to_columns(self, batch: Batch, detections: BatchedDetections, is_selected: torch.Tensor) -> Columns:
        boxes, rles = batch.transform.invert_boxes(detections.boxes), []
        columns = (batch.rows[:, None].expand_as(is_selected), detections.labels, boxes, detections.scores)
        image_rows, *others = (column[is_selected].cpu().numpy() for column in columns)
        if detections.masks is not None:
            masks = batch.transform.flip_plane(0, detections.masks[is_selected])  # one view applies to the batch
            rles = paste_masks(masks, boxes[is_selected], self.dataset.sizes[image_rows])
        return image_rows, *others, np.array(rles, object)

    def _to_detections(self, columns: Sequence[np.ndarray], has_masks: bool) -> Detections:
        image, label, boxes_xyxy, score, rles = columns
        box, masks = xyxy_to_xywh(boxes_xyxy), rles.tolist() if has_masks else None
        detections = Detections(
            classes=self.dataset.classes, image=image, label=label, box=box, score=score, masks=masks
        )
        return detections.select(np.lexsort((-score, image)))

    def _extract_batch_features(self, batch: Batch, features: Features) -> Columns:
        per_model = [model.extract_box_features(features[model], batch.targets.boxes) for model in features]
        is_object = batch.targets.roles == OBJECT
        batch_indices, target_indices = is_object.nonzero().cpu().numpy().T
        object_rows = self.dataset.offsets[batch.rows.cpu().numpy()[batch_indices]] + target_indices
        return object_rows, torch.cat(per_model, -1)[is_object].cpu().numpy()

    @torch.no_grad()
    def map_batches(
        self,
        function: Callable[[Batch], Columns],
        empty: Columns,
        modules: Sequence[nn.Module],
        description: str,
        rows: np.ndarray | None = None,
        view: TestTimeAugmentation = NO_AUGMENTATION,
    ) -> Columns:
        """Concatenate `empty` and the results of `function`, in an order that is independent of the world size."""
        rows, config = np.arange(len(self.dataset)) if rows is None else rows, self.loader.device_config
        specs = make_inference_specs(
            rows, self.dataset.sizes, self.input_config, view, MAX_BATCH_PIXELS[config.device.type]
        )
        local_specs, local_chunks = distributed.shard_by_rank(specs), []
        # After a fork, this process copies each page that it writes. With few cores, that costs more than loading.
        use_workers = len(local_specs) > 4 and (config.device.type != "cpu" or config.worker_count > 1)
        with ExitStack() as stack:
            for module in modules:
                stack.callback(module.train, module.training)
                stack.enter_context(cache_packed_weights(module.eval()))
            stack.enter_context(config.autocast())  # entered once, so that the weights are cast once
            advance = stack.enter_context(show_progress(description, sum(len(spec.rows) for spec in local_specs)))
            for batch in self.loader.iter_batches(Collator(self.dataset), local_specs, use_workers):
                local_chunks.append(function(batch))
                advance(len(batch.rows))
        return _concatenate_columns([empty, *chain.from_iterable(distributed.gather_objects(local_chunks))])


def _concatenate_columns(chunks: Sequence[Columns]) -> Columns:
    return tuple(np.concatenate(column) for column in zip(*chunks, strict=True))


def _get_empty_features(models: Sequence[DetectionModel]) -> Columns:
    return np.zeros(0, np.int64), np.zeros((0, sum(model.config.hidden for model in models)), np.float32)
