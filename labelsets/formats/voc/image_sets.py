"""VOC's image lists, and the choice of one for a role. Held-out images are never selected for training."""

import logging
import re
from collections import Counter
from pathlib import Path

from ...errors import LabelsetsError
from ...images.io import is_image_name
from ...utils.messages import format_truncated_list
from ...utils.names import SUBSET_NAMES, SUBSETS, get_basename
from ..discovery import get_subset, list_files, split_path
from ..files import read_list

log = logging.getLogger(__name__)

CLASS_FLAG = re.compile(r"\s+-?\d$")
IMAGE_AND_XML = re.compile(r"(.+?\.(?:jpe?g|png|bmp))\s+.+\.xml", re.IGNORECASE)  # a line in PaddleDetection's lists

type ImageSet = dict[str, str | None]  # for each line of a list, its XML file if that exists


def select_listed_files(list_path: Path, xml_directory: Path) -> list[str]:
    """Return the XML files in `xml_directory` that `list_path` names."""
    return _require_xml_files(_read_image_set(list_path, _index_by_stem(xml_directory)), list_path, xml_directory)


def select_subset(root: Path, xml_directory: Path, role: str) -> tuple[Path | None, list[str]]:
    """Return the image list that the dataset at `root` has for `role`, if any, and the XML files to read."""
    if not (paths := _find_subset_lists(root)):
        return None, _select_by_subdirectory(xml_directory, role)
    xml_by_stem = _index_by_stem(xml_directory)
    image_sets = {name: _read_image_set(path, xml_by_stem) for name, path in paths.items()}
    members = {name: set(filter(None, image_set.values())) for name, image_set in image_sets.items()}
    # A held-out list may be empty, or have no annotations, like VOC 2012's test list.
    held_out = [name for name in SUBSETS["val"] if members.get(name)]
    if training := [name for name in SUBSETS["train"] if image_sets.get(name)]:
        # `trainval` is used for training only if a test list remains for evaluation, or nothing is held out.
        reserved = [name for name in held_out if name.startswith("test")] or held_out
        selected = next((a for a in training if all(members[a].isdisjoint(members[b]) for b in reserved)), None)
        if selected is None:
            other = next(name for name in reserved if members[name] & members[training[-1]])
            overlap = format_truncated_list(sorted(name[:-4] for name in members[other] & members[training[-1]]), 3)
            raise LabelsetsError(
                f"{paths[training[-1]]} and {paths[other].name} share images ({overlap}); "
                "correct the lists, or give the path of the one to read"
            )
        if role == "val" and not held_out:
            log.warning("%s: has no validation or test list, so these are its training images", root)
        elif role == "val":
            selected = next(name for name in held_out if members[name].isdisjoint(members[selected]))
    elif role == "val" and held_out:
        selected = held_out[0]
    else:
        listed = set().union(*members.values())
        if not (unlisted := [name for name in xml_by_stem.values() if name not in listed]):
            raise LabelsetsError(f"{root}: all its images are held out; to read them, give {paths[held_out[0]]}")
        log.info("%s: has no training list; reading the images that are in no other list", root)
        return None, unlisted
    log.info("%s: reading its list %s", root, paths[selected].relative_to(root))
    return paths[selected], _require_xml_files(image_sets[selected], paths[selected], xml_directory)


def _select_by_subdirectory(directory: Path, role: str) -> list[str]:
    """Return the XML files in and below `directory`. Subdirectories named like subsets are selected by `role`."""
    names = list_files(directory, ".xml", recursive=True)
    prefixes = [name.rpartition("/")[0] for name in names]
    subsets = {prefix: get_subset(prefix) or "train" for prefix in set(prefixes)}
    if not (held_out := [subset for subset in ("val", "test") if subset in subsets.values()]):
        return names
    selected = held_out[0] if role == "val" else "train"
    log.info("%s: reading its %s subset", directory, selected)
    return [name for name, prefix in zip(names, prefixes, strict=True) if subsets[prefix] == selected]


def _find_subset_lists(root: Path) -> dict[str, Path]:
    """Return the lists, by subset name, of the first directory that has any. Names are case-insensitive."""
    directories = [root]
    if parent := {name.lower(): root / name for name in list_files(root, "imagesets")}.get("imagesets"):
        task_directories = (parent / name for task in ("main", "segmentation") for name in list_files(parent, task)[:1])
        directories = [*task_directories, parent, root]
    for directory in directories:
        if names := [name for name in list_files(directory, ".txt") if name[:-4].lower() in SUBSET_NAMES]:
            return {name[:-4].lower(): directory / name for name in names}
    return {}


def _index_by_stem(xml_directory: Path) -> dict[str, str]:
    return {name[:-4]: name for name in list_files(xml_directory, ".xml", recursive=True)}


def _read_image_set(path: Path, xml_by_stem: dict[str, str]) -> ImageSet:
    """Read a list whose lines are stems, optionally with a directory, a suffix or a class flag."""
    nested_stems = [stem for stem in xml_by_stem if "/" in stem]
    counts = Counter(map(get_basename, nested_stems))
    by_basename = {get_basename(stem): xml_by_stem[stem] for stem in nested_stems if counts[get_basename(stem)] == 1}

    def find_xml_file(line: str) -> str | None:
        name = (match[1] if (match := IMAGE_AND_XML.fullmatch(line)) else CLASS_FLAG.sub("", line)).replace("\\", "/")
        has_suffix = is_image_name(get_basename(name)) or name.endswith(".xml")
        parts = split_path(name.rpartition(".")[0] if has_suffix else name)
        tails = ("/".join(parts[start:]) for start in range(len(parts)))
        return next((xml_by_stem[tail] for tail in tails if tail in xml_by_stem), by_basename.get("/".join(parts)))

    return {line: xml_by_stem.get(line) or find_xml_file(line) for line in read_list(path)}


def _require_xml_files(image_set: ImageSet, path: Path, xml_directory: Path) -> list[str]:
    if missing := format_truncated_list([line for line, name in image_set.items() if name is None], 3):
        raise LabelsetsError(f"{path}: lists images that have no XML file in {xml_directory}: {missing}")
    return [name for name in dict.fromkeys(image_set.values()) if name]
