"""Detection of duplicate images: identical files, and re-encoded or resized copies.

Thumbnails propose candidate pairs, in time proportional to the number of files. Each pair is then compared in detail,
since two frames from one camera may differ only by a small object, and merging them would corrupt the labels of both.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
from PIL import Image

from ..errors import LabelsetsError
from ..utils.parallel import map_parallel
from . import io

THUMBNAIL_SIZE = 8  # edge length in pixels
PATCH_SIZE = 4  # edge length of the patches that are compared, in pixels of the smaller image
HASH_COUNT, HASH_BITS, WINDOW_SIZE = 8, 20, 4  # of the search for similar thumbnails
MAX_CANDIDATES = 3  # earlier files that one file is compared with in detail
# Differences in gray levels, out of 255.
THUMBNAIL_TOLERANCE, PATCH_TOLERANCE, MEAN_TOLERANCE, MIN_CONTRAST = 8, 20, 2, 2


@dataclass(frozen=True, slots=True)
class ImageFingerprint:
    path: Path
    size: io.Size  # as `read_image` returns it
    digest: bytes  # of the file and the EXIF orientation that was applied
    thumbnail: bytes
    is_lossy: bool


def compute_fingerprints(paths: Sequence[Path], sizes: Sequence[io.Size] | None = None) -> list[ImageFingerprint | str]:
    """Decode every file, in parallel, given its declared size. A file that fails yields its error message instead."""

    def compute_fingerprint(row: int) -> ImageFingerprint | str:
        try:
            with io.open_image_file(path := paths[row]) as image, Path(path).open("rb") as file:
                orientation = io.get_exif_orientation(image, sizes[row] if sizes else None)
                size = io.get_oriented_size(image, orientation)
                is_lossy = image.format in ("JPEG", "MPO", "WEBP", "AVIF", "JPEG2000", "GIF")
                # A JPEG decodes faster at a reduced size, and is still read to its end.
                _, box = image.draft("RGB", (4 * THUMBNAIL_SIZE, 4 * THUMBNAIL_SIZE)) or (None, None)
                thumbnail = io.to_rgb(image).resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR, box)
                digest = hashlib.file_digest(file, "sha256").digest() + bytes([orientation])
        except LabelsetsError as error:
            return str(error)
        return ImageFingerprint(path, size, digest, io.apply_orientation(thumbnail, orientation).tobytes(), is_lossy)

    return map_parallel(compute_fingerprint, range(len(paths)), 128, "Opening images")


def group_duplicates(fingerprints: Sequence[ImageFingerprint | str]) -> list[list[int]]:
    """Return the ascending indices in `fingerprints` of each group of two or more duplicates."""
    indices_by_digest: dict[bytes, list[int]] = {}
    distinct = []
    for index, fingerprint in enumerate(fingerprints):
        if isinstance(fingerprint, ImageFingerprint):
            if fingerprint.digest not in indices_by_digest:
                distinct.append(fingerprint)
            indices_by_digest.setdefault(fingerprint.digest, []).append(index)
    groups, pairs = list(indices_by_digest.values()), _find_candidate_pairs(distinct)
    is_duplicate = map_parallel(lambda pair: _is_duplicate(*(distinct[n] for n in pair)), pairs, 32, "Comparing images")
    # A duplicate merges only into the first image of a group, so that a slowly changing video does not form a chain.
    for earlier, later in sorted(compress(pairs, is_duplicate)):
        if groups[earlier]:
            groups[earlier] += groups[later]
            groups[later] = []
    return [sorted(members) for members in groups if len(members) > 1]


def _find_candidate_pairs(fingerprints: list[ImageFingerprint]) -> list[list[int]]:
    """Return the index pairs (earlier, later) that have similar thumbnails and the same aspect ratio."""
    if len(fingerprints) < 2:
        return []
    thumbnails = np.frombuffer(b"".join(fingerprint.thumbnail for fingerprint in fingerprints), np.uint8)
    pairs = _find_similar_thumbnails(thumbnails.reshape(len(fingerprints), -1))
    sizes = np.array([fingerprint.size for fingerprint in fingerprints])
    (w0, h0), (w1, h1) = sizes[pairs[:, 0]].T, sizes[pairs[:, 1]].T
    pairs = pairs[abs(w0 * h1 - w1 * h0) <= np.maximum(w0 + h0, w1 + h1)]  # resizing rounds by less than a pixel
    rank = np.arange(len(pairs)) - np.searchsorted(pairs[:, 1], pairs[:, 1])
    return pairs[rank < MAX_CANDIDATES].tolist()


def _find_similar_thumbnails(thumbnails: np.ndarray) -> np.ndarray:
    """Return the row pairs (earlier, later) of similar `thumbnails`, sorted by the later row and then by distance.

    Sorting by a locality-sensitive hash, the signs of random projections, nearly always makes similar rows adjacent.
    """
    centered = thumbnails.astype(np.float32)
    centered -= centered.mean(0)
    centered -= centered.mean(1, keepdims=True)
    rng, matches = np.random.default_rng(0), []
    for _ in range(HASH_COUNT):
        projected = centered @ rng.standard_normal((centered.shape[1], HASH_BITS + 1), np.float32)
        order = np.lexsort((projected[:, HASH_BITS], (projected[:, :HASH_BITS] > 0) @ (1 << np.arange(HASH_BITS))))
        ordered = thumbnails[order].astype(np.int16)
        for offset in range(1, WINDOW_SIZE + 1):
            differences = abs(ordered[offset:] - ordered[:-offset])
            similar = np.flatnonzero(differences.max(1) <= THUMBNAIL_TOLERANCE)
            a, b = order[similar], order[similar + offset]
            matches.append(np.stack([np.maximum(a, b), differences[similar].sum(1), np.minimum(a, b)], 1))
    return np.unique(np.concatenate(matches), axis=0)[:, [2, 0]]


def _is_duplicate(a: ImageFingerprint, b: ImageFingerprint) -> bool:
    if a.size == b.size and not (a.is_lossy or b.is_lossy):
        return has_same_pixels(a, b)
    images = io.read_image(a.path, a.size), io.read_image(b.path, b.size)
    if a.size == b.size and images[0].tobytes() == images[1].tobytes():
        return True
    width, height = (max(length // PATCH_SIZE, 1) for length in min(a.size, b.size))
    resized = (image.resize((width, height), Image.Resampling.BILINEAR) for image in images)
    first, second = (np.asarray(image.convert("YCbCr"), np.float32) for image in resized)
    differences = abs(first - second) * np.array([1, 0.5, 0.5], np.float32)  # JPEG stores chroma more coarsely
    contrast = float(first.std((0, 1)).max())  # in a low-contrast image, even a small difference is significant
    is_similar = differences.max() <= min(PATCH_TOLERANCE, contrast) and differences[..., 0].mean() <= MEAN_TOLERANCE
    return bool(contrast >= MIN_CONTRAST and is_similar)


def has_same_pixels(a: ImageFingerprint, b: ImageFingerprint) -> bool:
    """Return whether two files decode to exactly the same values."""
    if a.digest == b.digest or a.size != b.size:
        return a.digest == b.digest
    with io.open_image_file(a.path) as first, io.open_image_file(b.path) as second:
        if io.is_high_depth(first) and io.is_high_depth(second):  # scaling to 8 bits would hide small differences
            return np.array_equal(io.read_samples(first), io.read_samples(second), equal_nan=True)
    return io.read_image(a.path, a.size).tobytes() == io.read_image(b.path, b.size).tobytes()


def compute_difference(a: ImageFingerprint, b: ImageFingerprint) -> np.ndarray:
    """Return the zero-mean RGB difference [H, W, 3] of two images, at the size of the smaller."""
    images = (io.read_image(file.path, file.size).resize(min(a.size, b.size), Image.Resampling.BOX) for file in (a, b))
    difference = np.subtract(*(np.asarray(image, np.float32) for image in images))
    return difference - difference.mean((0, 1))
