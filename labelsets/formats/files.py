"""Read text files, many small annotation files, and the numbers in them."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..errors import LabelsetsError

LABEL_LINE = re.compile(r"\ufeff?\s*[\d.]+([ \t,]+[-+\d.eE]+){4}")  # the start of a YOLO label file
COMMENT = re.compile(r"#(?!\S*\.\w{3,4}$|\d+$)")  # excludes file names such as #1 and #a.jpg
MAX_FRACTION = 2  # of the image size: a box may extend past the edge, but a larger coordinate is in pixels
MAX_FILE_SIZE = 16 << 20  # bytes of one image's annotations
MAX_LINE_LENGTH = 4096  # characters of a path or a name in a list
FILE_BATCH_SIZE = 2000  # files per worker task
READ_SIZE = 1 << 16
READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)


def read_text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise LabelsetsError(f"{path}: is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    except OSError as error:
        raise LabelsetsError(f"{path}: {error.strerror}") from error
    if "\0" in text:
        raise LabelsetsError(f"{path}: is not UTF-8 text (it contains a null byte); save it as UTF-8")
    return text


def read_lines(path: Path) -> list[str]:
    """Return the stripped lines that are not blank."""
    lines = [text for line in read_text(path).split("\n") if (text := line.strip())]
    if max(map(len, lines), default=0) > MAX_LINE_LENGTH:
        raise LabelsetsError(f"{path}: has a line longer than the limit of {MAX_LINE_LENGTH:,} characters")
    return lines


def read_list(path: Path) -> list[str]:
    """Return the entries of a file list, without blank lines and `# comments`."""
    return [line for line in read_lines(path) if not COMMENT.match(line)]


def read_small_files(directory: Path, names: Iterable[str]) -> list[bytes]:
    """Return the content of each file, with three system calls per file instead of the seven of `Path.read_bytes`."""
    contents, name, directory_fd = [], "", None
    try:
        if os.open in os.supports_dir_fd:  # avoids resolving the directory's path for every file
            directory_fd = os.open(directory, os.O_RDONLY)
        prefix = f"{directory}{os.sep}" if directory_fd is None else ""
        for name in names:
            file_fd = os.open(prefix + name, READ_FLAGS, dir_fd=directory_fd)
            try:
                if len(content := os.read(file_fd, READ_SIZE)) == READ_SIZE:
                    content += os.read(file_fd, MAX_FILE_SIZE)
            finally:
                os.close(file_fd)
            if len(content) > MAX_FILE_SIZE:
                raise LabelsetsError(f"{directory / name}: exceeds the limit of {MAX_FILE_SIZE >> 20} MB per image")
            contents.append(content)
    except OSError as error:
        raise LabelsetsError(f"{directory / name}: {error.strerror}") from error
    finally:
        if directory_fd is not None:
            os.close(directory_fd)
    return contents


def parse_numbers(texts: Sequence[str], get_location: Callable[[int], str], field: str) -> NDArray[np.float64]:
    """Parse numbers with a decimal point or comma. An error names `get_location(index)` and `field`."""
    try:
        return np.fromiter(map(float, texts), np.float64, len(texts))
    except ValueError:
        numbers = np.empty(len(texts))
    for index, text in enumerate(texts):
        try:
            numbers[index] = float(text.replace(",", "."))
        except ValueError:
            cause = f"is {text.strip()[:40]!r}, not a number" if text.strip() else "is missing"
            raise LabelsetsError(f"{get_location(index)}: {field} {cause}") from None
    return numbers


def parse_image_ids(stems: Sequence[str]) -> NDArray[np.int64] | None:
    """Return `stems` as ids if they are distinct integers, as Ultralytics does, and otherwise None."""
    if not (all(map(str.isdecimal, stems)) and max(map(len, stems), default=0) < 19):
        return None
    ids = np.fromiter(map(int, stems), np.int64, len(stems))
    return ids if np.diff(np.sort(ids)).all() else None
