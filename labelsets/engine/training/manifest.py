"""Resolve the arguments of `train` to a config and a run manifest."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from ...data.dataset import Dataset
from ...errors import LabelsetsError
from ...utils.messages import format_truncated_list
from ..config import Config, flatten_config
from ..data.detection import Collator, DetectionDataset, ensure_image_files
from ..inference.predictor import Predictor
from ..methods import get_method
from ..runs.directory import RunManifest
from ..runs.resolution import resolve_config
from ..runtime import distributed
from .input_size import ObjectSizes, choose_views
from .tasks import TASKS

INHERITED_SECTIONS = ("model.", "input.", "masks.")  # a run keeps the architecture of its --init run


def prepare_run(
    dataset: Dataset, preset: str | None, overrides: Mapping[str, Any], source: Predictor[Any] | None
) -> tuple[RunManifest, Collator]:
    """Return the manifest of a run on `dataset` that is initialized from `source`, and its training collator."""
    init = source.run if source else None
    config = resolve_training_config(preset, overrides, init)
    config = resolve_freezing(TASKS[config.task].finalize_config(config, dataset, overrides), init, dataset)
    if config.batch_size % (distributed.get_world_size() * config.accumulate):
        raise LabelsetsError(
            f"batch_size ({config.batch_size}) must be a multiple of the devices ({distributed.get_world_size()}) "
            f"times accumulate ({config.accumulate})"
        )
    frozen = init if config.freeze_detector else None
    collator = TASKS[config.task].create_collator(dataset, config, frozen.taxonomy if frozen else None)
    ensure_image_files(dataset)
    if config.task == "detection" and not frozen:
        config = replace(config, input=choose_views(dataset, ObjectSizes(dataset, config).choose_input_size()))
    run = build_run_manifest(config, collator, frozen)
    if source is not None:
        sums = (sum(weight.double().sum() for weight in model.parameters()) for model in source.models)
        run.data["weights to start from"] = " ".join(f"{total:.6g}" for total in sums)
        if len(source.models) > 1 and source.run.networks != run.networks:
            raise LabelsetsError(f"{source.directory} has a model per label set; it can start only a run of that kind")
    return run, dataclasses.replace(collator, head_per_label_set=len(run.networks[0]) > 1 and not frozen)


def resolve_training_config(
    preset: str | None, overrides: Mapping[str, Any], init: RunManifest | None = None
) -> Config:
    """Apply to `preset` the task's defaults, the architecture of the `init` run, and then the dotted `overrides`."""
    task = str(overrides.get("task", init.settings.task if init else "detection"))
    defaults = dict(TASKS[task].config_defaults) if task in TASKS else {}
    if init is not None:
        if task != init.settings.task:
            raise LabelsetsError(f"a {task} run cannot start from a {init.settings.task} run")
        values = flatten_config(init.settings)
        defaults |= {key: values[key] for key in values if key.startswith(INHERITED_SECTIONS)}
    config = resolve_config(preset, overrides, defaults)
    get_method(config.method)
    return config


def resolve_freezing(config: Config, init: RunManifest | None, dataset: Dataset) -> Config:
    """By default, the detector is frozen if masks are added to an `init` run that has all classes of `dataset`."""
    new_names = dataset.get_class_names(dataset.taxonomy.map_to(init.taxonomy).get_model_labels() < 0) if init else ()
    is_frozen = config.freeze_detector
    if is_frozen is None:
        is_frozen = init is not None and config.with_masks and not init.settings.with_masks and not new_names
    if not is_frozen:
        return replace(config, freeze_detector=False)
    if init is None or not config.with_masks:
        raise LabelsetsError("freeze_detector trains a mask head alone, so it needs --init RUN and --masks")
    if new_names:
        raise LabelsetsError(
            f"a frozen detector cannot learn classes that it lacks: {format_truncated_list(new_names)}"
        )
    return replace(config, freeze_detector=True, method=init.settings.method)


def build_run_manifest(config: Config, collator: Collator, frozen: RunManifest | None = None) -> RunManifest:
    """Assign classes to models and heads, or keep those of the `frozen` detector's run."""
    dataset, method = collator.dataset.source, get_method(config.method)
    digests = compute_digests(collator.dataset, TASKS[config.task].serialize_labels(collator))
    sources = dataset.taxonomy.sources if any(source.renames for source in dataset.sources) else ()
    if frozen is not None:
        sources = (*frozen.sources, *(source for source in sources if source not in frozen.sources))
        return replace(frozen, settings=config, data=digests, sources=sources)
    used_label_sets = [dataset.label_sets[index] for index in np.unique(dataset.images.label_set)]
    heads = [list(range(len(dataset.classes)))]
    if method.head_per_label_set:
        heads = [_list_head_labels(collator.dataset, head, used.name) for head, used in enumerate(used_label_sets)]
    return RunManifest(
        settings=config,
        classes=dataset.classes,
        sources=sources,
        label_sets={label_set.name: label_set.classes for label_set in used_label_sets},
        networks=[[head] for head in heads] if method.model_per_label_set else [heads],
        data=digests,
    )


def _list_head_labels(dataset: DetectionDataset, head: int, name: str) -> list[int]:
    """Return the labels that the images of the label set `name` annotate or have objects of."""
    is_member = dataset.label_sets == head
    is_supervised = dataset.get_annotated(np.flatnonzero(is_member)).max(0)
    is_supervised[dataset.labels[is_member[dataset.objects.image]]] = True
    if not is_supervised.any():
        raise LabelsetsError(f"label set {name} annotates no class, so it cannot have a head")
    return np.flatnonzero(is_supervised).tolist()


def compute_digests(dataset: DetectionDataset, extra_parts: Mapping[str, list[bytes]] = {}) -> dict[str, str]:
    """Return a short hash of the images, the objects, the label sets and each of `extra_parts`."""
    images, objects = dataset.source.images, dataset.objects
    parts = {
        "images": ["\0".join(images.file_name.tolist()).encode(), dataset.sizes.tobytes()],
        "objects": [column.tobytes() for column in (objects.image, dataset.labels, dataset.boxes, objects.crowd)],
        "label sets": [images.annotated.tobytes(), dataset.label_sets.tobytes()],
    }
    return {
        name: hashlib.sha256(b"".join(chunks)).hexdigest()[:16] for name, chunks in (parts | dict(extra_parts)).items()
    }
