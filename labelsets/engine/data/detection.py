"""An immutable index of a dataset's images and boxes, and the collator that turns it into batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...data.dataset import Dataset
from ...data.detections import align_dataset
from ...data.taxonomy import Taxonomy
from ...errors import LabelsetsError
from ...geometry.boxes import xywh_to_xyxy
from ...geometry.masks import crop_mask_to_box
from ...images.io import read_image
from .batch import IGNORE, OBJECT, Batch, Targets
from .sampler import BatchSpec
from .transforms import Transform

PADDING_COLOR = (124, 116, 104)


class DetectionDataset:
    """Flat arrays in a model's classes, which forked workers share. Each image's objects are contiguous."""

    def __init__(
        self, source: Dataset, taxonomy: Taxonomy | None = None, images: Sequence[Image.Image | None] | None = None
    ) -> None:
        """`taxonomy` is the model's, by default the classes of `source`. `images` substitute for the image files."""
        self.taxonomy = taxonomy or Taxonomy(source.classes)
        self.source, self.classes, self._images = source, self.taxonomy.classes, images
        self.sizes = source.images.sizes.astype(np.int64)
        self.label_sets = np.unique(source.images.label_set, return_inverse=True)[1]  # numbered among those in use
        self.aligned = align_dataset(source, self.taxonomy)
        self.objects = self.aligned.objects
        self.boxes = xywh_to_xyxy(self.objects.box).astype(np.float32)
        self.labels = np.where(self.objects.label < len(self.classes), self.objects.label, -1)
        self.offsets = np.searchsorted(self.objects.image, np.arange(len(source) + 1))

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def has_masks(self) -> np.ndarray:
        """Whether each image has a mask on an object that is not a crowd."""
        return np.array([any(map(self.get_segmentation, self.get_object_rows(row))) for row in range(len(self))], bool)

    def get_object_rows(self, image_row: int) -> range:
        return range(self.offsets[image_row], self.offsets[image_row + 1])

    def get_source_rows(self) -> np.ndarray:
        """Return the row in `source.objects` of each of `objects`."""
        order = np.argsort(self.source.objects.id)
        return order[np.searchsorted(self.source.objects.id, self.objects.id, sorter=order)]

    def get_segmentation(self, object_row: int) -> list | dict | None:
        return None if self.objects.crowd[object_row] else self.aligned.segmentation(object_row)

    def get_annotated(self, rows: np.ndarray | None = None) -> np.ndarray:
        """Return C⁺ [len(rows), C] in the model's classes."""
        return self.aligned.annotated(rows)[:, : len(self.classes)]

    def get_image_source(self, row: int) -> Image.Image | Path:
        return (self._images and self._images[row]) or self.source.image_path(row)

    def read_image(self, row: int) -> Image.Image:
        image = self.get_image_source(row)
        return image if isinstance(image, Image.Image) else read_image(image, tuple(self.sizes[row].tolist()))


@dataclass(frozen=True)
class Collator(torch.utils.data.Dataset[Batch]):
    """Decodes and transforms the images and targets of a `BatchSpec`."""

    dataset: DetectionDataset
    mask_size: int = 0  # the resolution S of the mask targets; 0 omits them
    head_per_label_set: bool = False
    fixed_shapes: bool = False  # pad G to a power of two, so that a GPU sees few shapes

    def __getitem__(self, spec: BatchSpec) -> Batch:
        dataset, rows = self.dataset, spec.rows
        transform = Transform.from_sizes(dataset.sizes[rows], spec.sizes, spec.is_flipped)
        images = np.empty((len(rows), *spec.padded_size[::-1], 3), np.uint8)
        images[:] = np.tile(np.array(PADDING_COLOR, np.uint8), (spec.padded_size[0], 1))
        errors = {}
        for index, row in enumerate(rows.tolist()):
            try:
                image = transform.apply_to_image(index, dataset.read_image(row))
                images[index, : image.height, : image.width] = np.asarray(image)
            except LabelsetsError as error:
                errors[index] = str(error)
        batch = Batch(
            images=torch.from_numpy(images),
            rows=torch.tensor(rows),
            transform=transform,
            seeds=torch.tensor(spec.seeds),
            is_readable=torch.tensor([index not in errors for index in range(len(rows))]),
            annotated=torch.tensor(dataset.get_annotated(rows)),
            heads=torch.tensor(dataset.label_sets[rows] * self.head_per_label_set),
            targets=self._collate_targets(rows, transform),
            errors=tuple((int(rows[index]), message) for index, message in errors.items()),
        )
        for index in errors:  # an unreadable image is one ignore region, so it contributes no loss
            batch.targets.roles[index] = IGNORE
            batch.targets.boxes[index] = torch.tensor([-1e4, -1e4, 1e5, 1e5])
        if self.mask_size:
            batch.masks, batch.has_mask = self._collate_masks(rows, transform, batch.targets.roles.shape[1])
            global_rows = rows if spec.global_rows is None else spec.global_rows
            batch.masked_fraction = torch.tensor(dataset.has_masks[global_rows]).float().mean()
        return batch

    def _collate_targets(self, rows: np.ndarray, transform: Transform) -> Targets:
        dataset = self.dataset
        max_targets = max(1, int(np.max(dataset.offsets[rows + 1] - dataset.offsets[rows])))
        shape = len(rows), max(32, 1 << (max_targets - 1).bit_length()) if self.fixed_shapes else max_targets
        boxes, (labels, roles) = np.zeros((*shape, 4), np.float32), np.zeros((2, *shape), np.int64)
        for index, (start, end) in enumerate(zip(dataset.offsets[rows], dataset.offsets[rows + 1], strict=True)):
            boxes[index, : end - start] = dataset.boxes[start:end]
            labels[index, : end - start] = dataset.labels[start:end].clip(0)
            roles[index, : end - start] = np.where(dataset.objects.crowd[start:end], IGNORE, OBJECT)
        return Targets(
            boxes=transform.apply_to_boxes(torch.from_numpy(boxes)),
            labels=torch.from_numpy(labels),
            roles=torch.from_numpy(roles),
            is_ground_truth=torch.ones(shape, dtype=torch.bool),
            weights=torch.ones(shape),
        )

    def _collate_masks(self, rows: np.ndarray, transform: Transform, max_targets: int) -> tuple[Tensor, Tensor]:
        dataset, size = self.dataset, self.mask_size
        masks = np.zeros((len(rows), max_targets, 2, size, size), np.uint8)
        has_mask = np.zeros((len(rows), max_targets), bool)
        for index, row in enumerate(rows):
            for target, object_row in enumerate(dataset.get_object_rows(row)):
                if (segmentation := dataset.get_segmentation(object_row)) is None:
                    masks[index, target, 0] = 1
                    continue
                has_mask[index, target], box = True, dataset.boxes[object_row]
                for plane, region in enumerate((segmentation, dataset.aligned.field(object_row, "void"))):
                    if region:
                        masks[index, target, plane] = crop_mask_to_box(region, box, dataset.sizes[row], size)
        flipped = [transform.flip_plane(index, planes) for index, planes in enumerate(torch.from_numpy(masks))]
        return torch.stack(flipped), torch.from_numpy(has_mask)


def ensure_image_files(dataset: Dataset) -> Dataset:
    """Return `dataset`. Raise LabelsetsError if any of its image files is missing."""
    if missing := [path for row in range(len(dataset)) if not (path := dataset.image_path(row)).is_file()]:
        raise LabelsetsError(
            f"{len(missing):,} of {len(dataset):,} images are missing: {', '.join(map(str, missing[:3]))}"
            f"{', …' * (len(missing) > 3)}; if they are in another directory, name it with --images"
        )
    return dataset
