"""Image-level features from a pretrained backbone."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ...data.dataset import DatasetLike, as_dataset
from ..data.batch import Batch
from ..data.detection import DetectionDataset, ensure_image_files
from ..data.loader import BatchLoader
from ..models.backbones import create_backbone
from ..runs.resolution import resolve_config
from ..runtime.device import DeviceConfig
from .runner import InferenceRunner

# The size at which classifiers are trained, without padding that would enter the mean.
INPUT_OVERRIDES = {"input.short_side": 224, "input.max_side": 320, "input.stretch": True}


def image_features(
    dataset: DatasetLike, *, preset: str | None = None, settings: Mapping[str, Any] | None = None
) -> np.ndarray:
    """Return the mean of the backbone's last feature map [N, D] for each image of `dataset`.

    `preset` and `settings` choose the backbone, as for `train`. Raise LabelsetsError if an image file is missing.
    """
    config = resolve_config(preset, INPUT_OVERRIDES | dict(settings or {}))
    index = DetectionDataset(ensure_image_files(as_dataset(dataset).select(object_rows=[])))
    runner = InferenceRunner(index, config.input, BatchLoader(DeviceConfig.from_config(config)))
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(config.seed)  # for a backbone with random weights
        backbone = create_backbone(config, load_weights=True).to(runner.loader.device_config.device)

    def process_batch(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        mean = backbone.forward_body(batch.images)[-1].float().mean((2, 3))
        return batch.rows.cpu().numpy(), F.layer_norm(mean, mean.shape[1:]).cpu().numpy()

    empty = np.zeros(0, np.int64), np.zeros((0, backbone.body_width), np.float32)
    rows, features = runner.map_batches(process_batch, empty, [backbone], "Extracting features")
    return features[np.argsort(rows)]
