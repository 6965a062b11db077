"""Turn the inputs of `predict` (paths, directories, PIL images and arrays) into datasets."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from ...data.class_matrix import ClassMatrix
from ...data.dataset import Dataset
from ...data.tables import LabelSet
from ...errors import LabelsetsError
from ...images.io import apply_orientation, get_exif_orientation, is_image_name, read_image_size, to_rgb
from ...loading.loader import load
from ...utils.names import make_unique_name
from ...utils.parallel import map_parallel
from ...utils.paths import StrPath
from ..data.detection import DetectionDataset

logger = logging.getLogger(__name__)

ANNOTATION_SUFFIXES = (".json", ".xml", ".yaml", ".yml", ".data", ".csv")

type ImageLike = StrPath | Image.Image | np.ndarray


def index_images(images: Iterable[ImageLike], classes: Sequence[str]) -> DetectionDataset:
    """Return an unlabeled dataset of `images`. Paths are read when their batch is loaded."""
    sources = [Path(image).absolute() if isinstance(image, str | os.PathLike) else _to_pil(image) for image in images]
    names = [str(source) if isinstance(source, Path) else "image" for source in sources]
    sizes = [read_image_size(source) if isinstance(source, Path) else source.size for source in sources]
    decoded = [None if isinstance(source, Path) else source for source in sources]
    return DetectionDataset(_build_dataset(names, sizes, classes, Path()), images=decoded)


def _to_pil(image: Image.Image | np.ndarray) -> Image.Image:
    if isinstance(image, Image.Image):
        return apply_orientation(to_rgb(image), get_exif_orientation(image))
    array = np.asarray(image)
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
        raise LabelsetsError(
            "an image must be a path, a PIL image, or a uint8 array of shape (height, width, 3) in RGB order or "
            f"(height, width); got {type(image).__name__} with dtype {array.dtype} and shape {array.shape}"
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array).convert("RGB")


def load_inputs(paths: Sequence[StrPath], classes: Sequence[str], images: StrPath | None) -> tuple[Dataset, bool]:
    """Return the dataset at `paths` and True, or an unlabeled dataset of the image files at `paths` and False."""
    groups = [_list_image_files(Path(path)) for path in paths]
    if all(group is None for group in groups):
        return load(*paths, images=images, role="val"), True
    if None in groups:
        raise LabelsetsError(f"{paths[groups.index(None)]} is not an image or a directory of images, as the others are")
    files = list(dict.fromkeys(Path(os.path.abspath(file)) for group in groups for file in group or ()))  # noqa: PTH100
    sizes = map_parallel(_read_size_or_error, files, 256, "Opening images")
    errors = [size for size in sizes if isinstance(size, str)]
    if len(errors) == len(files):
        raise LabelsetsError(errors[0])
    for message in errors:
        logger.warning("%s; skipping it", message)
    readable = {file: size for file, size in zip(files, sizes, strict=True) if not isinstance(size, str)}
    root = Path(os.path.commonpath([file.parent for file in readable]))
    names = [file.relative_to(root).as_posix() for file in readable]
    return _build_dataset(names, list(readable.values()), classes, root), False


def _build_dataset(names: list[str], sizes: list[tuple[int, int]], classes: Sequence[str], root: Path) -> Dataset:
    # C⁺ is empty, because the absence of a detection is no evidence that a class is absent.
    name, empty = "predictions", ClassMatrix.full((len(names), len(classes)), False)
    width, height = np.reshape(sizes, (-1, 2)).T
    dataset = Dataset.from_columns(
        name=name, classes=classes, file_name=names, width=width, height=height, image_root=root, annotated=empty
    )
    return replace(dataset, label_sets=(LabelSet(name, ()),))


def _read_size_or_error(path: Path) -> tuple[int, int] | str:
    try:
        return read_image_size(path)
    except LabelsetsError as error:
        return str(error)


def _list_image_files(path: Path) -> list[Path] | None:
    """Return the images at `path`, or None for a dataset: a directory with annotations and no top-level image."""
    if not path.exists():
        raise LabelsetsError(f"{path}: no such file or directory")
    if path.is_file():
        return [path] if is_image_name(path.name) else None
    if not any(is_image_name(file.name) for file in path.iterdir()):
        entries = (file for pattern in ("*", "*/*") for file in path.glob(pattern))
        if any(file.suffix.lower() in ANNOTATION_SUFFIXES or file.name == "labels" for file in entries):
            return None
    if not (files := sorted(file for file in path.rglob("*") if is_image_name(file.name))):
        raise LabelsetsError(f"{path} contains no images")
    return files


def make_output_stems(dataset: Dataset) -> list[str]:
    """Return each image's file stem, made unique even if case is ignored. A stem never contains a directory."""
    stems: dict[str, str] = {}
    for name in dataset.images.file_name.tolist():
        stem = Path(name.replace("\\", "/")).stem.lstrip(".") or "image"
        key = make_unique_name(stem.lower(), stems)
        stems[key] = f"{stem}{key[len(stem.lower()) :]}"
    return list(stems.values())
