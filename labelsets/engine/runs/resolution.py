"""Resolve a preset and overrides to a `Config`, and compare the configs of two runs."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from msgspec.structs import replace

from ...errors import LabelsetsError
from ..config import OPERATIONAL_KEYS, PRESETS, Config, apply_overrides, flatten_config, flatten_mapping
from .directory import RunManifest


def resolve_config(preset: str | None, overrides: Mapping[str, Any], defaults: Mapping[str, Any] = {}) -> Config:
    """Apply `defaults` and then the user's `overrides` to `preset`, which by default depends on the device."""
    overrides = flatten_mapping(overrides)
    preset = preset or ("gpu" if torch.cuda.is_available() and overrides.get("device") != "cpu" else "cpu")
    if preset not in PRESETS:
        raise LabelsetsError(f"there is no preset {preset!r}; choose from {', '.join(PRESETS)}")
    config = apply_overrides(PRESETS[preset](), defaults)
    if "epochs" in overrides:
        config = replace(config, min_steps=0)  # an explicit epoch count is not extended
    return apply_overrides(config, overrides)


def get_resume_invariants(config: Config) -> dict[str, Any]:
    """Return the settings that affect what a run computes."""
    return {
        key: value
        for key, value in flatten_config(config).items()
        if key not in OPERATIONAL_KEYS and (config.with_masks or not key.startswith("masks."))
    }


def find_differences(stored: RunManifest, current: RunManifest, method_names: Iterable[str]) -> list[str]:
    """Return the changes that prevent `current` from resuming `stored`. Other methods' settings are ignored."""
    old, new = flatten_config(stored.settings), get_resume_invariants(current.settings)
    unused = tuple(f"{name.replace('-', '_')}." for name in method_names if name != current.settings.method)
    changes = [f"{key} ({old[key]} → {new[key]})" for key in new if old[key] != new[key] and not key.startswith(unused)]
    changes += ["the classes"] * (stored.classes != current.classes)
    parts = current.data | stored.data
    return changes + [f"the {part}" for part in parts if stored.data.get(part) != current.data.get(part)]
