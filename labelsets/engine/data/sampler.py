"""Choose each batch's images and transform parameters.

A training batch depends only on the seed and the step. So a run resumes exactly, with any number of ranks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

import numpy as np
from msgspec.structs import replace

from ..config import Config, InputConfig
from .transforms import compute_input_sizes, compute_padded_sizes


@dataclass(frozen=True)
class BatchSpec:
    rows: np.ndarray  # [B]
    sizes: np.ndarray  # [B, 2] width and height after resizing
    is_flipped: np.ndarray  # [B]
    seeds: np.ndarray  # [B]
    padded_size: tuple[int, int]
    global_rows: np.ndarray | None = None  # for a micro-batch, the rows of the full batch

    def get_micro_batch(self, index: int, micro_batch_count: int) -> "BatchSpec":
        length = len(self.rows) // micro_batch_count
        part = slice(index * length, (index + 1) * length)
        columns = self.rows[part], self.sizes[part], self.is_flipped[part], self.seeds[part]
        return BatchSpec(*columns, self.padded_size, self.rows)


@dataclass(frozen=True)
class TestTimeAugmentation:
    scale: float = 1.0
    is_flipped: bool = False


NO_AUGMENTATION = TestTimeAugmentation()


class BatchSampler:
    """The batches of a training run over image `rows`. `image_sizes` [N, 2] covers the full dataset."""

    def __init__(self, rows: np.ndarray, image_sizes: np.ndarray, config: Config) -> None:
        self.rows, self.image_sizes, self.config = rows, image_sizes, config
        self.steps_per_epoch = ceil(len(rows) / config.batch_size)
        epoch_count = max(config.epochs, ceil(config.min_steps / self.steps_per_epoch))
        self.step_count = min(epoch_count * self.steps_per_epoch, config.max_steps or 2**62)
        self.epoch_count = ceil(self.step_count / self.steps_per_epoch)

    def select_images(self, image_mask: np.ndarray) -> "BatchSampler":
        """Return a sampler for the images in `image_mask`, with their fraction of the steps."""
        rows = self.rows[image_mask[self.rows]]
        max_steps = self.config.max_steps and ceil(self.step_count * len(rows) / len(self.rows))
        config = replace(self.config, epochs=self.epoch_count, min_steps=0, max_steps=max_steps)
        return BatchSampler(rows, self.image_sizes, config)

    def iter_specs(self, start_step: int = 0) -> Iterator[BatchSpec]:
        batches = None
        for step in range(start_step, self.step_count):
            epoch, index = divmod(step, self.steps_per_epoch)
            if batches is None or index == 0:
                batches = self._shuffle_epoch(epoch)
            yield self._sample_spec(batches[index], step)

    def _shuffle_epoch(self, epoch: int) -> np.ndarray:
        """Return batches of rows, grouped by aspect ratio. Images are repeated to fill the last batch."""
        rng = np.random.default_rng([self.config.seed, 0, epoch])
        rows = np.resize(rng.permutation(self.rows), self.steps_per_epoch * self.config.batch_size)
        width, height = self.image_sizes[rows].T
        aspect_bins = np.round(4 * np.log2(width / height))
        return rng.permutation(rows[np.argsort(aspect_bins, kind="stable")].reshape(self.steps_per_epoch, -1))

    def _sample_spec(self, rows: np.ndarray, step: int) -> BatchSpec:
        rng = np.random.default_rng([self.config.seed, 1, step])
        sizes = compute_input_sizes(self.image_sizes[rows], self.config.input, rng.choice(self.config.input.scales))
        width, height = compute_padded_sizes(sizes.max(0)).tolist()
        is_flipped = (rng.random(len(rows)) < 0.5) & self.config.input.flip
        return BatchSpec(rows, sizes, is_flipped, rng.integers(2**62, size=len(rows)), (width, height))


def make_inference_specs(
    rows: np.ndarray, image_sizes: np.ndarray, config: InputConfig, view: TestTimeAugmentation, max_pixels: int
) -> list[BatchSpec]:
    """Batch only images of equal padded size, because additional padding would change an image's result."""
    sizes = compute_input_sizes(image_sizes[rows], config, view.scale)
    padded_sizes, groups = np.unique(compute_padded_sizes(sizes), axis=0, return_inverse=True)
    specs = []
    for group, (width, height) in enumerate(padded_sizes.tolist()):
        members = np.flatnonzero(groups == group)
        for chunk in np.array_split(members, ceil(len(members) / max(1, max_pixels // (width * height)))):
            is_flipped, seeds = np.full(len(chunk), view.is_flipped), np.zeros(len(chunk), np.int64)
            specs.append(BatchSpec(rows[chunk], sizes[chunk], is_flipped, seeds, (width, height)))
    return specs
