"""Locate a dataset's files. Every reader searches for its images through this module.

A search may find a file that was moved. It never resolves two files to one, or a subset to another subset's files.
"""

import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path, PurePosixPath

import numpy as np

from ..data.tables import make_text_column
from ..errors import LabelsetsError, MissingSubsetError
from ..images.io import IMAGE_SUFFIXES, is_image_name
from ..utils.messages import format_truncated_list
from ..utils.names import GENERIC_DIRECTORIES, SUBSET_NAMES, SUBSETS, split_words

log = logging.getLogger(__name__)

SAMPLE_SIZE = 16  # images probed per directory
NOT_UTF8 = re.compile(r"[\udc80-\udcff]")
SUBSET_ALIASES = {"train": SUBSETS["train"], "val": ("val", "valid", "validation"), "test": ("test", "testing")}
# File stems that an annotation tool uses for every export.
GENERIC_STEMS = {
    *("_annotations.coco", "_annotations", "annotations", "detections"),
    *("instances", "instances_default", "labels", "result"),
}


def list_names(directory: Path, suffixes: tuple[str, ...]) -> list[str]:
    """Return the unsorted names in `directory` that end in one of `suffixes`, ignoring case, except hidden ones."""
    names = os.listdir(directory) if directory.is_dir() else []  # noqa: PTH208 (Path objects are ten times slower)
    listing = f"/{'/'.join(names)}/"
    if "/." in listing or listing.count(f"{suffixes[0]}/") < len(names):
        names = [name for name in names if name.lower().endswith(suffixes) and name[0] != "."]
    if not listing.isascii() and (invalid_name := next(filter(NOT_UTF8.search, names), None)):
        raise LabelsetsError(f"{directory}: the file name {invalid_name!a} is not UTF-8; rename the file")
    return names


def list_files(directory: Path, suffix: str, *, recursive: bool = False) -> list[str]:
    """Return the sorted paths, relative to `directory`, of the files that end in `suffix`."""
    names = sorted(list_names(directory, (suffix,)))
    for subdirectory in list(walk_directories(directory))[1:] if recursive else ():
        prefix = subdirectory.relative_to(directory).as_posix()
        names += [f"{prefix}/{name}" for name in list_files(subdirectory, suffix)]
    return names


def list_images(directory: Path) -> list[str]:
    return sorted(list_names(directory, IMAGE_SUFFIXES))


def has_file(directory: Path, suffix: str) -> bool:
    if not directory.is_dir():
        return False
    with os.scandir(directory) as entries:
        return any(entry.name.lower().endswith(suffix) and entry.name[0] != "." for entry in entries)


def walk_directories(directory: Path) -> Iterator[Path]:
    """Yield `directory` and its descendants, except hidden ones and symlinks to an ancestor."""
    if not directory.is_dir():
        return
    yield directory
    with os.scandir(directory) as entries:
        names = sorted(entry.name for entry in entries if entry.is_dir() and entry.name[0] != ".")
    for name in names:
        if not directory.resolve().is_relative_to((directory / name).resolve()):
            yield from walk_directories(directory / name)


def get_source_name(directory: Path, subset: str = "") -> str:
    """Name a source after the innermost directory that identifies it, and its subset: `voc2007_trainval`."""
    parts = list(directory.resolve().parts[1:])
    while len(parts) > 1 and parts[-1].lower() in GENERIC_DIRECTORIES:
        generic_name = parts.pop()
        if not subset and generic_name.lower() in SUBSET_NAMES:
            subset = generic_name
    return "_".join(filter(None, [*parts[-1:], subset])) or "dataset"


def get_file_source_name(path: Path) -> str:
    """Name a source after its annotation file or, if that has a generic name, after its directory."""
    return get_source_name(path.resolve().parent) if path.stem.lower() in GENERIC_STEMS else path.stem


def get_subset(name: str) -> str:
    """Return "train", "val" or "test" for a name such as `instances_val2017`, or "" if it names no subset."""
    words = split_words(name)
    return next((subset for word in words[::-1] for subset, aliases in SUBSET_ALIASES.items() if word in aliases), "")


def find_annotation_file(directory: Path, role: str) -> Path:
    """Return the COCO file for `role` in `directory`, in the layouts of COCO, Roboflow and CVAT."""
    for subdirectory in (".", "annotations", *SUBSET_ALIASES[role]):
        paths = [directory / subdirectory / name for name in list_files(directory / subdirectory, ".json")]
        if len(paths) == 1:
            if get_subset(paths[0].stem) == "train" and role == "val":
                log.warning("%s: has only %s, so these are its training images", directory, paths[0].name)
            return paths[0]
        matches = [path for path in paths if get_subset(path.stem) == role]
        matches = [path for path in matches if "instances" in split_words(path.stem)] or matches
        if len(matches) == 1:
            log.info("%s: reading %s", directory, matches[0].relative_to(directory))
            return matches[0]
        if paths:
            raise LabelsetsError(f"{directory} has several JSON files; pass one of {format_truncated_list(paths, 3)}")
    raise MissingSubsetError(
        f"{directory}: has no COCO, VOC or YOLO annotations and no split; for a CSV, pass the file"
    )


def get_search_directories(annotation_path: Path) -> list[Path]:
    """List the directories in which exporters store the images of an annotation file, the most specific first."""
    parent, words = annotation_path.absolute().parent, annotation_path.stem.split("_")
    aliases = SUBSET_ALIASES.get(get_subset(annotation_path.stem), ())
    names = ["_".join(words[start:]) for start in range(len(words))]  # instances_train2017, train2017
    names += [pattern.format(alias) for pattern in ("{}", "{}_images", "images_{}") for alias in aliases]
    # The next level up belongs to the dataset only if the file is in an annotation directory.
    roots = [parent, parent.parent] if parent.name.lower().startswith(("ann", "label", "json", "csv")) else [parent]
    specific = [root / prefix / name for root in roots for prefix in ("", "images", "data") for name in names]
    generic = [root / name for root in roots for name in ("", "images", "data", "JPEGImages")]
    return [directory for directory in dict.fromkeys(specific + generic) if directory.is_dir()]


def split_path(path: str) -> tuple[str, ...]:
    """Return the components of a POSIX or Windows path."""
    return PurePosixPath(path.replace("\\", "/")).parts


def list_tails(parts: Sequence[str], root: Path, *, has_other_subsets: bool = True) -> list[tuple[str, ...]]:
    """List the trailing components of the path `parts` that may be under `root` after a move, from longest to empty.

    A tail is omitted if it gains another subset's name or, if `has_other_subsets`, loses a held-out subset's name.
    """

    def get_innermost_subset(names: Sequence[str]) -> str:
        for parent, name in reversed(list(zip(["", *names], names, strict=False))):
            is_user_name = parent.lower() in ("home", "users")
            if re.sub(r"\d*(\.txt)?$", "", name.lower()) in SUBSET_NAMES and not is_user_name:
                return get_subset(name)
        return ""

    subset, root_parts = get_innermost_subset(parts), root.resolve().parts[-2:]
    may_lose_name = subset == "train" or not has_other_subsets
    allowed_subsets = (subset, *[""] * may_lose_name) if subset else ("", *SUBSET_ALIASES)
    tails = [tuple(parts[start:]) for start in range(1, len(parts) + 1)]
    return [tail for tail in tails if get_innermost_subset([*root_parts, *tail]) in allowed_subsets]


def sample_evenly[T: (range, list, np.ndarray)](items: T) -> T:
    return items[:: max(1, len(items) // SAMPLE_SIZE)]


def locate_files(
    names: np.ndarray, directories: Sequence[Path], user_directory: Path | None, annotation_path: Path
) -> tuple[Path | None, np.ndarray]:
    """Return the directory that contains the files `names`, or None, and their paths in it.

    `user_directory` is searched after `directories`. A stale path is replaced by its longest tail that exists.
    """

    def find_tail(root: Path, stale_directory: str, probes: list[str]) -> tuple[str, ...] | None:
        """Return the tail of `stale_directory` under which `root` contains any of `probes`."""
        parts = split_path(stale_directory)
        tails = [parts[start:] for start in range(1, len(parts) + 1)]
        if root != user_directory:
            tails = list_tails(parts, root, has_other_subsets=has_other_subsets())
        return next((tail for tail in tails if any(_probe_files(root.joinpath(*tail), probes))), None)

    has_other_subsets = cache(lambda: len(list_names(annotation_path.parent, (annotation_path.suffix.lower(),))) > 1)
    sample = [name.replace("\\", "/") for name in sample_evenly(names).tolist()]
    roots = [directory for directory in (*directories, user_directory) if directory and directory.is_dir()]
    counts = [sum(_probe_files(root, sample)) for root in roots]
    if not any(counts):
        split_names = [name.rpartition("/") for name in sample]
        counts = [sum(find_tail(root, head, [name]) is not None for head, _, name in split_names) for root in roots]
    if not any(counts):
        return None, names
    root = roots[counts.index(max(counts))]
    if user_directory and root.resolve() != user_directory.resolve() and any(_probe_files(user_directory, sample)):
        message = "%s: using the images in %s, not those in %s; 'images' in a mix file overrides this"
        log.warning(message, annotation_path, root, user_directory)

    paths = np.strings.replace(names, "\\", "/")
    if (np.strings.find(paths, "/") < 0).all():
        return root, names
    if not (new_paths := _shorten_stale_paths(paths.tolist(), root, partial(find_tail, root))):
        return root, names
    # Files that differ only in their stale directories remain missing.
    use_counts = Counter(new for new, _ in {(new_paths.get(row, old), old) for row, old in enumerate(paths.tolist())})
    new_paths = {row: path for row, path in new_paths.items() if use_counts[path] == 1}
    if not new_paths and not any(_probe_files(root, sample)):
        return None, names
    message = "%s: %s image paths are stale, so the files with those names in %s are used"
    log.info(message, annotation_path, f"{len(new_paths):,}", root)
    names = names.copy()
    names[np.array([*new_paths], np.int64)] = make_text_column([*new_paths.values()])
    return root, names


def _shorten_stale_paths(
    paths: list[str], root: Path, find_tail: Callable[..., Sequence[str] | None]
) -> dict[int, str]:
    """Return the new path for each row whose directory was moved within `root`."""
    files_by_directory: dict[str, list[tuple[int, str]]] = {}
    for row, path in enumerate(paths):
        directory, _, name = path.rpartition("/")
        files_by_directory.setdefault(directory, []).append((row, name))
    new_paths: dict[int, str] = {}
    for directory, files in files_by_directory.items():
        probes = [name for _, name in sample_evenly(files)]
        is_stale = directory and not any(_probe_files(root / directory, probes))
        if is_stale and (tail := find_tail(directory, probes)) is not None:
            new_paths |= {row: "/".join([*tail, name]) for row, name in files}
    return new_paths


def _probe_files(directory: Path, names: Iterable[str]) -> Iterator[bool]:
    """Yield whether each file exists. Before Python 3.14, `Path.is_file` raises for a name that is too long."""
    return (os.path.isfile(directory / name) for name in names)  # noqa: PTH113


def remove_image_suffix(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def find_images(directories: Iterable[Path | None], keys: Sequence[str]) -> tuple[Path | None, list[str | None]]:
    """Return the first of `directories` that has the most images for `keys`, and each one's path there, or None.

    A key is a relative path, with or without a suffix. It also matches a file that has another image suffix.
    """
    prefixes = {key.rpartition("/")[0] for key in keys if "/" in key}
    best: tuple[Path | None, list[str | None]] = None, [None] * len(keys)
    for directory in filter(None, dict.fromkeys(directories)):
        names = list_names(directory, IMAGE_SUFFIXES)
        names += [f"{prefix}/{name}" for prefix in prefixes for name in list_names(directory / prefix, IMAGE_SUFFIXES)]
        by_stem = {name.rpartition(".")[0]: name for name in names}
        if len(by_stem) < len(names):  # for equal stems, the earliest of IMAGE_SUFFIXES takes precedence
            names.sort(key=lambda name: (IMAGE_SUFFIXES.index(name[name.rfind(".") :].lower()), name), reverse=True)
            by_stem = {name.rpartition(".")[0]: name for name in names}
        matches = list(map(by_stem.get, keys))
        if names and None in matches:
            by_name = {name: name for name in names}
            matches = [by_name.get(key) or by_stem.get(key) or by_stem.get(remove_image_suffix(key)) for key in keys]
        if None not in matches:
            return directory, matches
        if matches.count(None) < best[1].count(None):
            best = directory, matches
    return best


def pair_label_files(image_names: Sequence[str], label_names: Sequence[str]) -> list[str | None]:
    """Return each image's label file, `a.png.txt` or `a.txt`, or None. Case, URL escapes and separators may differ."""
    by_stem = {name.rpartition(".")[0]: name for name in label_names}
    paired = [by_stem.get(name) or by_stem.get(name.rpartition(".")[0]) for name in image_names]
    if None in paired and (orphans := set(label_names).difference(paired)):
        orphans_by_key: dict[tuple[str, ...], list[str]] = {}
        for name in orphans:
            orphans_by_key.setdefault(split_file_name(name.rpartition(".")[0]), []).append(name)
        unpaired_rows = [row for row, label in enumerate(paired) if label is None]
        keys = {row: split_file_name(image_names[row].rpartition(".")[0]) for row in unpaired_rows}
        key_counts = Counter(keys.values())
        for row, key in keys.items():
            if key_counts[key] == 1 and len(matches := orphans_by_key.get(key, [])) == 1:
                paired[row] = matches[0]
    return paired


def split_file_name(stem: str) -> tuple[str, ...]:
    """Return the words of `stem`, without the parts that tools change: case, URL escapes, separators, image suffix."""
    from urllib.parse import unquote

    text = unicodedata.normalize("NFC", unquote(stem)).casefold()
    return tuple(re.split(r"[\W_]+", remove_image_suffix(text) if is_image_name(text) else text))
