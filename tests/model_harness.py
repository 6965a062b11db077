"""A small model with its data, outside the training loop, and helpers for short training runs."""

from dataclasses import replace

import numpy as np
import torch

from labelsets.engine import train
from labelsets.engine.data.loader import BatchLoader
from labelsets.engine.data.sampler import BatchSampler
from labelsets.engine.inference.runner import InferenceRunner
from labelsets.engine.methods.base import TrainingContext
from labelsets.engine.models import MODELS
from labelsets.engine.runs.directory import WEIGHTS_FILE, read_tensors
from labelsets.engine.runs.metrics import MetricsLogger
from labelsets.engine.runtime.device import DeviceConfig
from labelsets.engine.training.manifest import build_run_manifest, resolve_training_config
from labelsets.engine.training.tasks import TASKS


class ModelHarness:
    def __init__(self, dataset, method="baseline", device="cpu", **overrides):
        defaults = {"method": method, "device": device, "precision": "fp32", "workers": 0, "input.flip": False}
        self.config = config = resolve_training_config("demo", defaults | overrides)
        collator = TASKS[config.task].create_collator(dataset, config)
        heads = build_run_manifest(config, collator).networks[0]
        self.collator, self.dataset = replace(collator, head_per_label_set=len(heads) > 1), collator.dataset
        self.device_config = DeviceConfig.from_config(config)
        self.device = self.device_config.device
        torch.manual_seed(0)
        self.model = MODELS[config.task](config, len(dataset.classes), heads, load_backbone=True).to(self.device)
        self.runner = InferenceRunner(self.dataset, config.input, BatchLoader(self.device_config))
        self.sampler = BatchSampler(np.arange(len(dataset)), self.dataset.sizes, config)
        self.context = TrainingContext(
            config, self.model, self.collator, self.sampler, self.runner, MetricsLogger(None)
        )
        self.method, _ = TASKS[config.task].create_method(self.context)

    def load_batch(self, fixed_shapes=False):
        """Return the first training batch, on the device."""
        collator = replace(self.method.collator, fixed_shapes=fixed_shapes)
        return collator[next(self.sampler.iter_specs())].to(self.device)


def train_tiny_model(dataset, directory, step_count=6, settings=(), **options):
    settings = {"max_steps": step_count, "workers": 0, "batch_size": 4, "device": "cpu"} | dict(settings)
    return train(dataset, directory, preset="demo", settings=settings, **options)


def has_same_weights(first_run, second_run):
    first, second = read_tensors(first_run / WEIGHTS_FILE), read_tensors(second_run / WEIGHTS_FILE)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def remove_masks(dataset, values, column="label"):
    """Return `dataset` without the masks of the objects whose `column` is in `values`."""
    rows = np.flatnonzero(np.isin(getattr(dataset.objects, column), values))
    records = dataset.objects.records.replace_rows(rows, [{}] * len(rows))
    return replace(dataset, objects=dataset.objects.with_records(records))
