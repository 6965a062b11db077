"""`compare`: measure the accuracy that missing labels cost, and the fraction of it that each method recovers."""

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import numpy as np
import torch

from ..data.dataset import Dataset, DatasetLike, as_dataset
from ..data.taxonomy import NameIndex
from ..data.validation import validate_geometry
from ..errors import LabelsetsError
from ..evaluation import ensure_no_model_labels
from ..formats.split_manifest import MANIFEST_NAME
from ..split import split
from ..utils.extras import require_faiss
from ..utils.paths import StrPath, ensure_new_output
from ..visualization.comparison import BASELINE, UPPER_BOUND, compare_page
from .config import Config, flatten_config, flatten_mapping
from .data.detection import DetectionDataset, ensure_image_files
from .data.sampler import BatchSampler
from .methods import METHODS, get_method
from .runs.directory import write_file
from .runs.metrics import read_metrics
from .runs.resolution import get_resume_invariants
from .training.entry import train
from .training.input_size import ObjectSizes
from .training.manifest import compute_digests, resolve_training_config

logger = logging.getLogger(__name__)

TERMS_FILE, TABLE_FILE, PAGE_FILE, SCORES_FILE = "terms.json", "table.json", "report.html", "scores.json"

_stop_event: Any = None  # set in worker processes


@dataclass(frozen=True)
class Experiment:
    """One training run of a comparison."""

    split: str | None  # None for the upper bound
    method: str
    seed: int
    step_factor: float = 1

    @property
    def directory(self) -> Path:
        name = self.method if self.step_factor == 1 else f"{self.method}-x{self.step_factor:g}"
        return Path("runs", *((self.split, name) if self.split else ("all-labels",)), f"seed_{self.seed}")


def compare(
    dataset: DatasetLike,
    val: DatasetLike,
    output_directory: StrPath,
    *,
    modes: Sequence[str] = ("overlap", "disjoint"),
    assign: str = "content",
    parts: int | None = None,
    methods: Sequence[str] = ("teacher",),
    seeds: int = 2,
    longer_baseline: float | None = None,
    jobs: int = 1,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Train `methods` and the baseline on splits of `dataset`, and the upper bound on all of it. Return the table.

    `modes` (or split presets), `assign` and `parts` are as for `split`; `preset` and `settings` as for `train`. Each
    run is repeated for `seeds` seeds and evaluated on `val`, `jobs` at a time. `longer_baseline` adds a baseline with
    that many times the steps. Finished runs in `output_directory` are kept. Raise LabelsetsError if they used other
    settings or data.
    """
    for method in methods:
        get_method(method)
    if "knn" in methods:
        require_faiss("--method knn")
    dataset, val = validate_geometry(as_dataset(dataset)), validate_geometry(as_dataset(val, "val"))
    overrides = flatten_mapping(settings or {})
    config = resolve_training_config(preset, overrides)
    if config.input.adaptive_pixels:  # otherwise each split's boxes could lead to another size
        size = ObjectSizes(dataset, config).choose_input_size()
        overrides |= {"input.short_side": size.short_side, "input.max_side": size.max_side, "input.adaptive_pixels": 0}
    comparison = Comparison(dataset, val, directory := Path(output_directory), preset, overrides)
    split_names = comparison.prepare_directory(modes, assign, parts)
    variants = [(method, 1.0) for method in dict.fromkeys([BASELINE, *methods])]
    variants += [(BASELINE, longer_baseline)] if longer_baseline and longer_baseline != 1 else []
    experiments = []
    for seed in range(seeds):
        experiments.append(Experiment(None, BASELINE, seed))
        experiments += [Experiment(name, method, seed, factor) for name in split_names for method, factor in variants]
    pending = [
        experiment for experiment in experiments if not (directory / experiment.directory / SCORES_FILE).exists()
    ]
    logger.info("%d of %d runs are pending", len(pending), len(experiments))
    for count, (experiment, score) in enumerate(comparison.run_experiments(pending, jobs), 1):
        logger.info("%s: AP %.1f (%d of %d)", experiment.directory, 100 * score, count, len(pending))
    write_file(directory / TABLE_FILE, json.dumps(table := build_table(directory), indent=2).encode())
    (directory / PAGE_FILE).unlink(missing_ok=True)
    compare_page(table, directory / PAGE_FILE)
    return table


@dataclass(frozen=True)
class Comparison:
    dataset: Dataset
    val: Dataset
    directory: Path
    preset: str | None
    overrides: dict[str, Any]

    def prepare_directory(self, modes: Sequence[str], assign: str, parts: int | None) -> list[str]:
        """Check or record the experiment config, write the splits that do not exist yet, and return their names."""
        if reserved := {"method", "seed"} & set(self.overrides):
            raise LabelsetsError(f"compare sets {min(reserved)} itself; use --method and --seeds")
        ensure_no_model_labels(self.val)
        invariants = get_resume_invariants(resolve_training_config(self.preset, self.overrides))
        if invariants["task"] != "detection":
            raise LabelsetsError(f"compare measures box AP, so task must be detection, not {invariants['task']}")
        config = {key: value for key, value in invariants.items() if key not in ("method", "seed")}
        for key, dataset in (("the data", self.dataset), ("the validation data", self.val)):
            config[key] = [dataset.classes, compute_digests(DetectionDataset(ensure_image_files(dataset)))]
        splits = {}
        for mode in modes:
            name = "-".join([mode, *[assign] * (assign != "content"), *[f"{parts}-parts"] * (parts not in (None, 3))])
            options: dict[str, Any] = {"preset" if "-" in mode else "mode": mode}
            splits[name] = split(self.dataset, assign=assign, parts=parts, **options)
        if (path := self.directory / TERMS_FILE).exists():
            defaults, current = json.loads(json.dumps([flatten_config(Config()), config]))
            stored = defaults | json.loads(
                path.read_bytes()
            )  # as in a run, a setting that is not stored is the default
            if keys := [key for key in current if key in stored and stored[key] != current[key]]:
                raise LabelsetsError(f"cannot resume {self.directory}: {TERMS_FILE} differs in {', '.join(keys)}")
        else:
            ensure_new_output(self.directory, is_directory=True)
            write_file(path, json.dumps(config, indent=2).encode())
        for name, result in splits.items():
            if not (self.directory / "splits" / name).exists():
                result.save(self.directory / "splits" / name)
        return list(splits)

    def run_experiments(self, experiments: list[Experiment], job_count: int) -> Iterator[tuple[Experiment, float]]:
        if min(job_count, len(experiments)) <= 1:
            yield from ((experiment, self.run_experiment(experiment)) for experiment in experiments)
            return
        context = torch.multiprocessing.get_context("spawn")
        arguments = context.Value("i", 0), job_count, (stop_event := context.Event())
        with ProcessPoolExecutor(job_count, context, _initialize_worker, arguments) as pool:
            futures = {pool.submit(_run_unless_stopped, self, experiment): experiment for experiment in experiments}
            try:
                yield from ((futures[future], future.result()) for future in as_completed(futures))
            finally:
                stop_event.set()  # the pool queues one more call than it runs, and cannot cancel that one

    def run_experiment(self, experiment: Experiment) -> float:
        overrides = self.overrides | {"seed": experiment.seed, "method": experiment.method}
        if (factor := experiment.step_factor) != 1:
            rows = np.arange(len(self.dataset))
            sampler = BatchSampler(rows, self.dataset.images.sizes, resolve_training_config(self.preset, overrides))
            overrides |= {"epochs": ceil(sampler.epoch_count * factor), "max_steps": ceil(sampler.step_count * factor)}
        dataset = self.directory / "splits" / experiment.split if experiment.split else self.dataset
        directory, labels = self.directory / experiment.directory, self.dataset if experiment.split else None
        model = train(
            dataset, directory, preset=self.preset, settings=overrides, val=(), withheld_labels=labels, resume=True
        )
        model.warn_of_training_images(self.val)
        scores = model.evaluate(self.val).to_json()
        seconds = sum(record.get("training_seconds", 0) for record in read_metrics(directory))
        write_file(directory / SCORES_FILE, json.dumps(scores | {"minutes": seconds / 60}, indent=2).encode())
        return scores["bbox"]["AP"] or 0


def _initialize_worker(counter: Any, job_count: int, stop_event: Any) -> None:
    """Assign a GPU and a fraction of the cores to this worker process."""
    global _stop_event
    _stop_event, gpu_count = stop_event, max(1, torch.cuda.device_count())
    with counter.get_lock():
        os.environ.update(LOCAL_RANK=str(counter.value % gpu_count), LOCAL_WORLD_SIZE=str(job_count))
        counter.value += 1
    torch.set_num_threads(max(1, torch.get_num_threads() // job_count))


def _run_unless_stopped(comparison: Comparison, experiment: Experiment) -> float:
    try:
        return 0 if _stop_event.is_set() else comparison.run_experiment(experiment)
    except BaseException:
        _stop_event.set()
        raise


def build_table(directory: Path) -> dict[str, Any]:
    """Return the thesis' Tables 5.4 and 5.5 for every finished run in `directory`."""
    splits = []
    for path in sorted((directory / "splits").glob(f"[!.]*/{MANIFEST_NAME}")):
        manifest, name = json.loads(path.read_bytes()), path.parent.name
        label_sets = {part["name"]: part["classes"] for part in manifest["train"]}
        runs = {UPPER_BOUND: directory / "runs" / "all-labels"}
        for method in METHODS:
            runs |= {
                run.name.replace("-x", " ×"): run for run in sorted((directory / "runs" / name).glob(f"{method}*"))
            }
        rows = {method: row for method, run in runs.items() if (row := _summarize_seeds(method, run, label_sets))}
        upper, lower = (rows.get(method, {}).get("AP") for method in (UPPER_BOUND, BASELINE))
        gap = 0 if upper is None or lower is None else upper - lower
        table_rows = [row | {"gap_closed": (row["AP"] - lower) / gap if gap > 0 else None} for row in rows.values()]
        splits.append(
            {"name": name, "kept": 1 - manifest["share_lost"], "label_sets": [*label_sets], "rows": table_rows}
        )
    return {"splits": splits}


def _summarize_seeds(method: str, directory: Path, label_sets: dict[str, list[str]]) -> dict[str, Any] | None:
    runs = [json.loads(path.read_bytes()) for path in sorted(directory.glob(f"*/{SCORES_FILE}"))]
    if not (boxes := [run["bbox"] for run in runs if run["bbox"]["AP"] is not None]):
        return None
    per_class = {name: _average_defined([box["per_class"][name] for box in boxes]) for name in boxes[0]["per_class"]}
    index, scores = NameIndex([*per_class]), np.array([*per_class.values(), None], object)
    return {
        "method": method,
        "seeds": len(boxes),
        "AP": mean(box["AP"] for box in boxes),
        "AP_spread": stdev(box["AP"] for box in boxes) if len(boxes) > 1 else None,
        "AP50": mean(box["AP50"] for box in boxes),
        "recall": _average_defined([box.get("recall") for box in boxes]),
        "per_label_set": {name: _average_defined([*scores[index.match(names)]]) for name, names in label_sets.items()},
        "per_class": per_class,
        "minutes": mean(run["minutes"] for run in runs),
    }


def _average_defined(values: list[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return mean(defined) if defined else None
