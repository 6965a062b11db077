"""The images of a YOLO directory or image list, paired with their label files. `images` is `load`'s argument."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...errors import LabelsetsError
from ...images.io import is_image_name
from .. import discovery
from ..files import read_list
from .names import NAME_FILES


@dataclass
class ImageGroup:
    """The images in one directory, and their label files."""

    image_directory: Path | None  # None if the images were not found
    label_directory: Path
    file_names: list[str]
    label_names: list[str | None]  # None for a background image
    orphans: list[str] = field(default_factory=list)  # label files without an image
    declared_path: str = ""  # from the config or the image list
    is_relocated: bool = False  # `declared_path` does not exist, and `image_directory` is the result of a search

    def list_unlabeled(self) -> list[str]:
        return [name for name, label_name in zip(self.file_names, self.label_names, strict=True) if label_name is None]


def read_groups(path: Path, root: Path, images: Path | None) -> Iterator[ImageGroup]:
    """Return the groups of `path`, a directory or an image list of the dataset at `root`."""
    if path.is_dir():
        return _read_directories(path, images)
    return group_listed_images(read_list(path), path, root, images)


def _replace_component(directory: Path, old_names: tuple[str, ...], new_name: str) -> Path:
    """Replace the last component of `directory` that is one of `old_names`, if there is one."""
    parts = directory.absolute().parts
    index = max((index for index, part in enumerate(parts) if part.lower() in old_names), default=None)
    return directory if index is None else Path(*parts[:index], new_name, *parts[index + 1 :])


def get_label_directory(image_directory: Path) -> Path:
    return _replace_component(image_directory, ("images", "jpegimages"), "labels")


def _list_label_files(image_directory: Path) -> tuple[Path, list[str]]:
    """Return the directory that contains the labels for `image_directory`, and its label files."""
    for directory in dict.fromkeys([get_label_directory(image_directory), image_directory]):
        if names := [name for name in discovery.list_files(directory, ".txt") if name not in NAME_FILES]:
            return directory, names
    return get_label_directory(image_directory), []


def _read_directories(base: Path, images: Path | None) -> Iterator[ImageGroup]:
    """Yield a group for `base` and each subdirectory. `base` contains images, labels or a directory of each."""
    base = next((base / name for name in ("images", "JPEGImages", "labels") if (base / name).is_dir()), base)
    siblings = (_replace_component(base, ("labels",), name) for name in ("images", "JPEGImages"))
    base = next((path for path in siblings if path.is_dir() and get_label_directory(path) == base.absolute()), base)
    for directory in discovery.walk_directories(base):
        label_directory, label_names = _list_label_files(directory)
        if image_names := discovery.list_images(directory):
            paired = discovery.pair_label_files(image_names, label_names)
            yield ImageGroup(directory, label_directory, image_names, paired, sorted({*label_names}.difference(paired)))
        elif label_names:
            stems, subdirectory = [name[:-4] for name in label_names], directory.relative_to(base)
            image_directory, matches = discovery.find_images([images / subdirectory, images] if images else [], stems)
            image_names = [name or f"{stem}.jpg" for stem, name in zip(stems, matches, strict=True)]
            yield ImageGroup(image_directory, label_directory, image_names, list(label_names))


def group_listed_images(lines: list[str], path: Path, root: Path, images: Path | None) -> Iterator[ImageGroup]:
    """Yield a group for each directory in `lines`, the image paths in the file `path` of the dataset at `root`."""
    names_by_directory: dict[str, list[str]] = {}
    for line in dict.fromkeys(lines):
        declared_path, _, name = line.replace("\\", "/").rpartition("/")
        if not is_image_name(name):
            raise LabelsetsError(f"{path}: must list an image file on each line, but has {line[:80]!r}")
        names_by_directory.setdefault(declared_path, []).append(name)
    for declared_path, names in names_by_directory.items():
        parts, bases = discovery.split_path(declared_path), dict.fromkeys([path.parent, root])
        declared = [base.joinpath(*parts) for base in bases]
        locations = declared + [base.joinpath(*tail) for base in bases for tail in discovery.list_tails(parts, base)]
        locations += [base.resolve().parent.joinpath(*parts) for base in bases if parts]
        # A declared directory with any of the images takes precedence over another that has more of them.
        directory, matches = discovery.find_images(declared, names)
        if directory is None:
            directory, matches = discovery.find_images([*locations, images], names)
        file_names = [match or name for match, name in zip(matches, names, strict=True)]
        # Unlisted images are paired too, so that their label files are not assigned to images with similar names.
        candidates = [*file_names, *set(discovery.list_images(directory) if directory else ()).difference(file_names)]
        for location in [directory] if directory in declared else [directory or locations[0], *locations]:
            label_directory, label_names = _list_label_files(location)
            if any(paired := discovery.pair_label_files(candidates, label_names)[: len(names)]):
                break
        else:
            label_directory = get_label_directory(directory or locations[0])
        group = ImageGroup(directory, label_directory, file_names, paired)
        yield replace(group, declared_path="/".join(parts), is_relocated=directory not in declared)
