"""Choose the input size from the sizes of a dataset's boxes, and the augmentation from its pixel count."""

import numpy as np
from msgspec.structs import replace

from ...data.dataset import Dataset
from ..config import MAX_IMAGE_SIZE, Config, InputConfig
from ..data.transforms import SIZE_DIVISOR, compute_input_sizes

MIN_OBJECT_CELLS = 3  # an object is too small if the square root of its area spans fewer cells of the finest FPN level
MAX_SMALL_FRACTION = 0.1  # of the objects, with each class weighted equally, as it is in AP
MAX_UPSCALING = 2  # of the median image; beyond it an object is only blurred
VIEW_SCALES = ((0.8, 1.0, 1.2), (1.0,))  # in order of preference, each with flips


class ObjectSizes:
    """The objects of `dataset`, as a model of `config` would see them at different input sizes."""

    def __init__(self, dataset: Dataset, config: Config) -> None:
        objects = dataset.objects[~dataset.objects.crowd]
        self.config, self.min_size = config.input, MIN_OBJECT_CELLS * config.model.strides[0]
        self.image_sizes, self.image_rows = dataset.images.sizes.astype(np.int64), objects.image
        self.relative_areas = objects.box[:, 2:].prod(1) / self.image_sizes.prod(1)[objects.image]
        self.class_weights = 1 / np.bincount(objects.label)[objects.label]

    def is_too_small(self, config: InputConfig) -> np.ndarray:
        pixel_counts = compute_input_sizes(self.image_sizes, config).prod(1)
        return self.relative_areas * pixel_counts[self.image_rows] < self.min_size**2

    def get_long_side(self, config: InputConfig) -> int:
        """Return the longer edge of the median input."""
        return int(np.quantile(compute_input_sizes(self.image_sizes, config).max(1), 0.5, method="lower"))

    def choose_input_size(self) -> InputConfig:
        """Return the smallest size, from the configured one up to `input.adaptive_pixels`, with few small objects."""
        config, max_side = self.config, min(MAX_UPSCALING * int(np.median(self.image_sizes.max(1))), MAX_IMAGE_SIZE)
        first_side = (self.get_long_side(config) // SIZE_DIVISOR + 1) * SIZE_DIVISOR
        for side in range(first_side, max_side + 1, SIZE_DIVISOR):
            if self.class_weights[self.is_too_small(config)].sum() <= MAX_SMALL_FRACTION * self.class_weights.sum():
                break
            larger = replace(config, short_side=side, max_side=side)
            if compute_input_sizes(self.image_sizes, larger).prod(1).mean() > config.adaptive_pixels:
                break
            config = larger
        return config

    def describe(self) -> str:
        """Return a log message about the configured size."""
        fraction = float(self.is_too_small(self.config).mean())
        return (
            f"Image size {self.get_long_side(self.config)}: {fraction:.0%} of the objects are under {self.min_size} "
            "pixels, and may be too small"
        ) + "; a larger --image-size would find more of them, and take longer" * (fraction > 3 * MAX_SMALL_FRACTION)


def choose_views(dataset: Dataset, config: InputConfig) -> InputConfig:
    """Return `config` with the most flips and scales that fit in `input.view_megapixels`, if that is set."""
    if not config.view_megapixels:
        return config
    megapixels = compute_input_sizes(dataset.images.sizes.astype(np.int64), config).prod(1).sum() / 1e6
    for scales in VIEW_SCALES:
        if 2 * megapixels * np.square(scales).sum() <= config.view_megapixels:
            return replace(config, flip=True, scales=scales)
    return replace(config, flip=False, scales=(1.0,))
