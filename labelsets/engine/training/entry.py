"""`train`: validate the arguments, build each model of the run, and pass it to a `Trainer`."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from ...data.dataset import Dataset, DatasetLike, as_dataset
from ...data.validation import validate_geometry
from ...errors import LabelsetsError
from ...pseudo_labels.calibration import PseudoLabelEvaluator
from ...utils.paths import StrPath, ensure_new_output, lock_directory
from ...utils.process import ignore_image_warnings, retain_freed_memory
from ...utils.progress import is_main_process
from ..config import Config, flatten_mapping, get_size_overrides
from ..data.detection import DetectionDataset
from ..data.loader import BatchLoader
from ..data.sampler import BatchSampler
from ..inference.detector import Detector
from ..inference.load import load_model
from ..inference.predictor import Predictor
from ..inference.runner import InferenceRunner
from ..inference.segmenter import Segmenter
from ..methods import METHODS
from ..methods.base import TrainingContext
from ..models import MODELS
from ..models.base import Model
from ..runs import directory as run_files
from ..runs.directory import CHECKPOINT_FILE, CONFIG_FILE, WEIGHTS_FILE, RunManifest
from ..runs.metrics import MetricsLogger, read_metrics, write_metrics
from ..runs.resolution import find_differences
from ..runtime import distributed
from ..runtime.device import DeviceConfig
from ..runtime.distributed import run_on_main_process
from .input_size import ObjectSizes
from .manifest import prepare_run
from .tasks import TASKS
from .trainer import Trainer
from .validation import prepare_validation

logger = logging.getLogger(__name__)


def train(
    dataset: DatasetLike,
    output_directory: StrPath,
    *,
    task: str | None = None,
    method: str | None = None,
    preset: str | None = None,
    masks: bool = False,
    image_size: int | None = None,
    val: DatasetLike | Sequence[DatasetLike] | None = None,
    withheld_labels: DatasetLike | None = None,
    init: StrPath | None = None,
    resume: bool = False,
    devices: int = 1,
    settings: Mapping[str, Any] | None = None,
) -> Detector | Segmenter:
    """Train on `dataset` into `output_directory`. Return the `Detector` or, for `task="semantic"`, the `Segmenter`.

    `method`, `preset`, `masks`, `image_size`, `init`, `resume` and `devices` are the command's options. `settings`
    overrides the preset, as `--set` does: `{"epochs": 2, "optimizer.lr": 0.001}`. Each of `val` is evaluated after
    every epoch. By default the sources' validation subsets are, at most four times; `val=()` disables that.
    `withheld_labels` is the dataset that `dataset` was split from; it is used only to log pseudo-label quality.

    Raise LabelsetsError for invalid settings or data, an existing output without `resume`, or a non-finite loss.
    """
    named = {"task": task, "method": method, "with_masks": masks}
    overrides = flatten_mapping(settings or {}) | {key: value for key, value in named.items() if value}
    overrides |= get_size_overrides(image_size)
    dataset, directory = validate_geometry(as_dataset(dataset)), Path(output_directory)
    val_sets = [val] if isinstance(val, Dataset | str | os.PathLike) else val
    val_sets = None if val_sets is None else [validate_geometry(as_dataset(val_set, "val")) for val_set in val_sets]
    withheld_labels = None if withheld_labels is None else as_dataset(withheld_labels)
    train_rank = partial(_train_rank, dataset, directory, preset, overrides, val_sets, withheld_labels, init, resume)
    with lock_directory(directory) if is_main_process() else nullcontext():
        if devices > 1 and "WORLD_SIZE" not in os.environ:
            if 0 < torch.cuda.device_count() < devices and overrides.get("device") != "cpu":
                raise LabelsetsError(f"{devices} devices were requested, and there are {torch.cuda.device_count()}")
            distributed.launch_ranks(train_rank, devices)
        else:
            with distributed.join_process_group():
                train_rank()
    # The run's cache limit is kept, as the next call usually evaluates on images that other runs share.
    cache_gigabytes = overrides.get("cache_gigabytes", Config().cache_gigabytes)
    return load_model(directory, {"device": overrides.get("device", "auto"), "cache_gigabytes": cache_gigabytes})


def _train_rank(
    dataset: Dataset,
    run_directory: Path,
    preset: str | None,
    overrides: Mapping[str, Any],
    val_sets: Sequence[Dataset] | None,
    withheld_labels: Dataset | None,
    init: StrPath | None,
    resume: bool,
) -> None:
    retain_freed_memory()
    ignore_image_warnings()
    if not resume:
        run_on_main_process(partial(_ensure_new_run, run_directory))
    source = None if init is None else load_model(init, {"device": "cpu"})
    run, collator = prepare_run(dataset, preset, overrides, source)
    if resume and run_on_main_process(partial(_validate_resume, run_directory, run)):
        logger.info("%s has already finished", run_directory)
        return
    task, index = TASKS[run.settings.task], collator.dataset
    runner = InferenceRunner(index, run.settings.input, BatchLoader(DeviceConfig.from_config(run.settings)))
    device_config = runner.loader.device_config
    evaluator = (
        None if withheld_labels is None else PseudoLabelEvaluator(index.aligned, withheld_labels, index.taxonomy)
    )
    validation = prepare_validation(val_sets, dataset, run)
    if run.settings.task == "detection":
        logger.info("%s", ObjectSizes(dataset, run.settings).describe())

    def train_model(model_index: int, sampler: BatchSampler, directory: Path) -> None:
        config, is_resuming = sampler.config, run_on_main_process((directory / CHECKPOINT_FILE).exists)
        model = _build_model(run, model_index, dataset, source, is_resuming).to(device_config.device)
        context = TrainingContext(config, model, collator, sampler, runner, MetricsLogger(directory), evaluator)
        method, description = task.create_method(context)
        if not is_resuming:
            method.initialize_state()
        run_on_main_process(partial(_write_run_files, run, model_index, dataset, source, run_directory, directory))
        predictor = task.predictor(run, [model], device_config, directory)  # type: ignore[list-item]
        for val_set in validation.datasets if model_index == 0 else ():
            run_on_main_process(partial(predictor.warn_of_training_images, val_set))
        counts = f"{len(np.unique(sampler.rows)):,} images: {sampler.step_count:,} steps of {config.batch_size}"
        logger.info("Training %s on %s, on %s in %s", description, counts, method.device.type, device_config.precision)
        Trainer(method, directory).fit(
            partial(validation.evaluate, predictor), validation.list_epochs(sampler.epoch_count)
        )

    sampler = BatchSampler(_list_epoch_rows(index, run.settings), index.sizes, run.settings)
    try:
        if len(run.networks) == 1:
            train_model(0, sampler, run_directory)
            return
        directories = [run_directory / f"label_set_{model_index}" for model_index in range(len(run.networks))]
        for model_index, directory in enumerate(directories):
            if not run_on_main_process((directory / WEIGHTS_FILE).exists):
                is_used = (index.label_sets == model_index) | bool(run.settings.freeze_detector)
                train_model(model_index, sampler.select_images(is_used), directory)
        run_on_main_process(partial(_merge_runs, directories, run_directory))
    except torch.OutOfMemoryError as error:
        raise LabelsetsError(
            f"out of GPU memory; use more micro-batches with --set accumulate={2 * run.settings.accumulate}, which "
            "gives the same gradient and works with --resume, or lower batch_size, input.short_side or "
            "model.sampled_rois"
        ) from error


def _ensure_new_run(directory: Path) -> None:
    if (directory / CONFIG_FILE).exists():
        raise LabelsetsError(f"{directory} already exists; add --resume to continue it, or choose another output")
    ensure_new_output(directory, is_directory=True)


def _validate_resume(directory: Path, run: RunManifest) -> bool:
    """Return whether the run in `directory` has finished. Raise LabelsetsError if it cannot be resumed as `run`."""
    for path in directory.glob("**/.partial-*"):  # left by a process that was killed while writing
        if path.is_file() and ((directory / CONFIG_FILE).exists() or path.name.endswith(CONFIG_FILE)):
            path.unlink()
    if not (directory / CONFIG_FILE).exists():
        ensure_new_output(directory, is_directory=True)
    elif changes := find_differences(run_files.read_manifest(directory), run, METHODS):
        raise LabelsetsError(f"cannot resume {directory}, because these changed: {', '.join(changes)}")
    return (directory / WEIGHTS_FILE).exists()


def _list_epoch_rows(dataset: DetectionDataset, config: Config) -> np.ndarray:
    """Return the image rows of one epoch. Images with masks are repeated towards a fifth of the epoch."""
    masked_rows = np.flatnonzero(dataset.has_masks if config.with_masks else ())
    if config.freeze_detector and not config.masks.from_boxes:
        return masked_rows
    repeats = min(config.masks.repeats, ceil((len(dataset) - len(masked_rows)) / (4 * max(1, len(masked_rows)))))
    return np.concatenate([np.arange(len(dataset)), *[masked_rows] * (repeats - 1)])


def _build_model(
    run: RunManifest, index: int, dataset: Dataset, source: Predictor[Any] | None, is_resuming: bool
) -> Model:
    config = run.settings
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(config.seed)
        model = MODELS[config.task](config, len(run.classes), run.networks[index], source is None and not is_resuming)
    if source is not None:
        labels = np.arange(len(run.classes))
        labels = labels if config.freeze_detector else dataset.taxonomy.map_to(source.taxonomy).get_model_labels()
        model.transfer_weights(source.models[min(index, len(source.models) - 1)], labels)
    for module in model.children() if config.compile else ():
        module.compile()  # each child is dense arithmetic that compiles to one graph
    return model


def _write_run_files(
    run: RunManifest, index: int, dataset: Dataset, source: Predictor[Any] | None, root: Path, directory: Path
) -> None:
    """Write the manifest and the training image fingerprints to the run's `root` and to the model's `directory`."""
    inherited = [run_files.read_fingerprints(source.directory)] if source else []
    fingerprints = np.concatenate([run_files.hash_image_files(dataset), *inherited])
    for path, manifest in {root: run, directory: replace(run, networks=[run.networks[index]])}.items():
        run_files.write_manifest(path, manifest)
        run_files.write_fingerprints(path, fingerprints)


def _merge_runs(directories: Sequence[Path], run_directory: Path) -> None:
    records: list[dict[str, Any]] = []
    tensors: dict[str, torch.Tensor] = {}
    for index, directory in enumerate(directories):
        start = records[-1]["step"] if records else 0
        records += [record | {"step": start + record["step"], "network": index} for record in read_metrics(directory)]
        weights = run_files.strip_prefix(0, run_files.read_tensors(directory / WEIGHTS_FILE))
        tensors |= run_files.add_prefix(index, weights)
    write_metrics(run_directory, records)
    run_files.write_tensors(run_directory / WEIGHTS_FILE, tensors)
