"""Find the validation subsets of the sources that a dataset was loaded from."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from ..data.dataset import Dataset
from ..data.taxonomy import NameIndex
from ..errors import LabelsetsError, MissingSubsetError
from ..formats.yolo.layout import CONFIG_SUFFIXES
from ..merge.concatenation import merge
from . import mix
from .loader import expand_split, list_entries, read_source

log = logging.getLogger(__name__)


def load_validation_subsets(dataset: Dataset) -> Dataset | None:
    """Return the merged validation subsets of the paths that `dataset` was loaded from, or None if none has one.

    A subset that cannot be read is skipped with a warning. Raise LabelsetsError if a mix file's edits do not apply.
    """
    if dataset.origin is None:
        return None
    entries, subsets, training_paths = [], [], None
    for entry in list_entries(dataset.origin.paths):
        path = Path(entry.path)
        if not (path.is_dir() or (path.is_file() and path.suffix.lower() in CONFIG_SUFFIXES)):
            continue  # any other file is a single subset
        try:
            with _silence_readers():
                images = entry.images or dataset.origin.images
                parts = [read_source(part_path, images, "val") for part_path in expand_split(path, "val")]
            training_paths = training_paths or _list_image_paths(dataset)
            # A reader returns the training images if it has nothing else.
            parts = [part for part in parts if not _list_image_paths(part) <= training_paths]
        except MissingSubsetError:
            continue
        except LabelsetsError as error:
            log.warning("Not validating on %s: %s", path, error)
            continue
        entries += [entry] * len(parts)
        subsets += parts
    if not subsets:
        return None
    # An absent class may belong to a source without a validation subset. It then has no objects, and so no AP.
    names = NameIndex(list({name: None for subset in subsets for name in subset.classes}))
    targets = {name for entry in entries for name in entry.rename.values()}
    entries = [replace(e, absent=[n for n in e.absent if n in targets or names.find(n) >= 0]) for e in entries]
    subsets = mix.apply_entries(entries, subsets, "val")
    return subsets[0] if len(subsets) == 1 else merge(*subsets, role="val")


def _list_image_paths(dataset: Dataset) -> set[Path]:
    return {dataset.image_path(row) for row in range(len(dataset))}


@contextmanager
def _silence_readers() -> Iterator[None]:
    """The readers' messages assume that the user asked for the subset."""
    reader_log = logging.getLogger("labelsets.formats")
    previous_level = reader_log.level
    reader_log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        reader_log.setLevel(previous_level)
