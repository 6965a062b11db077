"""Read a text file with one class name per line as a dataset without images."""

import re
from collections import Counter
from pathlib import Path

from ..data.dataset import Dataset, validate_limit
from ..data.taxonomy import normalize_name
from ..errors import LabelsetsError
from .discovery import get_source_name
from .files import LABEL_LINE, read_lines

INDEX_PREFIX = re.compile(r"^\d+\s*[:\t]\s*(?=\D)")


def detect_format(path: Path) -> bool:
    return path.suffix.lower() in (".txt", ".names") and not path.is_dir()


def read_dataset(path: Path, images: Path | None, role: str) -> Dataset:
    """Read lines such as `dog`, `7: dog` or `sofa/couch`. The first of several synonyms is the class name."""
    lines = dict.fromkeys(INDEX_PREFIX.sub("", line) for line in read_lines(path) if not line.startswith("# "))
    if not lines:
        raise LabelsetsError(f"{path}: contains no class names")
    validate_limit("classes", len(lines), path)
    if all(map(LABEL_LINE.match, lines)):
        raise LabelsetsError(f"{path}: contains YOLO labels, not class names; pass its directory or data.yaml")
    synonyms = {line: [word.strip() for word in line.split("/") if word.strip()] or [line] for line in lines}
    name_counts = Counter(normalize_name(words[0]) for words in synonyms.values())
    # LVIS has both `bow/bow weapon` and `bow/bow decorative ribbons`, which must remain two classes.
    classes = [words[0] if name_counts[normalize_name(words[0])] == 1 else line for line, words in synonyms.items()]
    extra = [{"synonyms": words, "listed_as": line} if len(words) > 1 else None for line, words in synonyms.items()]
    name = get_source_name(path.parent) if path.stem.lower() in ("classes", "labels", "obj") else path.stem
    return Dataset.from_columns(name=name, classes=classes, class_extra=extra, read_from=path)
