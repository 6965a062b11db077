"""Train one detector or segmenter on several datasets that label different classes."""

import importlib as _importlib
import typing as _typing

from ._version import __version__ as __version__
from .errors import LabelsetsError

if _typing.TYPE_CHECKING:
    from .data.dataset import Dataset
    from .loading.loader import load

__all__ = ["Dataset", "LabelsetsError", "load"]

# These are imported on first use, so that `labelsets --help` does not import numpy.
_LAZY_ATTRIBUTES = {"Dataset": ".data.dataset", "load": ".loading.loader"}
_PUBLIC_MODULES = (
    "check",
    "convert",
    "engine",
    "evaluation",
    "match",
    "merge",
    "report",
    "split",
    "stats",
    "tags",
    "weaken",
)


def __getattr__(name: str) -> _typing.Any:
    if name in _LAZY_ATTRIBUTES:
        return getattr(_importlib.import_module(_LAZY_ATTRIBUTES[name], __name__), name)
    if name not in _PUBLIC_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _importlib.import_module(f".{name}", __name__)


def __dir__() -> list[str]:
    return sorted([*__all__, *_PUBLIC_MODULES, "__version__"])
