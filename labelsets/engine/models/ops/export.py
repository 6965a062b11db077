"""The switch that restricts a model to standard operators and static shapes, as `torch.export` and ONNX need."""

from collections.abc import Iterator
from contextlib import contextmanager

_is_exportable = False


def is_exportable() -> bool:
    return _is_exportable


@contextmanager
def exportable() -> Iterator[None]:
    """Replace the oneDNN calls, the custom RoIAlign gather and the per-image NMS loops within the block."""
    global _is_exportable
    previous, _is_exportable = _is_exportable, True
    try:
        yield
    finally:
        _is_exportable = previous
