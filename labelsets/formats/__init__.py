"""The table of annotation formats. Readers and writers are imported on first use, so this module loads no numpy."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..data.dataset import Dataset


@dataclass(frozen=True)
class Format:
    """An annotation format. `reader` and `writer` name modules in this package."""

    description: str  # of the paths that `load` accepts
    reader: str  # has `detect_format` and `read_dataset`
    writer: str | None = None  # has `write_dataset`
    is_directory: bool = False  # whether the writer's output is a directory or a file
    requires_boxes: bool = True  # the output cannot store points, squiggles or tags
    exposes_coverage: bool = False  # other tools read C⁺ from the output

    def detect(self, path: Path) -> bool:
        return import_module(f".{self.reader}", __name__).detect_format(path)

    def read(self, path: Path, images: Path | None, role: str) -> "Dataset":
        return import_module(f".{self.reader}", __name__).read_dataset(path, images=images, role=role)

    def write(self, *arguments: Any) -> Any:
        """Write a file from `(dataset, path)`, or a directory from an `Export`, which returns the object count."""
        return import_module(f".{self.writer}", __name__).write_dataset(*arguments)


# In detection order. VOC and YOLO precede class lists, because their image lists are .txt files too.
FORMATS = {
    "coco": Format("a COCO .json", "coco.reader", "coco.writer", requires_boxes=False),
    "lvis": Format("an LVIS .json", "coco.reader", "coco.lvis", exposes_coverage=True),
    "voc": Format("a VOC directory or image list", "voc.reader", "voc.writer", is_directory=True),
    "yolo": Format("a YOLO .yaml, .data or directory", "yolo.reader", "yolo.writer", is_directory=True),
    "open_images": Format("an Open Images .csv", "open_images"),
    "class_list": Format("a .txt of class names", "class_list"),
}
OUTPUT_FORMATS = {name: format_ for name, format_ in FORMATS.items() if format_.writer}
