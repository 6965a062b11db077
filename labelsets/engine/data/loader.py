"""Load batches in worker processes, and record the images that could not be read."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch.utils.data import DataLoader

from ...errors import LabelsetsError
from ..runtime.device import DeviceConfig
from .batch import Batch
from .detection import Collator
from .sampler import BatchSpec

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BatchLoader:
    device_config: DeviceConfig
    errors: dict[int, str] = field(default_factory=dict)  # by image row, why its file could not be read

    def iter_batches(self, collator: Collator, specs: Iterable[BatchSpec], use_workers: bool = True) -> Iterator[Batch]:
        """Prefetch the batches of `specs`, and yield each on the device."""
        device, worker_count = self.device_config.device, self.device_config.worker_count * use_workers
        loader = DataLoader(
            replace(collator, fixed_shapes=device.type != "cpu"),
            batch_size=None,
            sampler=specs,
            num_workers=worker_count,
            # Forked workers share the annotations, start immediately, and do not rerun the caller's script.
            multiprocessing_context="fork" if worker_count and sys.platform == "linux" else None,
            pin_memory=device.type != "cpu",
            worker_init_fn=_detach_process_group,
            generator=torch.Generator(),  # the default would consume the global random state
        )
        for batch in loader:
            for row, message in batch.errors:
                if row not in self.errors:
                    logger.warning("%s; skipping it", message)
                self.errors[row] = message
            yield batch.to(device)

    def ensure_no_errors(self) -> None:
        """Raise LabelsetsError if any image was skipped."""
        if self.errors:
            raise LabelsetsError(self.errors[min(self.errors)])


def _detach_process_group(_: int) -> None:
    """Ctrl-C and schedulers signal the process group, but the parent needs its workers until it has saved."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
