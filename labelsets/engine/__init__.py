"""Training and inference. This is the only package that needs torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..utils.extras import require_extra

if TYPE_CHECKING:
    from .comparison import compare
    from .completion import complete
    from .inference.detector import Detector
    from .inference.embedding import image_features
    from .inference.load import load_model
    from .inference.segmenter import Segmenter
    from .inference.video import predict_video
    from .onnx_export import export
    from .training.entry import train

__all__ = [
    "Detector",
    "Segmenter",
    "compare",
    "complete",
    "export",
    "image_features",
    "load_model",
    "predict_video",
    "train",
]

_MODULES = {
    "Detector": ".inference.detector",
    "Segmenter": ".inference.segmenter",
    "compare": ".comparison",
    "complete": ".completion",
    "export": ".onnx_export",
    "image_features": ".inference.embedding",
    "load_model": ".inference.load",
    "predict_video": ".inference.video",
    "train": ".training.entry",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with require_extra("train"):
        return getattr(import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
