"""Parallel map with a progress bar, for work on many small files."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..errors import LabelsetsError
from .progress import show_progress

MAX_WORKERS = 16

_worker_task: Any = None  # in a worker process: the function and the items, which are inherited and never pickled


def get_core_count() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_worker_count() -> int:
    return min(get_core_count(), MAX_WORKERS)


def map_batches[T, R](
    function: Callable[[Sequence[T]], R], items: Sequence[T], batch_size: int, description: str
) -> list[R]:
    """Call `function` on consecutive batches of `items`, and return the results in order."""
    batches = [slice(start, start + batch_size) for start in range(0, len(items), batch_size)]
    results: list[R] = []
    # The workers start before the progress bar, whose thread would prevent forking.
    with _run_workers(function, items, batches) as outputs, show_progress(description, len(items)) as advance:
        for result in outputs:
            advance(min(batch_size, len(items) - batch_size * len(results)))
            results.append(result)
    return results


def map_parallel[T, R](function: Callable[[T], R], items: Sequence[T], batch_size: int, description: str) -> list[R]:
    """Call `function` on each item, `batch_size` items per worker task, and return the results in order."""
    batches = map_batches(lambda batch: list(map(function, batch)), items, batch_size, description)
    return [result for batch in batches for result in batch]


@contextmanager
def _run_workers(function: Callable[[Any], Any], items: Sequence[Any], batches: list[slice]) -> Iterator[Iterator[Any]]:
    """Yield an iterator over the results. The workers stop on exit, before the caller deletes their files.

    Forked processes run Python in parallel and start immediately, but are safe only on Linux, with no other thread.
    Otherwise threads overlap the disk reads and image decoding. Spawned processes would rerun the caller's script.
    """
    if len(batches) < 2 or get_worker_count() < 2:
        yield (function(items[batch]) for batch in batches)
        return
    from concurrent import futures
    from multiprocessing import current_process, get_context

    pool: futures.Executor
    if sys.platform == "linux" and threading.active_count() == 1 and not current_process().daemon:
        pool = futures.ProcessPoolExecutor(
            get_worker_count(), get_context("fork"), _initialize_worker, (function, items)
        )
        results = pool.map(_process_batch, batches)
    else:
        pool = futures.ThreadPoolExecutor(get_worker_count())
        results = pool.map(function, [items[batch] for batch in batches])
    try:
        yield results
    except futures.BrokenExecutor:
        raise LabelsetsError("a worker process was killed, probably for lack of memory") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _initialize_worker(*task: Any) -> None:
    global _worker_task
    _worker_task = task
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent process handles Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _process_batch(batch: slice) -> Any:
    function, items = _worker_task
    return function(items[batch])
