"""Measure the memory of a loader worker over one epoch of a large COCO file. Linux only.

    python benchmarks/loader_memory.py instances_train2017.json

A forked worker that accesses Python objects copies their pages, so its memory grows throughout the epoch. Only the
annotations can cause that, so one small image substitutes for every file.
"""

import argparse
import multiprocessing
from pathlib import Path

import numpy as np
from PIL import Image

from labelsets import load
from labelsets.engine.data.detection import Collator, DetectionDataset
from labelsets.engine.data.loader import BatchLoader
from labelsets.engine.data.sampler import BatchSampler
from labelsets.engine.runs.resolution import resolve_config
from labelsets.engine.runtime.device import DeviceConfig

OVERRIDES = {"epochs": 1, "batch_size": 64, "workers": 1, "input.short_side": 32, "device": "cpu"}


class BlankImageDataset(DetectionDataset):
    def read_image(self, row):
        self.source.images.file_name[row]  # a real worker reads the file name
        return Image.new("RGB", (32, 32))


def read_private_megabytes(pid):
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private_")) // 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--masks", action="store_true")
    arguments = parser.parse_args()

    config, dataset = resolve_config("fast", OVERRIDES), BlankImageDataset(load(arguments.data))
    sampler = BatchSampler(np.arange(len(dataset)), dataset.sizes, config)
    print(f"{len(dataset):,} images, {len(dataset.objects):,} annotations")
    if arguments.masks:
        # As in training, this fills the `has_masks` cache before the worker is forked.
        print(f"{dataset.has_masks.sum():,} images have masks")
    collator = Collator(dataset, mask_size=56 * arguments.masks)
    report_steps = np.linspace(0.05 * sampler.step_count, sampler.step_count - 5, 5).astype(int)
    batches = BatchLoader(DeviceConfig.from_config(config)).iter_batches(collator, sampler.iter_specs())
    for step, _ in enumerate(batches):
        if step in report_steps:
            [worker] = multiprocessing.active_children()
            print(f"{step / sampler.step_count:.0%} of the epoch: {read_private_megabytes(worker.pid)} MB private")


if __name__ == "__main__":
    main()
