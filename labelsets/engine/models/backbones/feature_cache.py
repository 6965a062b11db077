"""A bounded disk cache of a frozen backbone's features, which all runs of a user share."""

import logging
import os
import shutil
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ....utils.paths import atomic_output

logger = logging.getLogger(__name__)

MIN_FREE_BYTES = 2 * 10**9  # left on the disk, so that the cache never makes a checkpoint fail
RESERVATION_COUNT = 32  # the directory is measured this many times while it fills, as other processes write too
CHECKSUM_BYTES = 4


def get_cache_directory() -> Path:
    root = os.environ.get("LABELSETS_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "labelsets")
    return Path(root, "features").expanduser()


@dataclass
class CacheUsage:
    """The counters from which the time that a cache will save is estimated."""

    max_bytes: int = 0
    byte_count: int = 0  # of all requested features
    miss_seconds: float = 0


class FeatureCache:
    """fp16 tensors by key, one file each. An entry that is absent, damaged or cannot be stored is a miss.

    At `max_bytes`, the least recently used entries are evicted, except those used since this cache was opened: every
    epoch reads every entry, so replacing them would turn all hits into misses.
    """

    def __init__(self, max_bytes: int) -> None:
        self.directory, self.max_bytes, self.open_time = get_cache_directory(), max_bytes, time.time()
        self.reserved_bytes, self.is_full, self.usage = 0, max_bytes == 0, CacheUsage(max_bytes)

    def get_or_compute(self, key: str, compute: Callable[[], Tensor]) -> Tensor:
        """Return the flattened fp16 result of `compute`, which `key` identifies."""
        if (features := self.read(key)) is None:
            start_time = time.perf_counter()
            self.write(key, features := compute().half().flatten())
            self.usage.miss_seconds += time.perf_counter() - start_time
        self.usage.byte_count += features.nbytes
        return features

    def read(self, key: str) -> Tensor | None:
        path = self.directory / f"{key}.fp16"
        try:
            content = bytearray(path.read_bytes())
        except OSError:
            return None
        values, checksum = memoryview(content)[:-CHECKSUM_BYTES], content[-CHECKSUM_BYTES:]
        if not values or checksum != _compute_checksum(values):
            return None
        with suppress(OSError):
            os.utime(path)
        return torch.frombuffer(values, dtype=torch.float16)

    def write(self, key: str, features: Tensor) -> None:
        if self.is_full:
            return
        values = features.numpy().tobytes()
        try:
            self._reserve(len(values) + CHECKSUM_BYTES)
            with atomic_output(self.directory / f"{key}.fp16", replace=True) as temporary_path:
                temporary_path.write_bytes(values + _compute_checksum(values))
        except OSError as error:
            self.is_full = True
            logger.info("Further features are recomputed instead of cached in %s: %s", self.directory, error)

    def _reserve(self, byte_count: int) -> None:
        """Evict entries until `byte_count` more bytes fit. Raise OSError if they cannot."""
        if byte_count > self.reserved_bytes:
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            entries = []
            for path in self.directory.glob("*.fp16"):  # includes the temporary files of killed processes
                with suppress(FileNotFoundError):  # evicted by another process
                    entries.append(((status := path.stat()).st_mtime, status.st_size, path))
            free_bytes = shutil.disk_usage(self.directory).free - MIN_FREE_BYTES
            available = min(free_bytes, self.max_bytes - sum(size for _, size, _ in entries))
            reservation = max(byte_count, self.max_bytes // RESERVATION_COUNT)
            for use_time, size, path in sorted(entries):
                if available >= reservation or use_time >= self.open_time - 1:  # file times come from a coarser clock
                    break
                path.unlink(missing_ok=True)
                available += size
            if available < byte_count:
                raise OSError(f"it has reached cache_gigabytes={self.max_bytes / 1e9:g}, or the disk is nearly full")
            self.reserved_bytes = min(available, reservation)
        self.reserved_bytes -= byte_count


def _compute_checksum(values: bytes | memoryview) -> bytes:
    return zlib.crc32(values).to_bytes(CHECKSUM_BYTES)
