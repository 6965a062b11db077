"""YOLO's class name files."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...errors import LabelsetsError
from ..files import read_text

NAME_FILES = ("*.names", "classes.txt", "_classes.txt", "_darknet.labels")
CLASS_NUMBER = re.compile(r"[0-9]{1,9}")


def parse_numbered_names(entries: Iterable[tuple[Any, Any]], path: Path) -> dict[int, str]:
    names = {}
    for key, name in entries:
        if not (CLASS_NUMBER.fullmatch(str(key)) and isinstance(name, str) and name.strip()) or int(key) in names:
            raise LabelsetsError(f"{path}: 'names' must map each class number to one name, but entry {key} does not")
        names[int(key)] = name.strip()
    return dict(sorted(names.items()))


def find_name_file(directory: Path) -> Path | None:
    return next((path for pattern in NAME_FILES for path in sorted(directory.glob(pattern))), None)


def read_name_file(path: Path) -> dict[int, str]:
    """Return the names by class number. That is the line index, so a blank line between names is ambiguous."""
    lines = [line.strip() for line in read_text(path).rstrip().split("\n")]
    if lines == [""]:
        raise LabelsetsError(f"{path}: contains no class names")
    if "" in lines:
        raise LabelsetsError(f"{path}: line {lines.index('') + 1} is blank, but each line must name one class")
    entries = [line.partition(":")[::2] for line in lines]
    is_numbered = all(number.isdecimal() and name.strip() for number, name in entries)
    return parse_numbered_names(entries, path) if is_numbered else dict(enumerate(lines))
