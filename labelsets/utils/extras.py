"""Checks for optional dependencies."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from ..errors import LabelsetsError
from .progress import show_status


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Show a status during slow imports from `extra`, and raise LabelsetsError if a module is not installed."""
    try:
        with show_status("Loading libraries"):
            yield
    except ModuleNotFoundError as error:
        hint = f'run pip install ".[{extra}]" in the labelsets directory'
        raise LabelsetsError(f"{error.name} is not installed; it comes with the '{extra}' extra: {hint}") from error


def require_faiss(feature: str) -> None:
    """Raise LabelsetsError if faiss, which `feature` needs, is not installed. No extra installs it on Windows."""
    if find_spec("faiss") is None:
        hint = "run pip install faiss-cpu"
        if sys.platform == "win32":
            hint = "it has no Windows wheel for Python 3.15, so run labelsets in WSL or build faiss from source"
        raise LabelsetsError(f"{feature} needs faiss, which is not installed; {hint}")
