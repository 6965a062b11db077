"""A directory of YOLO text files with scores, as Ultralytics writes with `save_txt=True, save_conf=True`."""

from pathlib import Path

import numpy as np

from ..data.dataset import Dataset
from ..data.detections import Detections
from ..errors import LabelsetsError
from ..formats import files
from ..formats.discovery import list_files
from ..formats.yolo.layout import find_name_file, read_name_file
from . import identifiers

FIELD_COUNT = 6


def read_yolo_results(directory: Path, dataset: Dataset) -> Detections:
    """Read each image's lines of class, center x, center y, width, height and score. A missing file has none.

    A `classes.txt` in `directory` names the class numbers; without one, they are those of `dataset`. Raise ValueError
    for a file that belongs to no image, and LabelsetsError for an invalid line.
    """
    name_file = find_name_file(directory)
    names = [name for name in list_files(directory, ".txt") if directory / name != name_file]
    if not names:
        raise ValueError("has no .txt files; give the directory that has one for each image, usually labels/")
    fields, lines = list[str](), list[tuple[int, int]]()
    for file_index, name in enumerate(names):
        for line_number, line in enumerate(files.read_text(directory / name).splitlines(), 1):
            if len(line_fields := line.split()) not in (0, FIELD_COUNT):
                raise LabelsetsError(
                    f"{directory / name}: line {line_number}: expected a class, 4 numbers for a box and a score, not "
                    f"{len(line_fields)} values; Ultralytics writes scores with save_conf=True"
                )
            fields += line_fields
            lines += [(file_index, line_number)] * bool(line_fields)

    def locate_field(index: int) -> str:
        file_index, line_number = lines[index // FIELD_COUNT]
        return f"{directory / names[file_index]}: line {line_number}"

    def reject_lines(is_invalid: np.ndarray, cause: str) -> None:
        if is_invalid.any():
            raise LabelsetsError(f"{locate_field(int(is_invalid.argmax()) * FIELD_COUNT)}: {cause}")

    values = files.parse_numbers(fields, locate_field, "a value").reshape(-1, FIELD_COUNT)
    numbers, centers, extents, scores = values[:, 0], values[:, 1:3], values[:, 3:5], values[:, 5]
    reject_lines(~(np.abs(values[:, 1:5]) <= files.MAX_FRACTION).all(1), "the box is not in fractions of the image")
    reject_lines(~((scores >= 0) & (scores <= 1)), "the score is not from 0 to 1")
    class_names = read_name_file(name_file) if name_file else identifiers.get_yolo_names(dataset)
    origin = name_file.name if name_file else "the dataset; name the model's classes in a classes.txt beside this file"
    reject_lines(~np.isin(numbers, list(class_names)), f"the class number is not in {origin}")

    file_rows = identifiers.find_stem_rows(dataset, names)
    image = file_rows[np.array([file_index for file_index, _ in lines], np.intp)]
    classes = tuple(dict.fromkeys(class_names.values()))
    label_by_number = {number: classes.index(name) for number, name in class_names.items()}
    return Detections(
        classes=classes,
        image=image,
        label=np.array([label_by_number[number] for number in numbers.astype(int).tolist()], np.intp),
        box=np.hstack([centers - extents / 2, extents]) * np.tile(dataset.images.sizes[image], 2),
        score=scores,
    )
