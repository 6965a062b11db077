"""Progress bars and status lines, shown only if stderr is a terminal. Other messages go through `logging`."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_status: str | None = ""  # the text on the terminal's last line, or None while a progress bar is shown


def is_main_process() -> bool:
    """Return whether this is rank 0. Only it shows progress and informational messages, but any rank may warn."""
    return os.environ.get("RANK", "0") == "0"


def _is_progress_enabled() -> bool:
    return sys.stderr is not None and sys.stderr.isatty() and is_main_process()


@contextmanager
def show_status(description: str | None) -> Iterator[None]:
    """Show `description` during work with no countable steps. This starts no thread, so the work may fork.

    None reserves the line for a progress bar, which hides any nested status.
    """
    global _status
    if (previous := _status) is None or not _is_progress_enabled():
        yield
        return
    text = "" if description is None else f"{description}..."
    _status = text or None
    _overwrite_line(previous, text)
    try:
        yield
    finally:
        _overwrite_line(text, previous)
        _status = previous


def _overwrite_line(old_text: str, new_text: str) -> None:
    """Leave the cursor at the start of the line, so that the next log message overwrites the status."""
    print(new_text.ljust(len(old_text)), end="\r", file=sys.stderr, flush=True)


@cache
def _get_console() -> Any:
    """Return the console of all progress bars. Sharing it draws a nested bar below the outer one."""
    from rich.console import Console

    return Console(file=sys.stderr)


@contextmanager
def show_progress(description: str, total: int | None, completed: int = 0) -> Iterator[Callable[..., None]]:
    """Show a progress bar, and yield `advance(amount=1, status="")` to update it."""
    if not _is_progress_enabled():
        yield lambda amount=1, status="": None
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    title, suffix = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[status]}"))
    columns = title, BarColumn(), MofNCompleteColumn(), suffix, TimeRemainingColumn()
    with show_status(None), Progress(*columns, console=_get_console(), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task(description, total=total, completed=completed, status="")
        yield lambda amount=1, status="": bar.update(task, advance=amount, status=status)


def track_progress[T](items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yield `items` while showing a progress bar."""
    with show_progress(description, total) as advance:
        for item in items:
            yield item
            advance()
