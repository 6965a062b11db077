"""Load any DATA argument: a dataset in a supported format, a split directory or a mix file."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ..data.dataset import Dataset, Origin
from ..data.validation import repair_image_sizes
from ..errors import LabelsetsError
from ..formats import FORMATS
from ..formats.discovery import find_annotation_file
from ..formats.split_manifest import MANIFEST_NAME, list_part_files
from ..merge.concatenation import merge
from ..utils.names import SUBSETS
from ..utils.paths import StrPath
from ..utils.progress import show_status
from . import mix


def load(*paths: StrPath, images: StrPath | None = None, role: str = "train") -> Dataset:
    """Read and merge the datasets at `paths`: annotation files or directories, split directories or mix files.

    `images` is the image directory, for images that are not at a standard location. `role="val"` reads ground truth:
    the validation subset of a path that has subsets, with classes that have no objects kept in C⁺.

    Raise LabelsetsError if a path does not exist, has no supported format or contains invalid annotations.
    """
    datasets = load_each(*paths, images=images, role=role)
    dataset = datasets[0] if len(datasets) == 1 else merge(*datasets, role=role)
    # A symlink to a file is not followed, because its name and directory determine the format and the image search.
    resolved = (path.resolve() if path.is_dir() else path.parent.resolve() / path.name for path in map(Path, paths))
    return replace(dataset, origin=Origin(tuple(resolved), None if images is None else Path(images).resolve()))


@show_status("Reading")
def load_each(
    *paths: StrPath, images: StrPath | None = None, role: str = "train", repair_sizes: bool = True
) -> list[Dataset]:
    """Return the datasets that `load` merges: one per path, per part of a split and per source of a mix file."""
    if role not in SUBSETS:
        raise LabelsetsError(f"role must be 'train' or 'val', not '{role}'")
    if not paths:
        raise LabelsetsError("at least one dataset path is required")
    entries = [entry.with_path(path) for entry in list_entries(paths) for path in expand_split(Path(entry.path), role)]
    datasets = [read_source(Path(entry.path), entry.images or images, role) for entry in entries]
    datasets = mix.apply_entries(entries, datasets, role)
    return [repair_image_sizes(dataset, best_effort=True) for dataset in datasets] if repair_sizes else datasets


def list_entries(paths: Iterable[StrPath]) -> list[mix.Entry]:
    """Return the sources of each mix file in `paths`, and an entry without edits for each other path."""
    entries = []
    for path in map(Path, paths):
        entries += mix.read_entries(path) if mix.is_mix_file(path) else [mix.Entry(str(path))]
    return entries


def expand_split(path: Path, role: str) -> list[Path]:
    if not path.exists():
        raise LabelsetsError(f"{path}: no such file or directory")
    return list_part_files(path, role) if (path / MANIFEST_NAME).is_file() else [path]


def read_source(path: Path, images: StrPath | None, role: str) -> Dataset:
    if images is not None and not Path(images).is_dir():
        raise LabelsetsError(f"{images}: no such image directory")
    for format_ in FORMATS.values():
        if format_.detect(path):
            return format_.read(path, None if images is None else Path(images), role)
    if path.is_dir():
        return read_source(find_annotation_file(path, role), images, role)
    descriptions = "; ".join(format_.description for format_ in FORMATS.values())
    raise LabelsetsError(f"{path}: not a supported format; expected {descriptions}; a split directory; or a mix file")
