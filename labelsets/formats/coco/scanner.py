"""Open a COCO file without decoding its `images` and `annotations` lists.

A JSON decoder does not report byte offsets, so this module locates the records by their braces. A decoder still
validates every byte: the records when their columns are read, and the rest of the document here.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ...data.records import Records, encode_json
from ...errors import LabelsetsError
from ...utils.parallel import get_core_count

CHUNK_SIZE = 1 << 19  # bytes scanned at a time, which fit in the CPU cache
MAX_THREADS = 4  # beyond this, memory bandwidth is the limit
QUOTE, BACKSLASH, COMMA, OPEN, CLOSE = b'"\\,{}'
RECORD_LIST_START = re.compile(rb'[{,]\s*"(images|annotations)"\s*:\s*\[\s*\Z')


class Document(NamedTuple):
    fields: Any  # the decoded document, with the two lists empty
    images: Records
    annotations: Records


def open_document(path: Path) -> Document:
    """Open standard JSON, or raise msgspec.DecodeError. Decoding the records may raise it later."""
    text, thread_count = np.empty(path.stat().st_size, np.uint8), min(get_core_count(), MAX_THREADS)
    bytes_per_thread = len(text) // thread_count + 1

    def read_range(start: int) -> int:
        with path.open("rb") as file:
            file.seek(start)
            return file.readinto(text.data[start : start + bytes_per_thread])

    with ThreadPoolExecutor(thread_count) as pool:  # page faults take most of the time, and they run in parallel
        if sum(pool.map(read_range, range(0, len(text), bytes_per_thread))) < len(text):
            raise LabelsetsError(f"{path} changed while it was being read")
    return _locate_records(text)


def open_lenient(path: Path) -> Document:
    """Open what Python's json module accepts, such as a BOM or NaN, or raise an error that locates the fault."""
    try:
        content = json.loads(path.read_bytes())
        for key in ("images", "annotations") if isinstance(content, dict) else ():
            records = content.get(key) or []
            if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
                raise LabelsetsError(f"{path}: '{key}' must be a list of objects")
        return _locate_records(np.frombuffer(encode_json(content), np.uint8))
    except RecursionError as error:
        raise LabelsetsError(f"{path}: its lists and objects are nested too deeply") from error
    except UnicodeDecodeError as error:
        raise LabelsetsError(f"{path}: is not UTF-8 text (byte {error.start}); save it as UTF-8") from error
    except (ValueError, msgspec.DecodeError) as error:
        raise LabelsetsError(f"{path}: not valid JSON: {error}") from error


def _locate_records(text: np.ndarray) -> Document:
    offsets, is_open, quote_counts = _find_braces(text)
    depth = np.cumsum(is_open.view(np.int8) * 2 - 1, dtype=np.int32)
    opening, closing = np.flatnonzero(is_open & (depth == 2)), np.flatnonzero(~is_open & (depth == 1))
    if len(opening) != len(closing):
        raise msgspec.DecodeError("unbalanced braces")
    starts, ends = offsets[opening], offsets[closing] + 1
    # There is no string, and so no key, between the objects of one list.
    list_starts = np.flatnonzero(quote_counts[opening] != np.append(np.int32(-1), quote_counts[closing])[:-1]).tolist()

    lists, remainder, offset = {}, [], 0
    for start, end in pairwise([*list_starts, len(starts)]):
        key = RECORD_LIST_START.search(text.data[ends[start - 1] if start else 0 : starts[start]])
        if key and (text[ends[start : end - 1]] == COMMA).all():
            # A record begins right after its comma, so that the bytes between two records are validated too.
            record_starts = np.append(starts[start], ends[start : end - 1] + 1)
            lists[key[1]] = Records.from_spans(text, record_starts, ends[start:end])
            remainder.append(text.data[offset : starts[start]])
            offset = ends[end - 1]
    fields = msgspec.json.decode(b"".join([*remainder, text.data[offset:]]))
    return Document(fields, lists.get(b"images", Records.empty(0)), lists.get(b"annotations", Records.empty(0)))


def _find_braces(text: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the offsets of the braces outside strings, whether each is opening, and the count of quotes before it."""
    starts = range(0, len(text) + 1, CHUNK_SIZE)
    with ThreadPoolExecutor(min(get_core_count(), MAX_THREADS)) as pool:
        braces, is_open, local_counts, totals = zip(*pool.map(partial(_scan_chunk, text), starts), strict=True)
    lengths = list(map(len, braces))
    offsets = np.repeat(starts, lengths)
    offsets += np.concatenate(braces)
    # The count may overflow, because only its parity and its changes matter.
    quote_counts = np.repeat(np.cumsum([0, *totals[:-1]]).astype(np.int32), lengths) + np.concatenate(local_counts)
    is_outside_string = quote_counts & 1 == 0
    kept = slice(None) if is_outside_string.all() else is_outside_string
    return offsets[kept], np.concatenate(is_open)[kept], quote_counts[kept]


def _scan_chunk(text: np.ndarray, start: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Return the arrays of `_find_braces` for one chunk, including braces in strings, and its total of quotes."""
    chunk = text[start : start + CHUNK_SIZE]
    braces = np.flatnonzero(chunk >= OPEN)  # a single pass, since few other bytes are this large
    braces = braces[(chunk[braces] == OPEN) | (chunk[braces] == CLOSE)]
    is_quote = np.zeros(CHUNK_SIZE, bool)
    np.equal(chunk, QUOTE, out=is_quote[: len(chunk)])
    previous = max(start - 1, 0)
    after_backslash = np.flatnonzero(text[previous : start + CHUNK_SIZE - 1] == BACKSLASH) + (previous + 1 - start)
    for offset in after_backslash[is_quote[after_backslash]].tolist():
        is_quote[offset] = not _is_escaped(text, start + offset)
    # There are too many quotes to list, so they are counted per 64-bit word, minus those after the brace in its word.
    words = np.packbits(is_quote, bitorder="little").view("<u8")
    totals = np.cumsum(np.bitwise_count(words), dtype=np.int32)
    quote_counts = totals[braces >> 6] - np.bitwise_count(words[braces >> 6] >> (braces & 63).astype(np.uint64))
    return braces.astype(np.int32), chunk[braces] == OPEN, quote_counts, int(totals[-1])


def _is_escaped(text: np.ndarray, offset: int) -> bool:
    start = offset
    while start and text[start - 1] == BACKSLASH:
        start -= 1
    return (offset - start) % 2 == 1
