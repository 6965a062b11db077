"""Communication between ranks, and launching them. With one process, every collective is the identity."""

import logging
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging.handlers import QueueHandler
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...errors import LabelsetsError
from ...utils.progress import is_main_process


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def shard_by_rank[T](items: list[T]) -> list[T]:
    """Return this rank's contiguous slice of `items`. Shards are not padded to equal length."""
    return items[get_rank() * len(items) // get_world_size() : (get_rank() + 1) * len(items) // get_world_size()]


def reduce_any(*flags: bool) -> list[bool]:
    """Return whether each flag is set on any rank."""
    return gather_tensors(torch.tensor([flags], dtype=torch.uint8)).any(0).bool().tolist()


def gather_tensors(local_tensor: Tensor) -> Tensor:
    """Concatenate the ranks' tensors, which have one shape, in rank order."""
    if get_world_size() == 1:
        return local_tensor
    tensors = [torch.empty_like(local_tensor) for _ in range(get_world_size())]
    dist.all_gather(tensors, local_tensor.contiguous())
    return torch.cat(tensors)


def gather_objects[T](local_value: T) -> list[T]:
    """Return every rank's value, in rank order."""
    values = [local_value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, local_value)
    return values


def run_on_main_process[T](function: Callable[[], T]) -> T:
    """Call `function` on rank 0 only. Every rank receives its result or its error, so none blocks."""
    if get_world_size() == 1:
        return function()
    result: T | Exception | None = None
    if get_rank() == 0:
        try:
            result = function()
        except (LabelsetsError, OSError) as error:
            result = error
    result = gather_objects(result)[0]
    if isinstance(result, Exception):
        raise result
    return result  # type: ignore[return-value]


@contextmanager
def join_process_group(init_method: str = "env://") -> Iterator[None]:
    """Initialize the process group, if torchrun or `launch_ranks` started several ranks."""
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    if world_size == 1 or dist.is_initialized():
        yield
        return
    # Host tensors use gloo even with CUDA, so that exchanging them never synchronizes a GPU.
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, init_method, world_size=world_size, rank=int(os.environ["RANK"]))
    try:
        yield
    finally:
        dist.destroy_process_group()


def launch_ranks(function: Callable[[], object], world_size: int) -> None:
    """Run `function` in `world_size` local processes. Forward stop signals to them, and their logs and errors back."""
    context = torch.multiprocessing.get_context("spawn")
    error_queue, log_queue = context.SimpleQueue(), context.Queue()

    def forward_logs() -> None:
        while not log_queue.empty():
            record = log_queue.get()
            if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
                logger.handle(record)

    with tempfile.TemporaryDirectory() as directory:
        arguments = (function, world_size, Path(directory, "store").as_uri(), error_queue, log_queue)
        processes = torch.multiprocessing.spawn(_run_rank, arguments, world_size, join=False)
        with handle_stop_signals(lambda: os.kill(processes.pids()[0], signal.SIGTERM)):
            try:
                while not processes.join(timeout=0.2):
                    forward_logs()
            except torch.multiprocessing.ProcessExitedException:
                if error_queue.empty():
                    raise
                raise error_queue.get() from None
            finally:
                forward_logs()


def _run_rank(rank: int, function: Callable[[], object], size: int, store_uri: str, errors: Any, logs: Any) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    logger = logging.getLogger("labelsets")
    logger.handlers, logger.propagate = [QueueHandler(logs)], False
    logger.setLevel(logging.INFO if is_main_process() else logging.WARNING)
    if Path("/sys/class/net/lo").exists():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(max(1, torch.get_num_threads() // size))
    with join_process_group(store_uri):
        try:
            function()
        except (LabelsetsError, OSError) as error:
            errors.put(error)
            raise SystemExit(1) from None


@contextmanager
def handle_stop_signals(callback: Callable[[], object]) -> Iterator[None]:
    """Call `callback` on SIGINT or SIGTERM instead of terminating."""
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {number: signal.signal(number, lambda *_: callback()) for number in signals}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
