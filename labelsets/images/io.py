"""Image decoding, in the orientation that the annotations refer to."""

import os
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

from ..errors import LabelsetsError
from ..utils.parallel import map_parallel
from ..utils.paths import StrPath

# In order of preference, for files with the same stem.
IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".avif", ".jfif", ".mpo", ".jp2", ".gif", ".ppm",
)  # fmt: skip
# Pillow supports many more formats, some of them by running other programs.
PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "JPEG2000", "AVIF")
HEADER_BATCH_SIZE = 2000  # files per worker task

Size = tuple[int, int]  # width, height

TRANSPOSES = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)

# Pillow keeps only the high byte of a 16-bit color sample. Decoding with the other byte order gives the low byte.
SWAPPED_BYTE_ORDER = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B" if sys.byteorder == "little" else ";16L"}

JPEG_FRAME_MARKERS = {0xC0, 0xC1, 0xC2}
JPEG_SKIPPED_MARKERS = {0xC4, 0xDB, 0xDD, 0xE0, 0xE2, 0xEC, 0xED, 0xEE, 0xFE}  # tables, color profiles, comments


def read_image(path: StrPath, size: Size | None = None) -> Image.Image:
    """Decode to 8-bit RGB and apply the EXIF orientation, unless the declared `size` fits only the stored pixels."""
    with open_image_file(path) as image:
        exif_orientation = get_exif_orientation(image, size)  # before decoding, to agree with `read_image_size`
        return apply_orientation(to_rgb(image), exif_orientation)


def read_image_size(path: StrPath, size: Size | None = None) -> Size:
    """Return the size of `read_image(path, size)`, reading only the header."""
    if jpeg_size := _read_jpeg_size(path):
        return jpeg_size
    with open_image_file(path) as image:
        return get_oriented_size(image, get_exif_orientation(image, size))


def read_sizes(root: Path, names: Sequence[str], declared_sizes: Sequence[Size] | None = None) -> np.ndarray:
    """Return `read_image_size` [N, 2] for the files `names` under `root`, with zeros for an unreadable file."""

    def read_size(row: int) -> Size:
        try:
            path = os.path.join(root, names[row].replace("\\", "/"))  # noqa: PTH118
            return read_image_size(path, declared_sizes[row] if declared_sizes else None)
        except LabelsetsError:
            return 0, 0

    sizes = map_parallel(read_size, range(len(names)), HEADER_BATCH_SIZE, "Reading image sizes")
    return np.array(sizes, np.int64).reshape(-1, 2)


def read_orientations(root: Path, names: Sequence[str]) -> np.ndarray:
    """Return the EXIF orientation of each of the files `names` under `root`. 1 is the identity."""

    def read_orientation(name: str) -> int:
        if not _read_jpeg_size(root / name):
            with suppress(LabelsetsError), open_image_file(root / name) as image:
                return get_exif_orientation(image)
        return 1

    return np.array(map_parallel(read_orientation, names, HEADER_BATCH_SIZE, "Reading image orientations"), np.int64)


def _read_jpeg_size(path: StrPath) -> Size | None:
    """Return the size of a JPEG with no EXIF or XMP block, several times faster than Pillow. Otherwise return None."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            header = file.read(4096)
    except (OSError, ValueError):
        return None
    offset = 2 if header.startswith(b"\xff\xd8") else len(header)
    while offset + 9 <= len(header) and header[offset] == 0xFF:
        marker, length, _, height, width = struct.unpack_from(">BHBHH", header, offset + 1)
        if marker in JPEG_FRAME_MARKERS:
            return (width, height) if width and height else None
        if marker not in JPEG_SKIPPED_MARKERS:
            break
        offset += 2 + length
    return None


@contextmanager
def open_image_file(path: StrPath) -> Iterator[Image.Image]:
    """Yield the opened Pillow image. Raise LabelsetsError if opening it, or decoding it in the block, fails."""
    try:
        with Image.open(path, formats=PILLOW_FORMATS) as image:
            yield image
    except FileNotFoundError:
        raise LabelsetsError(f"{path}: no such image") from None
    except Image.UnidentifiedImageError:
        raise LabelsetsError(f"{path}: not an image, or in an unsupported format") from None
    except Image.DecompressionBombError:
        raise LabelsetsError(f"{path}: has more than the limit of {get_max_pixels():,} pixels") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, struct.error) as error:
        raise LabelsetsError(f"{path}: cannot decode the image: {error}") from error


def get_max_pixels() -> int:
    """Return Pillow's limit, which is 179 million unless the caller has changed it."""
    return 2 * (Image.MAX_IMAGE_PIXELS or 1 << 40)


def get_exif_orientation(image: Image.Image, size: Size | None = None) -> int:
    """Return the EXIF orientation to apply to an image with the declared `size`. 1 is the identity."""
    if image.format == "TIFF":  # Pillow applies a TIFF's orientation itself
        return 1
    try:
        # The PNG override of getexif() decodes every pixel, to find metadata after the image data.
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, struct.error):  # an image with corrupt metadata still decodes
        return 1
    is_labeled_as_stored = size is not None and tuple(size) == image.size and image.width != image.height
    return 1 if value not in TRANSPOSES or (value in TRANSPOSED_ORIENTATIONS and is_labeled_as_stored) else int(value)


def get_oriented_size(image: Image.Image, exif_orientation: int) -> Size:
    return (image.height, image.width) if exif_orientation in TRANSPOSED_ORIENTATIONS else image.size


def apply_orientation(image: Image.Image, exif_orientation: int) -> Image.Image:
    return image.transpose(TRANSPOSES[exif_orientation]) if exif_orientation in TRANSPOSES else image


def to_rgb(image: Image.Image) -> Image.Image:
    """Decode to 8-bit RGB. Samples of more than 8 bits are scaled by the range that the image uses."""
    if is_high_depth(image):
        image = Image.fromarray(_scale_to_bytes(read_samples(image)))
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")


def is_high_depth(image: Image.Image) -> bool:
    """Return whether `image` has more than 8 bits per sample. A color image must not be loaded yet."""
    return image.mode.startswith(("I", "F")) or bool(_get_low_byte_tiles(image))


def read_samples(image: Image.Image) -> np.ndarray:
    """Return the stored values of `image`, at their full depth."""
    tiles = _get_low_byte_tiles(image)
    if not tiles:
        return np.asarray(image)
    with open_image_file(image.filename) as high_bytes, open_image_file(image.filename) as low_bytes:  # type: ignore[attr-defined]
        low_bytes.tile = tiles  # type: ignore[attr-defined]
        return (np.asarray(high_bytes).astype(np.uint16) << 8 | np.asarray(low_bytes))[..., :3]


def _get_low_byte_tiles(image: Image.Image) -> list[Any]:
    """Return the decoder tiles that read the low bytes of a 16-bit color file, or [] for any other image."""
    if not (isinstance(image, ImageFile.ImageFile) and image.filename and image.mode in ("RGB", "RGBA")):
        return []
    tiles = []
    for tile in image.tile:
        raw_mode, *options = tile.args if isinstance(tile.args, tuple) and tile.args else (tile.args,)
        if isinstance(raw_mode, str) and raw_mode.startswith("RGB") and raw_mode[-4:] in SWAPPED_BYTE_ORDER:
            swapped = raw_mode[:-4] + SWAPPED_BYTE_ORDER[raw_mode[-4:]]
            tiles.append(tile._replace(args=(swapped, *options) if options else swapped))
    return tiles


def _scale_to_bytes(samples: np.ndarray) -> np.ndarray:
    """Map the range of `samples` to 0-255. Extreme values, such as dead pixels and no-data markers, are clipped."""
    values = samples.astype(np.float64)
    finite = values[np.isfinite(values)]
    if not finite.size:
        return np.zeros(samples.shape, np.uint8)
    low, high = float(finite.min()), float(finite.max())
    interior = finite[(finite > low) & (finite < high)]  # either extreme may mark any number of missing pixels
    stride = interior.size // 1_000_000 * 2 + 1
    interior_low, interior_high = np.percentile(interior[::stride], (0.1, 99.9)) if interior.size else (0, 0)
    if spread := interior_high - interior_low:
        low, high = max(low, interior_low - spread), min(high, interior_high + spread)
    if samples.dtype.kind != "f" and 0 <= low <= high < 2**16 and (high - low >= 2**15 or low == high):
        low, high = 0, 2**16  # the image uses the full 16-bit range, or is constant
    scaled = (np.nan_to_num(values, nan=low).clip(low, high) - low) * (256 / (high - low or 1))
    return scaled.clip(0, 255).astype(np.uint8)


def is_image_name(name: str) -> bool:
    """Return whether `name` has an image suffix and is not a hidden file, such as macOS's `._a.jpg`."""
    return name.lower().endswith(IMAGE_SUFFIXES) and not name.startswith(".")
