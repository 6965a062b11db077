"""Conversions between COCO segmentations (polygons or RLE) and binary masks."""

from math import ceil, floor
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as codec

from ..errors import LabelsetsError
from ..images.io import get_max_pixels

Mask = NDArray[np.bool_]  # [H, W]
Rle = dict[str, Any]


def encode_mask(mask: Mask) -> Rle:
    rle = codec.encode(np.asfortranarray(mask).view(np.uint8))
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def decode_mask(segmentation: Any, height: int, width: int) -> Mask:
    """Rasterize polygons or RLE, resizing an RLE of another size. Raise LabelsetsError if they are invalid."""
    try:
        validate_mask_size(height, width)
        if isinstance(segmentation, dict):
            from hotcoco.mask import decode  # pycocotools reads past the end of an invalid RLE

            validate_mask_size(*segmentation["size"])
            return resize_nearest(decode(segmentation).view(bool), height, width)
        if polygons := _clip_polygons(segmentation or (), height, width):
            return codec.decode(codec.merge(codec.frPyObjects(polygons, height, width))).view(bool)
        return np.zeros((height, width), bool)
    except (ValueError, TypeError, OverflowError, LookupError) as error:
        raise LabelsetsError(f"a mask is invalid: {error}") from error


def validate_mask_size(height: int, width: int) -> None:
    if int(height) * int(width) > get_max_pixels():
        raise LabelsetsError(f"a mask of {width}×{height} has more than the limit of {get_max_pixels():,} pixels")


def _clip_polygons(polygons: Any, height: int, width: int) -> list[list[float]]:
    """Clip vertices that are far outside the image, because rasterizing takes memory proportional to the perimeter."""
    limit = 10 * max(height, width)
    return [np.clip(points, -limit, limit).tolist() for points in polygons if len(points) >= 6]


def to_validated_rle(segmentation: Any, height: int, width: int) -> Rle:
    """Convert polygons or RLE to RLE. Raise ValueError for an invalid mask, which the matcher would treat as empty."""
    import hotcoco

    if not (height and width):
        raise ValueError("it has a mask, but its image has no width and height")
    try:
        if isinstance(segmentation, list):
            polygons = _clip_polygons(segmentation, height, width) or [[0] * 6]
            return hotcoco.mask.merge([hotcoco.mask.frPoly(polygon, height, width) for polygon in polygons])
        hotcoco.mask.area(segmentation)
    except (TypeError, OverflowError) as error:
        raise ValueError("its mask is neither polygons nor RLE") from error
    if (mask_size := list(segmentation["size"])) != [height, width]:
        raise ValueError(f"its mask's height and width are {mask_size}, its image's {[height, width]}")
    return {"size": [height, width], "counts": segmentation["counts"]}


def to_single_polygon(segmentation: Any, height: int, width: int) -> NDArray[np.float64]:
    """Convert polygons or RLE to one polygon [P, 2], which may be empty. Zero-width cuts connect parts and holes."""
    if isinstance(segmentation, dict):
        from contourpy import contour_generator

        contours: Any = contour_generator(z=np.pad(decode_mask(segmentation, height, width), 1)).lines(0.5)
        rings = [_remove_collinear_points(contour[:-1] - 0.5) for contour in contours]
    else:
        rings = [np.reshape(points, (-1, 2)).astype(float) for points in segmentation]
    polygon = rings[0] if rings else np.zeros((0, 2))
    for ring in rings[1:]:
        ring_start = np.square(ring - polygon.mean(axis=0)).sum(axis=1).argmin()
        cut = np.square(polygon - ring[ring_start]).sum(axis=1).argmin()
        polygon = np.concatenate([polygon[: cut + 1], ring[ring_start:], ring[: ring_start + 1], polygon[cut:]])
    return polygon


def _remove_collinear_points(ring: np.ndarray) -> np.ndarray:
    steps = np.roll(ring, -1, axis=0) - ring
    return ring[(steps != np.roll(steps, 1, axis=0)).any(axis=1)]


def crop_mask_to_box(segmentation: Any, box_xyxy: np.ndarray, image_size: np.ndarray, resolution: int) -> Mask:
    """Rasterize polygons or RLE to a square grid that spans `box_xyxy`, without a bitmap of the full image."""
    top_left, extent = box_xyxy[:2].astype(np.float64), (box_xyxy[2:] - box_xyxy[:2]).astype(np.float64)
    if not isinstance(segmentation, dict):
        rings = (np.reshape(points[: len(points) // 2 * 2], (-1, 2)) for points in segmentation if len(points) >= 6)
        polygons = [((ring - top_left) * resolution / extent).ravel().tolist() for ring in rings]
        return decode_mask(polygons, resolution, resolution)
    height, width = segmentation["size"]
    centers = top_left + (np.arange(resolution)[:, None] + 0.5) / resolution * extent
    x, y = (centers * (width, height) / image_size).astype(np.int64).clip(0, (width - 1, height - 1)).T
    # Runs are in column-major order and alternate, starting with the background.
    run_ends = np.cumsum(decode_run_lengths(segmentation["counts"]))
    return np.searchsorted(run_ends, x * height + y[:, None], side="right") % 2 == 1


def decode_run_lengths(counts: str | list[int]) -> np.ndarray:
    """Unpack COCO's compressed `counts`, which pycocotools can only decode to a full bitmap.

    A number is a little-endian string of 5-bit groups, each plus 48, with 32 set on all but the last, whose top bit is
    the sign. From the fourth on, it is the difference from the run two before.
    """
    if not isinstance(counts, str):
        return np.asarray(counts)
    groups = np.frombuffer(counts.encode(), np.uint8).astype(np.int64) - 48
    is_last = groups & 32 == 0
    starts = np.flatnonzero(np.r_[True, is_last[:-1]])
    group_index = np.arange(len(groups)) - starts[np.cumsum(is_last) - is_last]
    runs = np.add.reduceat(((groups & 31) - 2 * (groups & 16) * is_last) << 5 * group_index, starts)
    runs[1::2], runs[2::2] = np.cumsum(runs[1::2]), np.cumsum(runs[2::2])
    return runs


def get_box_slices(box: np.ndarray) -> tuple[slice, slice]:
    """Return the rows and the columns of the pixels that the xywh `box` intersects."""
    x, y, width, height = box.tolist()
    x0, y0, x1, y1 = (min(edge, 1 << 30) if edge > 0 else 0 for edge in (x, y, x + width, y + height))  # NaN gives 0
    return slice(floor(y0), ceil(y1)), slice(floor(x0), ceil(x1))


def resize_nearest(array: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize by nearest-neighbor sampling, which never interpolates between labels."""
    if array.shape == (height, width):
        return array
    rows = (np.arange(height) + 0.5) * array.shape[0] / height
    columns = (np.arange(width) + 0.5) * array.shape[1] / width
    return array[np.ix_(rows.astype(int), columns.astype(int))]
