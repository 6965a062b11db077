"""Load a run of any task."""

from collections.abc import Mapping
from typing import Any

from ...utils.paths import StrPath
from ..runs.directory import read_manifest
from .detector import Detector
from .predictor import locate_run
from .segmenter import Segmenter


def load_model(path: StrPath, settings: Mapping[str, Any] | None = None) -> Detector | Segmenter:
    """Load the run at `path` as a `Detector` or a `Segmenter`. `settings` and the errors are those of their `load`."""
    task = read_manifest(locate_run(path)[0]).settings.task
    return (Detector if task == Detector.task else Segmenter).load(path, settings)
