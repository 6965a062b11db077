"""An image's masks as one array with a class index for each pixel."""

from collections.abc import Iterable

import numpy as np

from ..geometry.masks import decode_mask, get_box_slices, validate_mask_size
from .dataset import Dataset

# The pixel values that are not class indices. NO_OBJECT is the background, or an object of a class in C⁻.
NO_OBJECT, UNKNOWN = -1, -2


def render_class_map(
    dataset: Dataset, row: int, object_rows: Iterable[int], *, ignore_boxes: bool = True
) -> np.ndarray:
    """Return int32 [H, W] for image `row`, from its `object_rows`. Where masks overlap, the smaller one is on top.

    Void pixels are UNKNOWN. So is the box of a crowd without a mask, and with `ignore_boxes` of any such object.
    """
    objects, shape = dataset.objects, (int(dataset.images.height[row]), int(dataset.images.width[row]))
    validate_mask_size(*shape)
    class_map, segmentations = np.full(shape, NO_OBJECT, np.int32, order="F"), {}
    if void := dataset.images.records.get_fields(row).get("void"):
        class_map[decode_mask(void, *shape)] = UNKNOWN
    for index in object_rows:
        is_low_confidence = objects.crowd[index] and objects.model_made[index]
        if not is_low_confidence and (segmentation := dataset.segmentation(index)) is not None:
            segmentations[index] = segmentation
        elif ignore_boxes or objects.crowd[index]:
            class_map[get_box_slices(objects.box[index])] = UNKNOWN
        if void := dataset.field(index, "void"):
            class_map[decode_mask(void, *shape)] = UNKNOWN
    for index in sorted(segmentations, key=lambda index: -objects.area[index]):
        class_map[decode_mask(segmentations[index], *shape)] = objects.label[index]
    return class_map
