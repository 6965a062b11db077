"""Parse VOC's XML files into columns."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, TreeBuilder, XMLParser, fromstring

import numpy as np

from ...errors import LabelsetsError
from ...utils.parallel import map_batches
from ..files import FILE_BATCH_SIZE, parse_numbers, read_small_files

FLAGS = {"": False, "0": False, "false": False, "no": False, "unspecified": False, "1": True, "true": True, "yes": True}
SIZE_TAGS, BOX_TAGS = ("width", "height"), ("xmin", "ymin", "xmax", "ymax")
UNESCAPED_AMPERSAND = re.compile(r"&(?!(?:amp|lt|gt|quot|apos|#\w+);)")
# Control characters, a misplaced BOM, and text after the last tag.
INVALID_TEXT = re.compile(r"[\x01-\x08\x0b\x0c\x0e-\x1f\ufeff]|(?<=</annotation>)[^<]+\Z")
MAX_DEPTH, SMALL_FILE_BYTES = 32, 8192  # the depth of a small file is harmless, and is not checked
VERTEX_TAG = re.compile(r"[xy]\d*")


@dataclass
class VocAnnotations:
    """The content of N annotation files with M objects. Coordinates are not yet converted."""

    stems: list[str]  # [N] of the XML files
    file_names: list[str]  # [N] from <filename>
    sizes: np.ndarray  # float [N, 2] width and height, 0 if absent
    classes: list[str]
    image: np.ndarray  # [M] ascending rows
    labels: np.ndarray  # [M] indices in `classes`
    boxes_xyxy: np.ndarray  # [M, 4], NaN for an object that has only a polygon
    difficult: np.ndarray  # bool [M]
    polygons: dict[int, np.ndarray]  # vertices [P, 2] by object row
    rotations: dict[int, float]  # clockwise degrees by object row
    skipped_files: list[str]  # XML files that are not annotations

    def get_xml_names(self, image_rows: Iterable[int]) -> list[str]:
        return [f"{self.stems[row]}.xml" for row in image_rows]


def read_annotations(directory: Path, names: Sequence[str]) -> VocAnnotations:
    """Read the files `names` in `directory`. Classes are sorted, so their order does not depend on the subset."""
    batches = map_batches(partial(_read_batch, directory), names, FILE_BATCH_SIZE, "Reading VOC files")
    classes = sorted({name for batch in batches for name in batch.classes}, key=lambda name: (name.casefold(), name))
    label_by_name = {name: label for label, name in enumerate(classes)}
    image_offset = object_offset = 0
    for batch in batches:
        batch.image = batch.image + image_offset
        batch.labels = np.array([label_by_name[name] for name in batch.classes], np.int64)[batch.labels]
        batch.polygons = {object_offset + row: vertices for row, vertices in batch.polygons.items()}
        batch.rotations = {object_offset + row: degrees for row, degrees in batch.rotations.items()}
        image_offset, object_offset = image_offset + len(batch.stems), object_offset + len(batch.image)
    columns = {name: _concatenate_column([vars(batch)[name] for batch in batches]) for name in vars(batches[0])}
    return replace(VocAnnotations(**columns), classes=classes)


def _concatenate_column(chunks: list[Any]) -> Any:
    if isinstance(chunks[0], dict):
        return {key: value for chunk in chunks for key, value in chunk.items()}
    return list(chain.from_iterable(chunks)) if isinstance(chunks[0], list) else np.concatenate(chunks)


def _read_batch(directory: Path, names: Sequence[str]) -> VocAnnotations:
    xml_names, skipped_files, file_names, size_texts, class_names, box_texts = (list[str]() for _ in range(6))
    image, flags, polygons, rotations = list[int](), [], {}, {}
    for name, content in zip(names, read_small_files(directory, names), strict=True):
        number = 0
        try:
            root = _parse_xml(content)
            elements = root.findall("object")  # direct children only: a <part> is not an object
            if not elements and root.find(".//bndbox") is not None:
                raise ValueError("its boxes are not in <annotation><object><bndbox>, as VOC requires")
            if not elements and root.tag.lower() != "annotation":
                skipped_files.append(name)
                continue
            file_names.append(_get_text(root, "filename"))
            size = root.find("size")
            size_texts += [(size is not None and _get_text(size, tag).strip()) or "0" for tag in SIZE_TAGS]
            for number, element in enumerate(elements, 1):  # noqa: B007 (the error message uses it)
                if element.findtext("deleted") == "1":  # LabelMe keeps deleted objects
                    continue
                boxes, polygon = element.findall("bndbox"), element.find("polygon")
                if polygon is not None and len(vertices := _read_vertices(polygon)) >= 3:
                    polygons[len(image)] = vertices
                if len(boxes) == 1:
                    box_texts += _get_box_texts(boxes[0])
                elif not boxes and len(image) in polygons:
                    box_texts += ["nan"] * 4
                else:
                    raise ValueError(f"has {len(boxes) or 'no'} <bndbox>, but VOC requires one")
                if (attributes := element.find("attributes")) is not None and (degrees := _read_rotation(attributes)):
                    rotations[len(image)] = degrees
                if not (class_name := _get_text(element, "name").strip()):
                    raise ValueError("has no <name>")
                if "\ufffd" in class_name:
                    raise ValueError("has a <name> that is not UTF-8 text; save the file as UTF-8")
                class_names.append(class_name)
                flag = _get_text(element, "difficult")
                flags.append(FLAGS[flag] if flag in FLAGS else _parse_flag(flag))
                image.append(len(xml_names))
            xml_names.append(name)
        except ValueError as error:
            raise LabelsetsError(f"{directory / name}: {f'object {number} ' if number else ''}{error}") from None

    def locate_file(row: int) -> str:
        return str(directory / xml_names[row])

    def locate_object(row: int) -> str:
        return f"{locate_file(image[row])}: object {row - image.index(image[row]) + 1}"

    sizes = [parse_numbers(size_texts[index::2], locate_file, f"<{tag}>") for index, tag in enumerate(SIZE_TAGS)]
    edges = [parse_numbers(box_texts[index::4], locate_object, f"<{tag}>") for index, tag in enumerate(BOX_TAGS)]
    label_by_name = {name: label for label, name in enumerate(dict.fromkeys(class_names))}
    return VocAnnotations(
        stems=[name[:-4] for name in xml_names],
        file_names=file_names,
        sizes=np.stack(sizes, axis=1),
        classes=list(label_by_name),
        image=np.array(image, np.int64),
        labels=np.fromiter(map(label_by_name.__getitem__, class_names), np.int64, len(image)),
        boxes_xyxy=np.stack(edges, axis=1),
        difficult=np.array(flags, bool),
        polygons=polygons,
        rotations=rotations,
        skipped_files=skipped_files,
    )


class _RestrictedBuilder(TreeBuilder):
    """Rejects a DOCTYPE and removes namespaces."""

    def doctype(self, *_: object) -> None:
        raise ValueError("a DOCTYPE is not allowed, because it can define entities; remove it")

    def start(self, tag: str, attributes: dict[str, str], /) -> Element:
        return super().start(tag.rpartition("}")[2], {})

    def end(self, tag: str, /) -> Element:
        return super().end(tag.rpartition("}")[2])


def _parse_xml(content: bytes) -> Element:
    # The default builder is several times faster. A zero byte indicates UTF-16, in which the searches cannot match.
    is_restricted = b"<!DOCTYPE" in content or b"xmlns" in content or b"\0" in content

    def parse_text(text: bytes | str) -> Element:
        return fromstring(text.lstrip(), XMLParser(target=_RestrictedBuilder()) if is_restricted else None)

    try:
        try:
            root = parse_text(content)
        except ParseError:  # annotation tools write local paths without escaping or encoding them
            root = parse_text(UNESCAPED_AMPERSAND.sub("&amp;", INVALID_TEXT.sub("", content.decode(errors="replace"))))
    except (ParseError, ValueError, LookupError) as error:
        raise ValueError(f"cannot be read as XML: {error}") from None
    if len(content) > SMALL_FILE_BYTES and root.find("/".join("*" * MAX_DEPTH)) is not None:
        raise ValueError(f"its elements are nested more than {MAX_DEPTH} deep")
    return root


def _get_text(parent: Element, tag: str) -> str:
    element = parent.find(tag)
    if element is None and (element := parent.find(tag.title())) is None:
        return ""
    if len(element):
        raise ValueError(f"is invalid: <{tag}> contains the element <{element[0].tag}>, but must contain only text")
    return element.text or ""


def _get_box_texts(box: Element) -> list[str]:
    texts: list[Any] = list(map(box.findtext, BOX_TAGS))
    return [_get_text(box, tag) for tag in BOX_TAGS] if None in texts or any(map(len, box)) else texts


def _parse_flag(text: str) -> bool:
    if (flag := FLAGS.get(text.strip().lower().removesuffix(".0"))) is None:
        raise ValueError(f"is invalid: <difficult> is {text[:40]!r}, not 0 or 1")
    return flag


def _parse_number(text: str, tag: str) -> float:
    with suppress(ValueError):
        if np.isfinite(number := float(text.replace(",", "."))):
            return number
    raise ValueError(f"is invalid: <{tag}> is {text[:40]!r}, not a number")


def _read_vertices(polygon: Element) -> np.ndarray:
    """Read Roboflow's `<x1>`, `<y1>`, `<x2>` and so on, or LabelMe's `<pt><x>`, `<y>`."""
    axes: dict[str, list[float]] = {"x": [], "y": []}
    for element in polygon.iter():
        if VERTEX_TAG.fullmatch(element.tag) and element.text:
            axes[element.tag[0]].append(_parse_number(element.text, element.tag))
    if len(axes["x"]) != len(axes["y"]):
        raise ValueError(f"has a <polygon> with {len(axes['x'])} x values and {len(axes['y'])} y values")
    return np.array([axes["x"], axes["y"]]).T


def _read_rotation(attributes: Element) -> float:
    """Return the degrees of CVAT's `rotation` attribute, or 0."""
    for attribute in attributes:
        if attribute.findtext("name") == "rotation":
            with suppress(ValueError):  # a custom attribute may have the same name
                return _parse_number(attribute.findtext("value", ""), "value") % 360
    return 0
