"""The base class of `Detector` and `Segmenter`."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from msgspec.structs import replace
from PIL import Image

from ...data.dataset import Dataset, DatasetLike, as_dataset
from ...data.taxonomy import Taxonomy
from ...data.validation import repair_image_sizes
from ...errors import LabelsetsError
from ...utils.paths import StrPath
from ..config import ModelConfig, apply_overrides
from ..data.detection import DetectionDataset, ensure_image_files
from ..data.loader import BatchLoader
from ..models import MODELS
from ..models.base import Model
from ..runs import directory as run_files
from ..runs.directory import RunManifest
from ..runtime.device import DeviceConfig
from .inputs import index_images
from .runner import InferenceRunner

logger = logging.getLogger(__name__)

# The settings that describe the training machine, and so are not restored from a run. A loaded model reads the feature
# cache and does not add to it, because it rarely sees an image twice.
MACHINE_DEFAULTS = {"device": "auto", "precision": "auto", "workers": None, "compile": False, "cache_gigabytes": 0}


class Predictor[M: Model]:
    """The models of the run in `directory`, on a device."""

    task: ClassVar[str]

    def __init__(self, run: RunManifest, models: Sequence[M], device_config: DeviceConfig, directory: Path) -> None:
        self.run, self.models, self.device_config, self.directory = run, models, device_config, directory
        self.classes, self.label_sets, self.taxonomy = run.classes, run.label_sets, run.taxonomy

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.directory}: {len(self.classes)} classes, {self.run.settings.method}>"

    @classmethod
    def load(cls, path: StrPath, settings: Mapping[str, Any] | None = None) -> Self:
        """Load the run directory `path`, or a weights file in one, such as `best.safetensors`. Nothing is downloaded.

        `settings` overrides the run's, such as `device`. Raise LabelsetsError unless it is a finished run of this task.
        """
        directory, weights = locate_run(path)
        run = run_files.read_manifest(directory)
        if run.settings.task != cls.task:
            raise LabelsetsError(f"{directory} is a {run.settings.task} run, and this needs a {cls.task} run")
        if not weights.exists():
            raise LabelsetsError(f"{directory} has not finished training; repeat its train command with --resume")
        config = apply_overrides(run.settings, MACHINE_DEFAULTS | dict(settings or {}))
        device_config, tensors = DeviceConfig.from_config(config), run_files.read_tensors(weights)
        models: list[Any] = []
        for index, heads in enumerate(run.networks):
            # Building a model traces gradients, which the caller may have disabled.
            with torch.random.fork_rng([]), torch.inference_mode(False):
                model = MODELS[cls.task](config, len(run.classes), heads, load_backbone=False)
            try:
                model.load_state_dict(run_files.strip_prefix(index, tensors))
            except RuntimeError as error:
                raise LabelsetsError(f"{weights} does not match the model that its run's settings describe") from error
            models.append(model.to(device_config.device).eval())
        return cls(replace(run, settings=config), models, device_config, directory)

    def create_runner(self, dataset: Dataset | DetectionDataset, limits: ModelConfig | None = None) -> InferenceRunner:
        """Return a runner that starts from `limits`. Only the images of a `Dataset` are used, and they must exist."""
        if isinstance(dataset, Dataset):
            dataset = DetectionDataset(ensure_image_files(dataset.select(object_rows=[])), Taxonomy(self.classes))
        return InferenceRunner(dataset, self.run.settings.input, BatchLoader(self.device_config), limits)

    def _predict_images[R](self, images: Any, predict: Callable[[InferenceRunner], list[R]]) -> R | list[R]:
        """Call `predict` for one image or for several, and return one result or a list. A 4-D array is a batch."""
        is_single = isinstance(images, str | os.PathLike | Image.Image) or getattr(images, "ndim", 4) in (0, 2, 3)
        dataset = index_images([images] if is_single else images, self.classes)
        results = predict(runner := self.create_runner(dataset, self.run.settings.model))
        runner.loader.ensure_no_errors()
        return results[0] if is_single else results

    def find_training_images(self, dataset: Dataset) -> np.ndarray:
        """Return a mask of the images of `dataset` that this run, or a run that initialized it, was trained on."""
        known = run_files.read_fingerprints(self.directory)
        return np.isin(run_files.hash_image_files(dataset), known) | np.isin(run_files.hash_image_names(dataset), known)

    def warn_of_training_images(self, dataset: DatasetLike) -> None:
        """Log a warning if the run was trained on any image of the evaluation `dataset`."""
        is_seen = self.find_training_images(ensure_image_files(repair_image_sizes(as_dataset(dataset, "val"))))
        if is_seen.any():
            counts = f"{is_seen.sum():,}", f"{len(is_seen):,}"
            logger.warning("%s trained on %s of the %s images that it is scored on", self.directory, *counts)


def locate_run(path: StrPath) -> tuple[Path, Path]:
    """Return a run's directory and its weights file, given either."""
    path = Path(path)
    return (path.parent, path) if path.is_file() else (path, path / run_files.WEIGHTS_FILE)
