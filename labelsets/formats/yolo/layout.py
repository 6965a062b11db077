"""Resolve a YOLO path and a role to class names and image groups. A config is a `data.yaml` or an `obj.data`."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

from ...data.dataset import validate_limit
from ...errors import LabelsetsError, MissingSubsetError
from ...images.io import is_image_name
from ...utils.names import SUBSET_NAMES, SUBSETS, get_basename
from ...utils.yaml import NULL_SCALARS, read_yaml
from .. import discovery, files
from .groups import ImageGroup, get_label_directory, group_listed_images, read_groups
from .names import CLASS_NUMBER, find_name_file, parse_numbered_names, read_name_file

log = logging.getLogger(__name__)

type YoloConfig = dict[str, Any]

CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
ABSOLUTE_PATH = re.compile(r"[/\\]|[A-Za-z]:")


@dataclass
class Layout:
    root: Path  # the directory of the file that names the classes
    subset: str
    names: dict[int, str]
    groups: list[ImageGroup]
    has_keypoints: bool
    has_names: bool  # false if the config has only a class count


def find_layout(path: Path, images: Path | None, role: str) -> Layout:
    """Return the layout for `path`: a config, an image list, a dataset's directory or one subset's directory."""
    if path.is_dir():
        path = _find_config(path) or _find_subset_path(path, role)
    if path.suffix.lower() in CONFIG_SUFFIXES and not path.is_dir():
        config, root = _read_config(path), path.parent
        if (subset := _get_subset_key(config, role)) is None:
            raise MissingSubsetError(f"{path}: has no '{role}'; add it, or give the directory of the subset to read")
        groups = _read_subset(config, path, subset, images)
        _validate_relocations(groups, config, path, subset, images)
        names = _read_class_names(config, path)
        if role == "val" and config[subset] == config.get("train"):
            log.warning("%s: its '%s' equals its 'train', so these are the training images", path, subset)
    else:
        root, names, config = _find_class_names(path)
        subset, groups = "" if path.is_dir() else path.stem, list(read_groups(path, root, images))
        _validate_relocations(groups, {}, path, subset, images)
    subset = subset or next((part for part in path.resolve().parts[:-3:-1] if part.lower() in SUBSET_NAMES), "")
    has_names = "nc" not in config or "names" in config or find_name_file(root) is not None
    return Layout(root, subset, names, groups, "kpt_shape" in config, has_names)


def is_yolo_directory(root: Path) -> bool:
    """Return whether `root` has a config, class names or label files. A .txt file may be a README, so it is read."""
    if _find_config(root) or find_name_file(root):
        return True
    directories = [get_label_directory(root), root, *(root / name / "labels" for name in ("", *SUBSET_NAMES))]
    directories += [root / "labels" / name for name in SUBSET_NAMES]
    return any(
        files.LABEL_LINE.match(content.decode(errors="replace"))
        for directory in filter(Path.is_dir, directories)
        for content in files.read_small_files(directory, discovery.list_files(directory, ".txt")[:20])
    )


def is_image_list(path: Path) -> bool:
    return path.is_file() and is_image_name(get_basename(next(iter(files.read_list(path)), "")))


def is_config(path: Path) -> bool:
    return path.suffix.lower() in CONFIG_SUFFIXES and not {"names", "nc", "train"}.isdisjoint(_read_config(path))


def _find_config(directory: Path) -> Path | None:
    standard_paths = (directory / name for name in ("data.yaml", "dataset.yaml", "obj.data"))
    other_paths = (directory / name for suffix in CONFIG_SUFFIXES for name in discovery.list_files(directory, suffix))
    return next(chain(filter(Path.is_file, standard_paths), filter(is_config, other_paths)), None)


def _read_config(path: Path) -> YoloConfig:
    if path.suffix.lower() == ".data":
        pairs = (line.partition("=") for line in files.read_lines(path) if line[0] not in "#;")
        return {key.strip(): value.strip() for key, _, value in pairs}
    if not isinstance(config := read_yaml(path), dict):
        raise LabelsetsError(f"{path}: must be a mapping with keys such as 'train' and 'names'")
    return {key: value for key, value in config.items() if value not in (*NULL_SCALARS, [])}


def _get_subset_key(config: YoloConfig, role: str) -> str | None:
    return next((key for key in SUBSETS[role] if config.get(key) and key != "trainval"), None)


def _get_entries(config: YoloConfig, path: Path, key: str) -> dict[str, tuple[str, ...]]:
    """Map each path that `key` lists to its components, prefixed with those of the config's `path`."""
    prefix, entries = config.get("path", ""), config[key] if isinstance(config[key], list) else [config[key]]
    if not all(isinstance(text, str) for text in (prefix, *entries)):
        raise LabelsetsError(f"{path}: '{key}' must be a path or a list of paths, and 'path' a path")
    if prefix and not (path.parent / prefix).is_dir() and Path(prefix).is_dir():
        prefix = str(Path(prefix).resolve())  # Ultralytics resolves it against the working directory
    return {
        entry: discovery.split_path(entry if ABSOLUTE_PATH.match(entry) or not prefix else f"{prefix}/{entry}")
        for entry in entries
    }


def _read_subset(config: YoloConfig, path: Path, key: str, images: Path | None) -> list[ImageGroup]:
    """Return the groups of the directories, image lists and image files that `key` names."""
    entries, root = _get_entries(config, path, key), path.parent
    all_paths = list(entries.values())
    for other_key in filter(None, (_get_subset_key(config, role) for role in SUBSETS)):
        with suppress(LabelsetsError):
            all_paths += _get_entries(config, path, other_key).values()
    # If no path exists, the entire dataset was moved, and all its paths lose the same prefix.
    was_moved = not any(_has_images_or_labels(root.joinpath(*parts)) for parts in all_paths)
    prefix_length = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*all_paths, strict=False)))) * was_moved

    groups, image_files = [], []
    for entry, parts in entries.items():
        if is_image_name(get_basename(entry)) and not root.joinpath(*parts).is_dir():
            image_files.append(Path(*parts).as_posix())
            continue
        location = next(filter(_has_images_or_labels, _iter_locations(parts, root, prefix_length, was_moved)), None)
        if location is None:
            raise LabelsetsError(f"{path}: its '{key}', {entry}, does not exist, as written or in {root}")
        if location.resolve() == Path(location.resolve().anchor):
            raise LabelsetsError(f"{path}: its '{key}', {entry}, is the file system root; give the image directory")
        for group in read_groups(location if location.exists() else get_label_directory(location), root, images):
            is_relocated = group.is_relocated or location != root.joinpath(*parts)
            groups.append(replace(group, declared_path=group.declared_path or entry, is_relocated=is_relocated))
    return [*groups, *group_listed_images(image_files, path, root, images)]


def _iter_locations(parts: tuple[str, ...], root: Path, prefix_length: int, was_moved: bool) -> Iterator[Path]:
    """Yield the candidates for a path in a config: as written, like Ultralytics, and then its tails under `root`."""
    yield root.joinpath(*parts)
    for tail in discovery.list_tails(parts, root):
        removed = parts[: len(parts) - len(tail)]
        # For paths in the config's directory, Roboflow writes ../train/images, and Darknet writes data/train.txt.
        is_known_prefix = removed in (("..",), ("data",)) or removed[-1] == root.resolve().name
        # A path from another machine may also be shortened to a tail that still names its subset.
        is_known_prefix |= bool(ABSOLUTE_PATH.match(parts[0]) and discovery.get_subset("/".join(tail)))
        if (tail and len(removed) <= prefix_length) or is_known_prefix:
            yield root.joinpath(*tail)
    if was_moved:
        yield root.resolve().parent.joinpath(*parts)  # cfg/obj.data names data/train.txt


def _has_images_or_labels(location: Path) -> bool:
    return location.exists() or get_label_directory(location).is_dir()


def _validate_relocations(
    groups: list[ImageGroup], config: YoloConfig, path: Path, key: str, images: Path | None
) -> None:
    """Raise if a search resolved a missing path to images that another path names, in any subset."""
    if not (relocated := [group for group in groups if group.is_relocated and group.image_directory]):
        return
    all_groups, groups_by_directory = list(groups), defaultdict(list)
    for other_key in (name for name in SUBSET_NAMES if name != key and name in config):
        with suppress(LabelsetsError):
            all_groups += _read_subset(config, path, other_key, images)
    for group in all_groups:
        groups_by_directory[(group.image_directory or path).resolve()].append(group)
    for group in relocated:
        for other in groups_by_directory[(group.image_directory or path).resolve()]:
            if other.declared_path != group.declared_path and not set(other.file_names).isdisjoint(group.file_names):
                raise LabelsetsError(
                    f"{path}: {group.declared_path} does not exist, and the images with those names in "
                    f"{group.image_directory} belong to {other.declared_path or '.'}; correct the path"
                )


def _read_class_names(config: YoloConfig, path: Path) -> dict[int, str]:
    if (names := config.get("names")) is None:
        if name_file := find_name_file(path.parent):
            return read_name_file(name_file)
        if CLASS_NUMBER.fullmatch(class_count := str(config.get("nc"))):
            validate_limit("classes", int(class_count), path)
            return {number: f"class_{number}" for number in range(int(class_count))}  # as in Ultralytics
        raise LabelsetsError(f"{path}: has no 'names', and its directory has no classes.txt or .names file")
    if isinstance(names, str):
        parts = discovery.split_path(names)
        if name_file := next(filter(Path.is_file, _iter_locations(parts, path.parent, len(parts), True)), None):
            return read_name_file(name_file)
        raise LabelsetsError(f"{path}: its 'names', {names}, is neither a list nor an existing file")
    return parse_numbered_names(names.items() if isinstance(names, dict) else enumerate(names), path)


def _find_class_names(path: Path) -> tuple[Path, dict[int, str], YoloConfig]:
    """Return the nearest directory that names the classes of the subset `path`, the names, and any config."""
    start = path.absolute() if path.is_dir() else path.absolute().parent
    directories = (start, get_label_directory(start), start / "labels", *start.parents[:2])
    for index, directory in enumerate(directories):
        if name_file := find_name_file(directory):
            names = read_name_file(name_file)
            with suppress(LabelsetsError):  # this dataset's config may be in a parent, and have a kpt_shape
                for config_path in filter(None, map(_find_config, directories[index:])):
                    config = _read_config(config_path)
                    if _has_subset_in(config, config_path, start) or _read_class_names(config, config_path) == names:
                        return directory, names, config
            return directory, names, {}
        if nearest_path := _find_config(directory):
            config = _read_config(nearest_path)
            return directory, _read_class_names(config, nearest_path), config
    raise LabelsetsError(f"{path}: YOLO labels need class names; add a data.yaml, classes.txt or .names file")


def _has_subset_in(config: YoloConfig, path: Path, directory: Path) -> bool:
    """Return whether the images or labels of some subset in `config` are in or below `directory`."""
    entries = (parts for key in SUBSET_NAMES if key in config for parts in _get_entries(config, path, key).values())
    locations = [path.parent.joinpath(*parts).resolve() for parts in entries]
    locations += list(map(get_label_directory, locations))
    return any(location.is_relative_to(directory.resolve()) for location in locations)


def _find_subset_path(root: Path, role: str) -> Path:
    """Return the directory or image list for `role`, or `root` if it has no subsets. Subsets are never combined."""
    bases = (root, root / "images", root / "labels")
    paths = [base / name for name in SUBSET_NAMES for base in bases if (base / name).is_dir()]
    if not (paths := paths or [path for name in SUBSET_NAMES if is_image_list(path := root / f"{name}.txt")]):
        return root
    if (selected := next((path for path in paths if path.stem in SUBSETS[role]), None)) is None:
        raise MissingSubsetError(f"{root}: has no '{role}' subset; give the directory or image list of the one to read")
    log.info("%s: reading its subset %s", root, selected.relative_to(root))
    return selected
