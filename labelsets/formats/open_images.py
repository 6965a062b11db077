"""Read Open Images CSV files: the boxes, and the image-level labels and class descriptions in the same directory."""

import csv
import logging
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..data.class_matrix import ClassMatrix
from ..data.dataset import Dataset
from ..data.taxonomy import normalize_name
from ..errors import LabelsetsError
from ..geometry.boxes import orient_boxes, xyxy_to_xywh
from ..images.io import read_orientations, read_sizes
from ..utils.messages import log_repairs
from . import discovery, files

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

KEY_COLUMNS = ["ImageID", "LabelName"]
BOX_COLUMNS = ["XMin", "YMin", "XMax", "YMax"]
CODE_PREFIXES = ("/m/", "/g/")
FLAG_VALUES = {"": "0", "true": "1", "false": "0"}
CHUNK_SIZE = 500_000  # rows
MAX_BOXABLE_CLASSES = 1000  # Open Images has boxes for about 600 classes, and image-level labels for 20,000


def detect_format(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv") and not path.is_dir()


def read_dataset(path: Path, images: Path | None, role: str) -> Dataset:
    """Read a CSV file of boxes. Image-level labels, if there is a file of them, determine each image's C⁺."""
    import pandas as pd

    boxes, tags_path = _read_table(path, BOX_COLUMNS, flag_column="IsGroupOf"), _find_tags_file(path)
    tags = _read_verified_tags(tags_path, boxes) if tags_path else boxes.iloc[:0].assign(Confidence=1.0)
    root, name_by_id = _find_images(path, [*dict.fromkeys([*boxes.ImageID.unique(), *tags.ImageID.unique()])], images)
    image_index, file_names = pd.Index([*name_by_id]), [*name_by_id.values()]
    sizes = read_sizes(root, file_names)
    log_repairs(path, "unreadable images, whose boxes have no size", image_index[sizes[:, 0] == 0].tolist())
    name_by_code = _read_class_names(path, sorted({*boxes.LabelName.unique(), *tags.LabelName.unique()}))

    def resolve_keys(table: "pd.DataFrame") -> tuple["pd.DataFrame", np.ndarray, np.ndarray]:
        """Return the rows of `table` whose images were found, with their image rows and labels."""
        image, label = (
            index.get_indexer(column.cat.categories)[column.cat.codes]
            for index, column in ((image_index, table.ImageID), (pd.Index([*name_by_code]), table.LabelName))
        )
        return table[image >= 0], image[image >= 0], label[image >= 0]

    boxes, image, label = resolve_keys(boxes)
    boxes_xyxy = boxes[BOX_COLUMNS].to_numpy()
    if (is_in_pixels := (abs(boxes_xyxy) > files.MAX_FRACTION).any(axis=1)).any():
        number = boxes.index[is_in_pixels.argmax()] + 1
        raise LabelsetsError(f"{path}: record {number}: coordinates must be fractions of the image size, not pixels")
    # Open Images boxes refer to the stored pixels, regardless of the EXIF orientation.
    normalized_boxes = orient_boxes(xyxy_to_xywh(boxes_xyxy), read_orientations(root, file_names)[image])

    # A class is annotated if it has boxes or was verified absent, and incomplete if it is present without a box.
    tags, tag_image, tag_label = resolve_keys(tags)
    is_absent, shape = tags.Confidence.to_numpy() == 0, (len(file_names), len(name_by_code))
    absent = ClassMatrix.from_pairs(tag_image[is_absent], tag_label[is_absent], shape)
    # Open Images has boxes only for an image's verified classes. Other tools use its columns, but not its codes.
    is_federated = bool(tags_path) or any(code.startswith(CODE_PREFIXES) for code in name_by_code)
    if not tags_path:
        scope = "only the classes with boxes in an image count" if is_federated else "every class counts"
        log.info("%s: its directory has no image-level labels, so %s as annotated", path, scope)
    return Dataset.from_columns(
        name=discovery.get_file_source_name(path),
        classes=[*name_by_code.values()],
        file_name=file_names,
        width=sizes[:, 0],
        height=sizes[:, 1],
        image=image,
        label=label,
        box=(normalized_boxes * np.tile(np.where(sizes > 0, sizes, np.nan)[image], 2)).round(4),
        crowd=boxes.IsGroupOf.to_numpy() == 1,
        image_id=files.parse_image_ids([name.rpartition(".")[0] for name in file_names]),
        class_extra=[{"freebase_id": code} if code != name else {} for code, name in name_by_code.items()],
        annotated=ClassMatrix.from_pairs(image, label, shape) | absent if is_federated else None,
        incomplete=ClassMatrix.from_pairs(tag_image[~is_absent], tag_label[~is_absent], shape),
        image_root=root,
        read_from=path,
    )


def _read_table(path: Path, number_columns: list[str], flag_column: str = "") -> "pd.DataFrame":
    """Read `KEY_COLUMNS` and `number_columns`, in any order and case. The optional `flag_column` defaults to 0."""
    import pandas as pd

    column_names = {normalize_name(name): name for name in (*KEY_COLUMNS, *number_columns, flag_column) if name}

    def normalize_columns(table: "pd.DataFrame") -> "pd.DataFrame":
        table = table.rename(columns=lambda column: column_names[normalize_name(column)])
        if missing := [name for name in (*KEY_COLUMNS, *number_columns) if name not in table]:
            raise LabelsetsError(f"{path}: is not an Open Images file: it has no {', '.join(missing)} column")
        if table.columns.has_duplicates:
            raise LabelsetsError(f"{path}: has two {table.columns[table.columns.duplicated()][0]} columns")
        for name in KEY_COLUMNS:
            table[name] = table[name].map(str.strip)
        keyless = table[(table[KEY_COLUMNS] == "").any(axis=1)]
        for row, cells in zip(keyless.index, keyless.to_dict("records"), strict=True):
            if "".join(cells.values()).strip():  # an empty row is skipped
                name = next(name for name in KEY_COLUMNS if not cells[name])
                raise LabelsetsError(f"{path}: record {row + 1}: {name} is missing")
        table = table.drop(keyless.index)
        values: dict[str, Any] = {name: _parse_column(table[name], path) for name in number_columns}
        if flag_column in table:
            flags = {text: FLAG_VALUES.get(text.strip().lower(), text) for text in table[flag_column].unique()}
            values[flag_column] = _parse_column(table[flag_column].map(flags), path)
        elif flag_column:
            values[flag_column] = 0
        return table.assign(**values)

    try:
        header_index, header = _read_header(path)
        _validate_row_lengths(path, header_index, header)
        with pd.read_csv(
            path,
            sep=_infer_delimiter(header),
            skiprows=header_index,
            skipinitialspace=True,
            index_col=False,
            usecols=lambda column: normalize_name(column) in column_names,
            dtype=object,  # an ImageID such as 0001 or 12e4 is not a number
            na_filter=False,
            chunksize=CHUNK_SIZE,
        ) as chunks:
            return pd.concat(map(normalize_columns, chunks)).astype(dict.fromkeys(KEY_COLUMNS, "category"))
    except UnicodeDecodeError:
        raise LabelsetsError(f"{path}: is not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError, csv.Error) as error:
        raise LabelsetsError(f"{path}: cannot be read as CSV: {' '.join(str(error).split())}") from error


def _read_header(path: Path) -> tuple[int, str]:
    """Return the index and the text of the header line."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = file.read(1 << 16).split("\n")
    return next(((index, line) for index, line in enumerate(lines) if "imageid" in normalize_name(line)), (0, lines[0]))


def _validate_row_lengths(path: Path, header_index: int, header: str) -> None:
    """Raise for a row with too many cells: pandas would drop the last ones and misalign the others."""
    delimiter = _infer_delimiter(header)
    column_count = header.count(delimiter) + 1
    with path.open(encoding="utf-8-sig") as file:
        for line_number, line in enumerate(file, 1):
            if line.count(delimiter) >= column_count and line_number > header_index:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                if "".join(cells[column_count:]).strip():
                    raise LabelsetsError(
                        f"{path}: line {line_number} has {len(cells)} cells, but the header has {column_count}; "
                        f"quote any value that contains {delimiter!r}"
                    )


def _infer_delimiter(text: str) -> str:
    return max(",;\t|", key=text.count)


def _parse_column(column: "pd.Series", path: Path) -> np.ndarray:
    return files.parse_numbers(column.tolist(), lambda row: f"{path}: record {column.index[row] + 1}", column.name)


def _find_tags_file(path: Path) -> Path | None:
    """Return the file of human-verified image-level labels that has the same directory and subset as `path`."""
    names, subset = [], discovery.get_subset(path.stem)
    for name in discovery.list_files(path.parent, ".csv"):
        if name != path.name and "machine" not in name.lower() and discovery.get_subset(Path(name).stem) == subset:
            # Null bytes are removed so that a UTF-16 file is detected and then rejected, instead of being ignored.
            header = normalize_name(_read_header(path.parent / name)[1].replace("\0", ""))
            if all(column in header for column in ("imageid", "labelname", "confidence")) and "xmin" not in header:
                names.append(name)
    names = [name for name in names if "boxable" in name.lower()] or names
    if len(names) > 1:
        raise LabelsetsError(f"{path}: both {names[0]} and {names[1]} contain image-level labels; move one of them")
    if names:
        log.info("%s: image-level labels read from %s", path, names[0])
    return path.parent / names[0] if names else None


def _read_verified_tags(path: Path, boxes: "pd.DataFrame") -> "pd.DataFrame":
    tags = _read_table(path, ["Confidence"])
    tags = tags[tags.Confidence.isin([0, 1])]  # any other value is a model's prediction
    has_unboxable_classes = tags.LabelName.nunique() > MAX_BOXABLE_CLASSES
    return tags[tags.LabelName.isin(boxes.LabelName.unique())] if has_unboxable_classes else tags


def _find_images(path: Path, image_ids: list[str], user_directory: Path | None) -> tuple[Path, dict[str, str]]:
    """Return the image directory, and the file name for each of `image_ids` that it contains."""
    if not image_ids:
        raise LabelsetsError(f"{path}: lists no images")
    root, names = discovery.find_images([*discovery.get_search_directories(path), user_directory], image_ids)
    if root is None:
        raise LabelsetsError(
            f"{path}: its images, such as {image_ids[0]}, were not found, and its boxes need their sizes; "
            "pass their directory with --images"
        )
    # Most users download the full CSV file and only some of its images.
    missing = [id_ for id_, name in zip(image_ids, names, strict=True) if name is None]
    log_repairs(path, f"images skipped because they are not in {root}", missing)
    return root, {id_: name for id_, name in zip(image_ids, names, strict=True) if name}


def _read_class_names(path: Path, codes: list[str]) -> dict[str, str]:
    """Return the name for each LabelName in `codes`, such as `Dog` for `/m/0bt9lr`, sorted by name."""
    parent = path.absolute().parent
    descriptions: dict[str, str] = {}
    for directory in (parent.parent / "metadata", parent):
        for name in discovery.list_files(directory, ".csv"):
            if "description" in name.lower() or name.lower() == "classes.csv":
                lines = files.read_lines(directory / name)
                delimiter = _infer_delimiter("".join(lines[:100]))
                for line in lines:
                    cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))]
                    if len(cells) > 1:
                        code, description = cells[1::-1] if cells[1].startswith(CODE_PREFIXES) else cells[:2]
                        descriptions[code] = description
    unnamed = [code for code in codes if code.startswith(CODE_PREFIXES) and not descriptions.get(code)]
    log_repairs(path, "classes named by their codes because no class-descriptions file lists them", unnamed)
    names = {code: descriptions.get(code) or code for code in codes}
    # Two codes with one description, such as the two meanings of mouse, are two classes.
    counts = Counter(normalize_name(name) for code, name in names.items() if code != name)
    names = {code: f"{name} ({code})" if counts[normalize_name(name)] > 1 else name for code, name in names.items()}
    return dict(sorted(names.items(), key=lambda pair: pair[1].casefold()))
