"""COCO's `segmentation` field: polygons or RLE. Unlike `masks`, this module needs neither Pillow nor pycocotools."""

import sys
from typing import Annotated, Any

import msgspec
import numpy as np

# Numbers may be strings, and "nan" in a polygon would crash the rasterizer.
Finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]


class Rle(msgspec.Struct, gc=False):
    size: Annotated[list[int], msgspec.Meta(min_length=2, max_length=2)]
    counts: str | list[int]


class _Record(msgspec.Struct):
    segmentation: list[list[Finite] | Finite] | Rle | None = None


class _JsonObject(msgspec.Struct, gc=False):
    """Any JSON object. Its fields are skipped."""


class _PolygonPrefix(msgspec.Struct, array_like=True, gc=False):
    """A list that starts with the three vertices that pycocotools needs. The other values are skipped."""

    x0: float
    y0: float
    x1: float
    y1: float
    x2: float
    y2: float


StandardSegmentation = list[_PolygonPrefix] | _JsonObject | None  # checks the form without decoding every vertex

_decode_record = msgspec.json.Decoder(_Record, strict=False).decode


def parse_segmentation(record: memoryview) -> list[list[float]] | dict[str, Any] | None:
    """Return an annotation's polygons or RLE in COCO's standard form, or None. Raise msgspec.ValidationError."""
    segmentation: Any = _decode_record(record).segmentation
    if isinstance(segmentation, Rle):
        return {"size": segmentation.size, "counts": segmentation.counts} if segmentation.counts else None
    is_flat = segmentation and all(isinstance(value, float) for value in segmentation)
    polygons = [segmentation] if is_flat else segmentation or []
    return [ring[: len(ring) // 2 * 2] for ring in polygons if isinstance(ring, list) and len(ring) >= 6] or None


def get_polygon_box(points: np.ndarray) -> list[float]:
    """Return the xywh bounding box of `points` [P, 2]."""
    return [*points.min(axis=0), *np.ptp(points, axis=0)]


def get_polygon_area(points: np.ndarray) -> float:
    """Return the area of the polygon `points` [P, 2], by the shoelace formula."""
    x, y = points.T
    return float(abs(x[:-1] @ y[1:] - y[:-1] @ x[1:] + x[-1] * y[0] - y[-1] * x[0]) / 2)
