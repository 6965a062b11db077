"""Names of subsets, directories, files and sources."""

import re
from collections.abc import Container
from itertools import count

# The standard names of each role's subset, the most likely first.
SUBSETS = {"train": ("trainval", "train", "training"), "val": ("val", "valid", "validation", "test", "testing")}
SUBSET_NAMES = (*SUBSETS["train"], *SUBSETS["val"])
# Directory names that do not identify a dataset.
GENERIC_DIRECTORIES = {"annotations", "images", "labels", "data", "imagesets", "main", *SUBSET_NAMES}


def split_words(text: str) -> list[str]:
    """Return the runs of letters and the runs of digits in `text`, in lower case."""
    return re.findall(r"[^\W\d_]+|\d+", text.casefold())


def get_basename(path: str) -> str:
    """Return the last component of a POSIX or Windows path."""
    return path.replace("\\", "/").rpartition("/")[2]


def make_unique_name(name: str, used_names: Container[str]) -> str:
    """Return the first of `name`, `name_2`, `name_3`... that is not in `used_names`."""
    return next(new for n in count(2) if (new := f"{name}_{n}") not in used_names) if name in used_names else name
