"""Per-pixel targets from labels of any supervision level.

In addition to the shape letters of `batch`: h and w are the output height and width, and K counts candidates per box.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...data import supervision
from ...data.class_map import NO_OBJECT, UNKNOWN, render_class_map
from ...data.dataset import Dataset
from .batch import Batch
from .detection import Collator, DetectionDataset
from .sampler import BatchSpec

OUTPUT_STRIDE = 4  # input pixels per output pixel, along each axis


@dataclass(kw_only=True)
class SemanticBatch(Batch):
    labels: Tensor  # [B, h, w] C where there is no object, or only a box
    weights: Tensor  # [B, h, w] the loss weight of each output pixel; 0 where its label is unknown
    valid_mask: Tensor  # [B, h, w] false for padding
    present: Tensor  # [B, C] the classes that are known to be in the image
    is_densely_labeled: Tensor  # [B] every object has a box or a mask, so the remainder is background
    is_box_only: Tensor  # [B, G] the targets that have a box and no mask
    candidates: Tensor | None  # [B, G, K, S, S] masks within those boxes
    objectness: Tensor | None  # [B, h, w]


class SemanticDataset(DetectionDataset):
    def __init__(self, source: Dataset, point_weights: str) -> None:
        super().__init__(source)
        self.point_weights, self.source_rows_by_image = point_weights, source.objects.group_by_image(len(source))
        levels = supervision.get_object_levels(source)
        self.is_sparse = np.isin(levels, (supervision.POINTS, supervision.SQUIGGLES))
        is_tagged = supervision.get_image_levels(source, levels) < supervision.POINTS
        self.is_densely_labeled = ~(is_tagged & source.images.incomplete.any_per_row())
        self.is_densely_labeled[source.objects.image[self.is_sparse]] = False
        has_box_only = levels[self.get_source_rows()] == supervision.BOXES
        self.is_box_only = has_box_only & ~self.objects.crowd & self.is_densely_labeled[self.objects.image]

    def render_targets(self, row: int, width: int, height: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the class map [height, width] of image `row` at the output size, and weights that sum to 1."""
        object_rows = self.source_rows_by_image[row]
        is_sparse, scale = self.is_sparse[object_rows], np.array([width, height]) / self.sizes[row]
        x, y = (((np.arange(size) + 0.5) / scale[axis]).astype(int) for axis, size in enumerate((width, height)))
        labels = render_class_map(self.source, row, object_rows[~is_sparse], ignore_boxes=False)[np.ix_(y, x)]
        weights = (labels != UNKNOWN if self.is_densely_labeled[row] else labels >= 0).astype(np.float32)
        if not self.is_densely_labeled[row]:
            weights /= max(weights.sum(), 1)  # all masks together have the weight of one scribble pixel
            for label, points, weight in self._list_scribbles(row, object_rows[is_sparse]):
                x, y = rasterize_polyline(points * scale).clip(0, [width - 1, height - 1]).T
                labels[y, x], weights[y, x] = label, weight
        return labels, weights / (weights.sum() or 1)

    def _list_scribbles(self, row: int, object_rows: np.ndarray) -> list[tuple[int, np.ndarray, float]]:
        """Return the label, the points [P, 2] and the weight α of each point or scribble."""
        background = supervision.read_image_supervision(self.source, row).background_squiggles
        scribbles = [(NO_OBJECT, np.array(points), 1.0) for points in background if points]
        labels = self.source.objects.label[object_rows].tolist()
        for index, (object_row, label) in enumerate(zip(object_rows.tolist(), labels, strict=True)):
            annotation = supervision.read_sparse_annotation(self.source, object_row)
            weights = {"uniform": 1.0, "confidence": annotation.confidence, "order": 0.5 ** labels[:index].count(label)}
            points = np.array(annotation.squiggle or annotation.point, ndmin=2)
            scribbles.append((label, points, weights[self.point_weights]))
        return scribbles


@dataclass(frozen=True)
class SemanticCollator(Collator):
    dataset: SemanticDataset
    candidates: np.ndarray | None = None  # [objects, K, S, S / 8] packed bits
    objectness: np.ndarray | None = None  # [images, S, S] uint8, spanning the image

    def __getitem__(self, spec: BatchSpec) -> SemanticBatch:
        batch, dataset, background = super().__getitem__(spec), self.dataset, len(self.dataset.classes)
        shape = len(spec.rows), spec.padded_size[1] // OUTPUT_STRIDE, spec.padded_size[0] // OUTPUT_STRIDE
        labels, valid_mask = torch.full(shape, background), torch.zeros(shape, dtype=torch.bool)
        weights, objectness, candidates = torch.zeros(shape), torch.zeros(shape), None
        present, is_box_only = dataset.source.incomplete(spec.rows), np.zeros(batch.targets.roles.shape, bool)
        if self.candidates is not None:
            candidate_count, size = self.candidates.shape[1:3]
            candidates = torch.zeros(*is_box_only.shape, candidate_count, size, size, dtype=torch.uint8)

        def flip_array(index: int, plane: np.ndarray) -> Tensor:
            return batch.transform.flip_plane(index, torch.from_numpy(plane))

        for index in np.flatnonzero(batch.is_readable.numpy()).tolist():
            width, height = np.maximum(np.round(spec.sizes[index] / OUTPUT_STRIDE), 1).astype(int).tolist()
            row, region = spec.rows[index], np.s_[index, :height, :width]
            class_map, pixel_weights = dataset.render_targets(row, width, height)
            labels[region] = flip_array(index, np.where(class_map < 0, background, class_map))
            weights[region], valid_mask[region] = flip_array(index, pixel_weights), True
            present[index, dataset.source.objects.label[dataset.source_rows_by_image[row]]] = True
            start, end = dataset.offsets[row : row + 2]
            is_box_only[index, : end - start] = dataset.is_box_only[start:end]
            if candidates is not None and self.candidates is not None:
                candidates[index, : end - start] = flip_array(index, np.unpackbits(self.candidates[start:end], axis=-1))
            if self.objectness is not None:
                prior = Image.fromarray(self.objectness[row]).resize((width, height), Image.Resampling.BILINEAR)
                objectness[region] = flip_array(index, np.asarray(prior) / 255)
        return SemanticBatch(
            **vars(batch),
            labels=labels,
            weights=weights,
            valid_mask=valid_mask,
            present=torch.from_numpy(present),
            is_densely_labeled=torch.from_numpy(dataset.is_densely_labeled[spec.rows]),
            is_box_only=torch.from_numpy(is_box_only),
            candidates=candidates,
            objectness=None if self.objectness is None else objectness,
        )


def rasterize_polyline(points: np.ndarray) -> np.ndarray:
    """Return the x and y of the pixels that a line through `points` [P, 2] crosses."""
    points = points.clip(-1e4, 1e4)
    segments = [np.linspace(start, end, 2 * int(np.abs(end - start).max()) + 2) for start, end in pairwise(points)]
    return np.concatenate([points, *segments]).astype(int)
