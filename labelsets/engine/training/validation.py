"""The datasets that a run is evaluated on while it trains."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...data.dataset import Dataset
from ...data.validation import validate_geometry
from ...errors import LabelsetsError
from ...evaluation import ensure_no_model_labels
from ...images.duplicates import compute_fingerprints
from ...loading.validation_subsets import load_validation_subsets
from ...utils.messages import format_truncated_list
from ...utils.progress import is_main_process
from ..data.detection import ensure_image_files
from ..inference.detector import Detector
from ..inference.segmenter import Segmenter
from ..runs.directory import RunManifest
from .tasks import TASKS

logger = logging.getLogger(__name__)

DEFAULT_VALIDATION_COUNT = 4  # a small dataset has hundreds of short epochs


@dataclass(frozen=True)
class Validation:
    datasets: Sequence[Dataset]
    max_count: int | None = None  # of evaluations per run; None is one per epoch

    def list_epochs(self, epoch_count: int) -> set[int]:
        """Return the epochs, numbered from 1, after which to evaluate. They are evenly spaced, and include the last."""
        count = (self.max_count or epoch_count) if self.datasets else 0
        return {-(-epoch_count * (index + 1) // count) for index in range(count)}

    def evaluate(self, predictor: Detector | Segmenter) -> tuple[list[dict[str, Any]], float]:
        """Return a log record for each dataset, and the mean of their box APs, mask APs or mIoUs."""
        names, records, scores = TASKS[predictor.task].metric_names, [], []
        for index, dataset in enumerate(self.datasets):
            tables = predictor.evaluate(dataset).to_json()
            records.append({f"val{index or ''}": {k: {name: tables[k][name] for name in names} for k in tables}})
            scores += [table[names[0]] for table in tables.values() if table[names[0]] is not None]
        return records, float(np.mean(scores or 0))


def prepare_validation(val_sets: Sequence[Dataset] | None, dataset: Dataset, run: RunManifest) -> Validation:
    """Check `val_sets` now, and not after the first epoch. None selects the validation subsets of `dataset`'s sources.

    Raise LabelsetsError if one of `val_sets` cannot be evaluated. Unusable subsets only cause a warning.
    """
    if val_sets is not None:
        return Validation([_ensure_evaluable(val_set, run) for val_set in val_sets])
    try:
        if (subsets := load_validation_subsets(dataset)) is not None:
            subsets = _ensure_evaluable(validate_geometry(subsets), run)
            names = format_truncated_list([source.name for source in subsets.sources])
            logger.info("Validating on %s images of %s; --no-val disables this", f"{len(subsets):,}", names)
            return Validation([subsets], DEFAULT_VALIDATION_COUNT)
    except LabelsetsError as error:
        if is_main_process():
            logger.warning("Not validating on the sources' validation subsets: %s", error)
    return Validation([])


def _ensure_evaluable(dataset: Dataset, run: RunManifest) -> Dataset:
    ensure_no_model_labels(dataset)
    TASKS[run.settings.task].validate_ground_truth(ensure_image_files(dataset), run.taxonomy)
    fingerprints = compute_fingerprints([dataset.image_path(row) for row in range(len(dataset))])
    if errors := [error for error in fingerprints if isinstance(error, str)]:
        raise LabelsetsError(f"{errors[0]}; validation needs every image")
    return dataset
