"""The files in a run directory. They are safetensors and JSON, so loading a run never executes code."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

import msgspec
import numpy as np
import safetensors.torch
import torch
from msgspec.structs import replace
from torch import Tensor

from ...data.dataset import Dataset
from ...data.taxonomy import SourceClasses, Taxonomy, migrate_flat_renames
from ...errors import LabelsetsError
from ...utils.parallel import map_parallel
from ...utils.paths import atomic_output
from ..config import Config, migrate_settings

RUN_FORMAT = 1
CONFIG_FILE, METRICS_FILE, FINGERPRINTS_FILE = "config.json", "metrics.jsonl", "trained_on.safetensors"
WEIGHTS_FILE, BEST_WEIGHTS_FILE, CHECKPOINT_FILE = "model.safetensors", "best.safetensors", "checkpoint.safetensors"


class RunManifest(msgspec.Struct, kw_only=True, frozen=True):
    """A run's `config.json`. The field names are stored keys."""

    labelsets_run_format: int = RUN_FORMAT
    settings: Config
    classes: tuple[str, ...]
    sources: tuple[SourceClasses, ...] = ()  # each source's class names, if a mix file renamed any
    label_sets: dict[str, tuple[str, ...]]
    networks: list[list[list[int]]]  # for each model, the labels of each of its heads
    data: dict[str, str]  # a digest of each part of the training data, so that a resume error can name what changed

    @property
    def taxonomy(self) -> Taxonomy:
        return Taxonomy(self.classes, self.sources)


class _ManifestHeader(msgspec.Struct):
    labelsets_run_format: int
    renames: msgspec.Raw = msgspec.Raw(b"{}")  # a run may have this table, which names no source, instead of `sources`


def read_manifest(directory: Path) -> RunManifest:
    path = directory / CONFIG_FILE
    if not path.is_file():
        raise LabelsetsError(f"{directory} is not a run: it has no {CONFIG_FILE}")
    try:
        header = msgspec.json.decode(text := path.read_bytes(), type=_ManifestHeader)
        if (version := header.labelsets_run_format) > RUN_FORMAT:
            raise LabelsetsError(f"{path} has run format {version}; this release reads up to {RUN_FORMAT}")
        document = msgspec.json.decode(text)
        run = msgspec.convert(document | {"settings": migrate_settings(document.get("settings"))}, RunManifest)
        renames = msgspec.json.decode(header.renames, type=dict[str, str])
    except msgspec.DecodeError as error:
        raise LabelsetsError(f"{path}: {error}") from error
    sources = (migrate_flat_renames(*label_set, renames) for label_set in run.label_sets.items())
    return replace(run, sources=tuple(sources)) if renames else run


def write_manifest(directory: Path, run: RunManifest) -> None:
    write_file(directory / CONFIG_FILE, msgspec.json.format(msgspec.json.encode(run)) + b"\n")


def write_file(path: Path, content: bytes) -> None:
    """Replace `path` atomically, after syncing `content` to disk. A crash or a full disk leaves the old file."""
    try:
        with atomic_output(path, replace=True) as temporary_path, temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise LabelsetsError(f"cannot write {path}: {error.strerror}; what was saved before is intact") from error


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    write_file(path, safetensors.torch.save({name: value.contiguous() for name, value in tensors.items()}))


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise LabelsetsError(f"{path} is corrupt: {error}") from error


def hash_image_files(dataset: Dataset) -> np.ndarray:
    """Return a fingerprint of each image file's content."""

    def hash_file(row: int) -> bytes:
        with dataset.image_path(row).open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()[:8]

    return np.frombuffer(b"".join(map_parallel(hash_file, range(len(dataset)), 512, "Hashing images")), "<i8")


def hash_image_names(dataset: Dataset) -> np.ndarray:
    """Return a fingerprint of each image's stem and size, the other kind that a stored run may contain."""
    images = zip(dataset.images.file_name.tolist(), dataset.images.sizes.tolist(), strict=True)
    keys = (f"{PureWindowsPath(name).stem} {width} {height}".encode() for name, (width, height) in images)
    return np.frombuffer(b"".join(hashlib.blake2b(key, digest_size=8).digest() for key in keys), "<i8")


def write_fingerprints(directory: Path, fingerprints: np.ndarray) -> None:
    write_tensors(directory / FINGERPRINTS_FILE, {"fingerprints": torch.from_numpy(np.unique(fingerprints))})


def read_fingerprints(directory: Path) -> np.ndarray:
    """Return the fingerprints of the run's training images."""
    return read_tensors(directory / FINGERPRINTS_FILE)["fingerprints"].numpy()


def add_prefix(prefix: object, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": value for name, value in tensors.items()}


def strip_prefix(prefix: object, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the entries whose keys have `prefix`, without it."""
    return {name.removeprefix(f"{prefix}."): value for name, value in tensors.items() if name.startswith(f"{prefix}.")}
