"""Formatting for error and log messages."""

import logging
from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from itertools import islice
from pathlib import Path

log = logging.getLogger(__name__)


def format_truncated_list(items: Collection[object], limit: int = 5) -> str:
    """Format at most `limit` of `items`, as in `a, b, c and 12 more`."""
    suffix = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(str, islice(items, limit))) + suffix


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a hint to append to a message about the unknown `name`, or "" if none of `valid_names` is similar."""
    matches = get_close_matches(name, list(valid_names), n=1)
    return f" (did you mean '{matches[0]}'?)" if matches else ""


def log_repairs(path: Path, repair: str, records: Sequence[object], level: int = logging.WARNING) -> None:
    """Log the count and the first three of the `records` in `path` that needed `repair`, if there are any."""
    if len(records):
        log.log(level, "%s: %s: %s (%s)", path, repair, f"{len(records):,}", format_truncated_list(records, 3))
