"""Parse config overrides from a file or from KEY=VALUE arguments."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from ..errors import LabelsetsError
from ..utils.paths import StrPath
from ..utils.yaml import parse_yaml, read_yaml
from .config import flatten_config, flatten_mapping, migrate_settings

# A run stores the input size and the views that it chose, so they are not chosen again.
FIXED_INPUT_OVERRIDES = {"input.adaptive_pixels": 0, "input.view_megapixels": 0}


def read_overrides(path: StrPath) -> dict[str, Any]:
    """Return dotted overrides from a YAML or JSON file, or from a run's `config.json`."""
    path = Path(path)
    document = _read_json(path) if path.suffix.lower() == ".json" else read_yaml(path, typed=True, max_aliases=0) or {}
    if isinstance(document, dict) and "labelsets_run_format" in document:
        try:
            return flatten_config(migrate_settings(document.get("settings"))) | FIXED_INPUT_OVERRIDES
        except msgspec.ValidationError as error:
            raise LabelsetsError(f"{path}: {error}") from error
    if isinstance(document, dict):
        document = document.get("settings", document)
    if not isinstance(document, dict):
        raise LabelsetsError(f"{path}: expected settings, as `name: value` lines")
    try:
        return flatten_mapping(document)
    except RecursionError:
        raise LabelsetsError(f"{path}: is nested too deeply") from None


def parse_override(argument: str) -> tuple[str, Any]:
    key, separator, value = argument.partition("=")
    if not separator:
        raise LabelsetsError(f"expected KEY=VALUE, not {argument!r}")
    return key.strip(), parse_yaml(value, f"the value of {key.strip()}", typed=True, max_aliases=0)


def _read_json(path: Path) -> Any:
    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise LabelsetsError(f"{path}: '{key}' is given twice")
        return dict(pairs)

    try:
        return json.loads(path.read_bytes(), object_pairs_hook=build_object)
    except ValueError as error:
        raise LabelsetsError(f"{path}: not valid JSON: {error}") from error
    except RecursionError:
        raise LabelsetsError(f"{path}: is nested too deeply") from None
