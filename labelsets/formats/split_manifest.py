"""The `split.json` manifest of a split directory."""

import json
from pathlib import Path
from typing import Any

import msgspec

from ..errors import LabelsetsError, MissingSubsetError

MANIFEST_NAME = "split.json"


class OriginalDataset(msgspec.Struct):
    checksum: str
    paths: list[str]  # relative to the split directory, as is `image_folder`
    image_folder: str | None


class Provenance(msgspec.Struct):
    original: OriginalDataset


class PartList(msgspec.Struct):
    train: list[Any]


class ClassRetention(msgspec.Struct):
    kept: int
    lost: int


class SplitRetention(msgspec.Struct):
    share_lost: float
    classes: dict[str, ClassRetention]


def list_part_files(directory: Path, role: str) -> list[Path]:
    """Return the training or validation files of a split directory."""
    paths = [directory / f"{role}_{part}.json" for part in range(max(1, len(read_manifest(directory, PartList).train)))]
    if role == "val" and not any(path.exists() for path in paths):
        raise MissingSubsetError(
            f"{directory} has no validation parts; split with --val DATA, or pass the validation data"
        )
    if missing := [path for path in paths if not path.exists()]:
        raise LabelsetsError(f"{missing[0]} is missing from its split")
    return paths


def read_manifest[T](directory: Path, schema: type[T]) -> T:
    """Return the fields of the manifest in `directory` that the struct `schema` declares."""
    try:
        return msgspec.convert(json.loads((directory / MANIFEST_NAME).read_bytes()), schema)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise LabelsetsError(f"{directory / MANIFEST_NAME} is not a valid split manifest: {error}") from error
