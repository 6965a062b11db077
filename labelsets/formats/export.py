"""Shared by the VOC and YOLO writers: subsets, safe file names, image files and the sidecar file."""

import logging
import os
import re
import shutil
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from ..data.dataset import Dataset
from ..data.records import decode_json
from ..data.supervision import MASKS, get_object_levels
from ..data.tables import make_ids_unique, make_text_column
from ..errors import LabelsetsError
from ..images.io import IMAGE_SUFFIXES, get_exif_orientation, is_high_depth, open_image_file, read_image
from ..utils.messages import format_truncated_list, log_repairs
from ..utils.parallel import map_parallel
from ..utils.paths import resolve_published
from .sidecar import SIDECAR_NAME, make_marker

log = logging.getLogger(__name__)

UNSAFE_CHARACTERS = re.compile(r'[\x00-\x1f\x7f-\x9f\ufffe\uffff<>:"|?*\s]|^\.')
PORTABLE_SUFFIXES = set(IMAGE_SUFFIXES) - {".gif", ".jfif", ".ppm"}  # those that Ultralytics reads
MAX_STEM_BYTES = 200  # file systems limit a name to 255


class Export:
    """A dataset that is being written to the directory `root`. `subsets` has the image rows of "train" and "val"."""

    def __init__(self, dataset: Dataset, subsets: dict[str, range], root: Path, *, masks: bool, link: bool) -> None:
        self.dataset, self.subsets, self.root, self.masks, self.link = dataset, subsets, root, masks, link
        if not all(subsets.values()):
            raise LabelsetsError("there are no images to convert")
        if (lacks_size := (dataset.images.sizes <= 0).any(axis=1)).any():
            names = format_truncated_list(dataset.images.file_name[lacks_size].tolist(), 3)
            raise LabelsetsError(f"some images have no declared size and cannot be read: {names}; is --images needed?")
        self.stems = _make_unique_stems(dataset)

        rows, boxes_xyxy = dataset.get_valid_boxes()
        self._object_rows, self._boxes_xyxy = rows, boxes_xyxy.astype(float)
        self._image_offsets = np.searchsorted(dataset.objects.image[rows], np.arange(len(dataset) + 1))
        self.has_valid_box = np.isin(np.arange(len(dataset.objects)), rows)
        if not masks and (mask_count := int((get_object_levels(dataset)[rows] == MASKS).sum())):
            log.warning("Only boxes are written, unless --masks is given. Masks skipped: %s", f"{mask_count:,}")
        if pose_count := _count_objects_with_keypoints(dataset):
            log.warning("Keypoints are not written. Objects whose keypoints are skipped: %s", f"{pose_count:,}")
        if pseudo_label_count := (dataset.objects.model_made & ~dataset.objects.crowd).sum():
            log.info("Pseudo-labels, which are marked as such only in %s: %s", SIDECAR_NAME, f"{pseudo_label_count:,}")

    def get_objects(self, image_row: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of the image's objects that have a valid box, and their clipped xyxy boxes."""
        image_slice = slice(self._image_offsets[image_row], self._image_offsets[image_row + 1])
        return self._object_rows[image_slice], self._boxes_xyxy[image_slice]

    def get_size(self, image_row: int) -> tuple[int, int]:
        return int(self.dataset.images.width[image_row]), int(self.dataset.images.height[image_row])

    def write_subset(self, subset: str, image_directory: str, write_labels: Callable[[int, str], None]) -> list[str]:
        """Write each image, call `write_labels(image_row, file_name)`, and return the paths relative to `root`."""
        (self.root / image_directory).mkdir(parents=True, exist_ok=True)

        def write_sample(image_row: int) -> tuple[str, bool]:
            file_name, is_written = self._write_image(image_row, self.root / image_directory)
            try:
                write_labels(image_row, file_name)
            except LabelsetsError as error:
                raise LabelsetsError(f"{self.dataset.images.file_name[image_row]}: {error}") from error
            return file_name, is_written

        results = map_parallel(write_sample, self.subsets[subset], 200, "Writing")
        missing = [file_name for file_name, is_written in results if not is_written]
        log_repairs(Path(image_directory), "missing or unreadable images, of which only labels are written", missing)
        return [f"{image_directory}/{file_name}" for file_name, _ in results]

    def write_sidecar(self, image_paths: list[str], is_skipped: np.ndarray) -> None:
        """Save the label sets, the objects that the writer skipped, and a marker for each written pseudo-label."""
        rows = np.flatnonzero(is_skipped | (self.has_valid_box & self.dataset.objects.model_made))
        sidecar, marker_rows = self.dataset.select(object_rows=rows), np.flatnonzero(~is_skipped[rows])
        markers = [make_marker(sidecar, row) for row in marker_rows.tolist()]
        objects = sidecar.objects.with_records(sidecar.objects.records.replace_rows(marker_rows, markers))
        objects = replace(objects, id=make_ids_unique(objects.id))
        images = replace(sidecar.images, id=make_ids_unique(sidecar.images.id), file_name=make_text_column(image_paths))
        sources = tuple(replace(source, image_root=resolve_published(self.root)) for source in sidecar.sources)
        replace(sidecar, sources=sources, images=images, objects=objects).save(self.root / SIDECAR_NAME)

    def _write_image(self, image_row: int, directory: Path) -> tuple[str, bool]:
        """Link, copy or re-encode an image. Return its new file name, and false if it is missing or unreadable."""
        source_name = self.dataset.images.file_name[image_row]
        suffix = Path(source_name).suffix.lower()
        suffix = suffix if suffix in PORTABLE_SUFFIXES else ".jpg"
        name = self.stems[image_row] + suffix
        try:
            source_path = self.dataset.image_path(image_row)
            with open_image_file(source_path) as image:
                # Other tools skip GIF and PPM, and reduce high bit depths to 8 bits differently.
                is_portable = image.format not in ("GIF", "PPM") and not is_high_depth(image)
                # They apply the EXIF orientation either always or never, so the pixels must already match the labels.
                can_copy = is_portable and get_exif_orientation(image) == 1
                can_copy &= source_name.lower().endswith(suffix) or image.format == "JPEG"
            if not can_copy:
                name = name if is_portable else f"{self.stems[image_row]}.png"
                read_image(source_path, self.get_size(image_row)).save(directory / name, quality=95, exif=b"", xmp=b"")
                return name, True
        except LabelsetsError:
            return name, False
        if self.link:
            with suppress(OSError):
                os.link(source_path.resolve(), directory / name)
                return name, True
        shutil.copyfile(source_path, directory / name)
        return name, True


class _KeypointsField(msgspec.Struct, gc=False):
    keypoints: object = None


def _count_objects_with_keypoints(dataset: Dataset) -> int:
    records, decode = dataset.objects.records, msgspec.json.Decoder(list[_KeypointsField]).decode
    blocks = (decode_json(records[rows].to_json_array(), decode) for rows in records.iter_blocks("Counting keypoints"))
    return sum(isinstance(record.keypoints, list) and any(record.keypoints) for block in blocks for record in block)


def _make_unique_stems(dataset: Dataset) -> list[str]:
    """Return each image's stem, sanitized, and unique even on a case-insensitive file system."""
    stems, used_keys = [], {"classes", "_classes"}  # their label files would be read as class names
    for row, name in enumerate(dataset.images.file_name.tolist()):
        stem = UNSAFE_CHARACTERS.sub("_", Path(name.replace("\\", "/")).stem) or "image"
        stem = stem.encode()[:MAX_STEM_BYTES].decode(errors="ignore")
        while (key := unicodedata.normalize("NFC", stem).casefold()) in used_keys:
            stem = f"{stem}_{row}"
        used_keys.add(key)
        stems.append(stem)
    return stems
