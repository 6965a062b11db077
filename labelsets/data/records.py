"""JSON objects, stored as the bytes that were read.

Segmentations are 90% of a COCO file, and most commands only copy them. So a record remains a span of its file's bytes:
it is lossless, it is decoded only on demand, and a forked loader worker has no Python objects to copy.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from ..errors import LabelsetsError
from ..utils.progress import track_progress

BLOCK_SIZE = 2048  # records decoded at a time: few enough that their Python objects stay in the CPU cache
LARGE_RECORD_COUNT = 200_000  # more records than this take long enough to need a progress bar


def _convert_numpy(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} cannot be written as JSON")


encode_json = msgspec.json.Encoder(enc_hook=_convert_numpy).encode
decode_shallow = msgspec.json.Decoder(list[dict[str, msgspec.Raw]]).decode


def decode_json(text: bytes | memoryview | msgspec.Raw, decode: Callable[[Any], Any] = msgspec.json.decode) -> Any:
    """Decode JSON that the reader skipped. Raise LabelsetsError for a value that cannot be decoded, such as 1e999."""
    try:
        return decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise LabelsetsError(f"a record cannot be read: {error}") from error


@dataclass(frozen=True, eq=False, repr=False)
class Records:
    """A column of JSON objects: row n is `buffers[buffer_index[n]][start[n]:end[n]]`."""

    buffers: tuple[np.ndarray, ...]  # uint8
    buffer_index: np.ndarray
    start: np.ndarray
    end: np.ndarray

    @classmethod
    def from_spans(cls, buffer: np.ndarray, start: np.ndarray, end: np.ndarray) -> "Records":
        return cls((buffer,), np.zeros(len(start), np.int32), start, end)

    @classmethod
    def empty(cls, row_count: int) -> "Records":
        """Return `row_count` records without fields."""
        return cls.from_spans(np.frombuffer(b"{}", np.uint8), np.zeros(row_count, np.int64), np.full(row_count, 2))

    @classmethod
    def from_dicts(cls, records: Sequence[Mapping[str, Any] | None]) -> "Records":
        encoded = [encode_json(record) if record else b"{}" for record in records]
        lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
        end = np.cumsum(lengths + 1) - 1
        return cls.from_spans(np.frombuffer(b",".join(encoded), np.uint8), end - lengths, end)

    @classmethod
    def concatenate(cls, parts: Sequence["Records"]) -> "Records":
        offsets = np.cumsum([0, *(len(part.buffers) for part in parts)], dtype=np.int32)
        return cls(
            tuple(buffer for part in parts for buffer in part.buffers),
            np.concatenate([part.buffer_index + offset for part, offset in zip(parts, offsets, strict=False)]),
            np.concatenate([part.start for part in parts]),
            np.concatenate([part.end for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, rows: np.ndarray | slice) -> "Records":
        return Records(self.buffers, self.buffer_index[rows], self.start[rows], self.end[rows])

    def replace_rows(self, rows: np.ndarray, records: Sequence[Mapping[str, Any]]) -> "Records":
        """Return the column with other records at `rows`."""
        return self._substitute_rows(rows, [Records.from_dicts(records)])

    def edit_rows(self, rows: np.ndarray, edit: Callable[[dict[str, Any]], dict[str, Any]]) -> "Records":
        """Return the column with `edit` applied at `rows`. It receives each record with undecoded values."""
        old = self[rows]
        blocks = (decode_json(old[block].to_json_array(), decode_shallow) for block in old.iter_blocks("Editing"))
        return self._substitute_rows(rows, [Records.from_dicts([*map(edit, block)]) for block in blocks])

    def _substitute_rows(self, rows: np.ndarray, parts: Sequence["Records"]) -> "Records":
        index = np.arange(len(self))
        index[rows] = len(self) + np.arange(len(rows))
        return Records.concatenate([self, *parts])[index]

    def get_raw(self, row: int) -> memoryview:
        return self.buffers[self.buffer_index[row]].data[self.start[row] : self.end[row]]

    def get_fields(self, row: int) -> dict[str, Any]:
        return decode_json(self.get_raw(row))

    def iter_blocks(self, description: str) -> Iterator[slice]:
        blocks = [slice(start, start + BLOCK_SIZE) for start in range(0, len(self), BLOCK_SIZE)]
        return track_progress(blocks, description, len(blocks)) if len(self) > LARGE_RECORD_COUNT else iter(blocks)

    def join_bytes(self) -> bytes | memoryview:
        """Return the records, separated by commas. Records that are adjacent in a buffer are copied as one span."""
        if not len(self):
            return b""
        indices = self.buffer_index
        boundaries = np.flatnonzero((self.start[1:] != self.end[:-1] + 1) | (indices[1:] != indices[:-1]))
        first_rows, last_rows = np.append(0, boundaries + 1), np.append(boundaries, len(self) - 1)
        views = {index: self.buffers[index].data for index in set(indices[first_rows].tolist())}
        spans = indices[first_rows].tolist(), self.start[first_rows].tolist(), self.end[last_rows].tolist()
        chunks = [views[index][start:end] for index, start, end in zip(*spans, strict=True)]
        return chunks[0] if len(chunks) == 1 else b",".join(chunks)

    def to_json_array(self) -> bytes:
        return b"".join((b"[", self.join_bytes(), b"]"))
