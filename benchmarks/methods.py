"""Measure each method's training time relative to the baseline's, including its inference passes over the dataset.

python benchmarks/methods.py voc2007/ImageSets/Main/trainval.txt --preset cpu --count 400
"""

import argparse
import tempfile
from pathlib import Path

from labelsets import load
from labelsets.engine import train
from labelsets.engine.runs.metrics import read_metrics
from labelsets.split import split


def measure_training_seconds(dataset, method, preset):
    with tempfile.TemporaryDirectory() as directory:
        train(dataset, directory, method=method, preset=preset, settings={"min_steps": 0})
        return read_metrics(Path(directory))[-1]["training_seconds"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--preset", default="cpu")
    parser.add_argument("--count", type=int, default=400, help="the number of images to train on")
    parser.add_argument("--methods", nargs="+", default=["mhc", "eps-mhc", "knn", "teacher"])
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        split(load(arguments.data).select(range(arguments.count)), mode="overlap").save(directory)
        dataset = load(directory)
    measure_training_seconds(dataset, "teacher", arguments.preset)  # warmup, which selects a kernel for each shape
    baseline_seconds = measure_training_seconds(dataset, "baseline", arguments.preset)
    print(f"baseline: {baseline_seconds:.1f} s", flush=True)
    for method in arguments.methods:
        overhead = measure_training_seconds(dataset, method, arguments.preset) / baseline_seconds - 1
        print(f"{method}: {overhead:+.1%}", flush=True)


if __name__ == "__main__":
    main()
