"""Read Pascal VOC from its root directory, one of its `ImageSets` lists, or a flat directory of XML files."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from ...data.dataset import Dataset
from ...errors import LabelsetsError, MissingSubsetError
from ...geometry.boxes import rotate_box
from ...geometry.segmentation import get_polygon_area, get_polygon_box
from ...images.io import IMAGE_SUFFIXES, is_image_name, read_sizes
from ...utils.messages import log_repairs
from ...utils.names import SUBSET_NAMES, SUBSETS, get_basename
from ...utils.parallel import map_parallel
from .. import discovery
from ..files import parse_image_ids
from ..sidecar import apply_sidecar
from .image_sets import select_listed_files, select_subset
from .xml import VocAnnotations, read_annotations

log = logging.getLogger(__name__)

type Fields = list[dict[str, Any]]  # additional COCO fields, per object or per image

XML_DIRECTORIES = ("Annotations", "annotations", "xmls", "xml", "labels", "")
IMAGE_DIRECTORIES = ("JPEGImages", "images", "Images", "imgs", "")
# In the order of their values in VOC's class PNGs, which start at 1.
VOC_CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable", "dog"),
    *("horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)


def detect_format(path: Path) -> bool:
    if path.is_dir():
        is_yolo = (path / "data.yaml").is_file() or (path / "obj.data").is_file()
        return not is_yolo and any(_find_xml_directory(path / subset) for subset in ("", *SUBSETS["train"]))
    return path.suffix.lower() == ".txt" and _find_list_root(path) is not None


def read_dataset(path: Path, images: Path | None, role: str) -> Dataset:
    """Read the directory or image list `path`. If a directory has subsets, `role` selects one."""
    list_path = None if path.is_dir() else path
    root = (_find_list_root(path) or path.parent) if list_path else _find_subset_directory(path, role)
    if (directory := _find_xml_directory(root)) is None:
        raise LabelsetsError(f"{path}: no VOC annotations (XML files) in {root} or its Annotations directory")
    if directory == root and root.resolve().name in XML_DIRECTORIES and not (root / "ImageSets").is_dir():
        root = root.resolve().parent  # its lists also apply if `path` is its Annotations directory
    if list_path:
        names = select_listed_files(list_path, directory)
    else:
        list_path, names = select_subset(root, directory, role)
    if not names:
        raise LabelsetsError(f"{path}: lists no images")

    image_directories = [*(root / name for name in IMAGE_DIRECTORIES), directory, *([images] if images else [])]
    annotations = read_annotations(directory, names if list_path else _drop_copies(names, image_directories, directory))
    log_repairs(directory, "XML files skipped because they are not VOC annotations", annotations.skipped_files)
    if not annotations.stems:
        raise LabelsetsError(f"{path}: contains no VOC annotations")
    image_root, file_names = _resolve_file_names(annotations, image_directories, directory)
    sizes = _resolve_sizes(annotations, image_root, file_names, directory)
    boxes = _convert_boxes(annotations, directory)
    object_fields, image_fields = _read_masks(root, annotations, sizes, boxes)
    if annotations.polygons or annotations.rotations:
        object_fields = object_fields or [{}] * len(boxes)
        _apply_polygons(annotations, boxes, object_fields)
    if image_root and not list_path:
        unannotated = sorted(set(discovery.list_names(image_root, IMAGE_SUFFIXES)).difference(file_names))
        unannotated = [name for name in unannotated if not (directory / name).with_suffix(".xml").exists()]
        log_repairs(image_root, "images skipped because they have no XML file", unannotated, logging.INFO)
    dataset = Dataset.from_columns(
        name=discovery.get_source_name(root, list_path.stem if list_path else ""),
        classes=annotations.classes,
        file_name=file_names,
        width=sizes[:, 0],
        height=sizes[:, 1],
        image=annotations.image,
        label=annotations.labels,
        box=boxes,
        crowd=annotations.difficult,
        extra=object_fields,
        image_extra=image_fields,
        image_id=parse_image_ids(annotations.stems),
        image_root=image_root,
        read_from=path,
    )
    return apply_sidecar(dataset, root, declares_classes=False)


def _find_xml_directory(root: Path) -> Path | None:
    for name in XML_DIRECTORIES:
        is_dedicated = (name or root.resolve().name).lower() in ("annotations", "xmls", "xml")
        directories = discovery.walk_directories(root / name) if is_dedicated else [root / name]
        if any(discovery.has_file(directory, ".xml") for directory in directories):
            return root / name
    return None


def _find_list_root(list_path: Path) -> Path | None:
    """Return the dataset root of a list that is in `ImageSets`, in a subdirectory of that, or in the root itself."""
    parents = list_path.absolute().parents[:2]
    if root := next((parent.parent for parent in parents if parent.name.lower() == "imagesets"), None):
        return root
    is_in_root = list_path.stem.lower() in SUBSET_NAMES and detect_format(parents[0])
    return parents[0] if is_in_root and _find_xml_directory(parents[0]) else None


def _find_subset_directory(path: Path, role: str) -> Path:
    """Return `path` or, if it has one subdirectory per subset like a Roboflow export, the one for `role`."""
    if _find_xml_directory(path):
        return path
    for name in SUBSETS[role]:
        if _find_xml_directory(path / name):
            log.info("%s: reading its subdirectory %s", path, name)
            return path / name
    raise MissingSubsetError(
        f"{path}: no VOC annotations (XML files) in it or in a subdirectory named {SUBSETS[role][1]}"
    )


def _drop_copies(names: list[str], image_directories: list[Path], xml_directory: Path) -> list[str]:
    """Drop each file in a subdirectory, such as a backup, that repeats a top-level name and has no image."""
    all_names = set(names)
    if not (repeats := [name for name in names if "/" in name and get_basename(name) in all_names]):
        return names
    image_names = discovery.find_images(image_directories, [name[:-4] for name in repeats])[1]
    copies = dict.fromkeys(name for name, image_name in zip(repeats, image_names, strict=True) if image_name is None)
    log_repairs(xml_directory, "XML files skipped because they repeat another's name and have no image", list(copies))
    return [name for name in names if name not in copies]


def _resolve_file_names(
    annotations: VocAnnotations, image_directories: list[Path], xml_directory: Path
) -> tuple[Path | None, list[str]]:
    """Return the image root and file names. <filename> is often stale, so the XML file's stem is tried first."""
    stems, default_root = annotations.stems, next(filter(Path.is_dir, image_directories))
    is_standard = "/".join(annotations.file_names) == ".jpg/".join(stems) + ".jpg"
    if is_standard and set(discovery.list_names(default_root, IMAGE_SUFFIXES)).issuperset(annotations.file_names):
        return default_root, annotations.file_names
    root, stem_matches = discovery.find_images(image_directories, stems)
    if stem_matches == annotations.file_names:
        return root, annotations.file_names
    declared_names = [get_basename(name.strip()) for name in annotations.file_names]
    declared_stems = list(map(discovery.remove_image_suffix, declared_names))
    root = root or discovery.find_images(image_directories, declared_stems)[0]
    name_matches = discovery.find_images([root] if None in stem_matches else [], declared_stems)[1]
    stem_counts = Counter(declared_stems)

    def choose_name(stem: str, by_stem: str | None, name: str, declared_stem: str, by_name: str | None) -> str:
        if by_stem is None and by_name and stem_counts[declared_stem] == 1:
            # An XML file with that image's stem takes precedence, even if it is not being read.
            return f"{stem}{IMAGE_SUFFIXES[0]}" if (xml_directory / f"{declared_stem}.xml").is_file() else by_name
        if declared_stem == stem and is_image_name(name) and by_stem != name:
            return name if by_stem is None or (root and (root / name).is_file()) else by_stem
        return by_stem or f"{stem}{Path(name).suffix if is_image_name(name) else IMAGE_SUFFIXES[0]}"

    names = list(map(choose_name, stems, stem_matches, declared_names, declared_stems, name_matches))
    stale = annotations.get_xml_names(row for row, name in enumerate(names) if Path(name).name != declared_names[row])
    log_repairs(xml_directory, "<filename> is wrong or incomplete, so the XML file's name is used", stale, logging.INFO)
    return root, names


def _resolve_sizes(annotations: VocAnnotations, root: Path | None, file_names: list[str], origin: Path) -> np.ndarray:
    """Return each image's width and height: from <size>, or else from the image file, or else 0."""
    is_valid: Any = ((annotations.sizes >= 1) & (annotations.sizes < 2**31)).all(axis=1)
    sizes = np.where(is_valid[:, None], annotations.sizes, 0).round().astype(np.int64)
    if root and not is_valid.all():
        sizes[~is_valid] = read_sizes(root, [file_names[row] for row in np.flatnonzero(~is_valid)])
    is_known = sizes.all(axis=1)
    for outcome, mask in (("is read from the image", is_known & ~is_valid), ("the image cannot be read", ~is_known)):
        log_repairs(origin, f"<size> is missing or 0, and {outcome}", annotations.get_xml_names(np.flatnonzero(mask)))
    return sizes


def _convert_boxes(annotations: VocAnnotations, origin: Path) -> np.ndarray:
    """Return xywh boxes. VOC's coordinates are 1-based and inclusive, but some tools write 0-based, exclusive ones."""
    start, end = annotations.boxes_xyxy[:, :2], annotations.boxes_xyxy[:, 2:]
    # Boxes at the left and top edges accumulate at the lowest coordinate of their convention.
    offset = int(((start >= 0) & (start < 1)).sum() <= (start == 1).sum())
    is_swapped = end < start - offset
    xml_names = annotations.get_xml_names(annotations.image[is_swapped.any(axis=1)])
    log_repairs(origin, "boxes whose minimum and maximum were swapped, now reordered", xml_names)
    start, end = np.where(is_swapped, end, start), np.where(is_swapped, start, end)
    with np.errstate(invalid="ignore", over="ignore"):
        start = np.where(start >= 0, (start - offset).clip(0), start - offset)
        return np.hstack([start, end - start])


def _apply_polygons(annotations: VocAnnotations, boxes: np.ndarray, object_fields: Fields) -> None:
    """Add polygons and rotated boxes to the `object_fields` that have no mask, and update `boxes`, both in place."""
    rotations = annotations.rotations.items()
    rotated = {row: rotate_box(boxes[row], degrees) for row, degrees in rotations if np.isfinite(boxes[row]).all()}
    for row, vertices in (rotated | annotations.polygons).items():
        if not object_fields[row]:
            object_fields[row] = {"segmentation": [vertices.ravel()], "area": round(get_polygon_area(vertices), 3)}
        if row not in annotations.polygons or not (boxes[row, 2:] > 0).all():
            boxes[row] = get_polygon_box(vertices)


def _read_masks(
    root: Path, annotations: VocAnnotations, sizes: np.ndarray, boxes: np.ndarray
) -> tuple[Fields | None, Fields | None]:
    """Return each object's mask fields and each image's `void`, from the instance PNG or else the class PNG."""
    paths = {
        name[:-4]: root / directory / name
        for directory in ("SegmentationClass", "SegmentationObject")
        for name in discovery.list_files(root / directory, ".png", recursive=True)
    }
    rows = [row for row, stem in enumerate(annotations.stems if paths else ()) if stem in paths and sizes[row].all()]
    if not rows:
        return None, None
    from .. import mask_images

    offsets = np.searchsorted(annotations.image, np.arange(len(sizes) + 1))
    value_by_class = {name: value for value, name in enumerate(VOC_CLASSES, 1)}
    class_values = np.array([value_by_class.get(name, -1) for name in annotations.classes])

    def read_image_masks(row: int) -> Fields | str:
        """Return the fields of the image and then of its objects, or an error message."""
        path, objects = paths[annotations.stems[row]], slice(offsets[row], offsets[row + 1])
        try:
            pixels = mask_images.read_label_image(path, sizes[row, 1], sizes[row, 0])
        except LabelsetsError as error:
            return str(error)
        if path.is_relative_to(root / "SegmentationObject"):
            masks = mask_images.extract_instance_masks(pixels, boxes[objects])
        else:
            masks = mask_images.extract_class_masks(pixels, boxes[objects], annotations.labels[objects], class_values)
        return [mask_images.extract_void_mask(pixels, masks), *masks]

    object_fields: Fields = [{}] * len(boxes)
    image_fields: Fields = [{}] * len(sizes)
    errors = []
    for row, result in zip(rows, map_parallel(read_image_masks, rows, 64, "Reading VOC masks"), strict=True):
        if isinstance(result, str):
            errors.append(result)
        else:
            image_fields[row], *object_fields[offsets[row] : offsets[row + 1]] = result
    log_repairs(root, "mask PNGs skipped, so their objects have only boxes", errors)
    return object_fields, image_fields
