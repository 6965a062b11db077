"""A run's log: `metrics.jsonl`, and the same scalars for TensorBoard."""

import json
from pathlib import Path
from typing import Any

from ..config import flatten_mapping
from ..runtime import distributed
from .directory import METRICS_FILE, write_file


def read_metrics(directory: Path) -> list[dict[str, Any]]:
    """Return the records of a run's log, without a last line that a crash truncated."""
    path = directory / METRICS_FILE
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def write_metrics(directory: Path, records: list[dict[str, Any]]) -> None:
    write_file(directory / METRICS_FILE, "".join(json.dumps(record) + "\n" for record in records).encode())


class MetricsLogger:
    """Writes on rank 0 only, between `open` and `close`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.writer: Any = None

    def open(self, step: int) -> None:
        """Discard the records after `step`, because a resumed run repeats those steps."""
        if distributed.get_rank() == 0:
            from torch.utils.tensorboard import SummaryWriter

            write_metrics(self.directory, [record for record in read_metrics(self.directory) if record["step"] <= step])
            self.writer = SummaryWriter(str(self.directory / "tensorboard"), purge_step=step + 1)

    def write_record(self, record: dict[str, Any]) -> None:
        if self.writer is None:
            return
        with (self.directory / METRICS_FILE).open("a") as file:
            file.write(json.dumps(record) + "\n")
        for name, value in flatten_mapping(record).items():
            if name != "step" and isinstance(value, int | float):
                self.writer.add_scalar(name.replace(".", "/"), value, record["step"])

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()
