"""Measure the time and memory of the `knn` feature database at the thesis' size, on synthetic features.

python benchmarks/knn_database.py [--approximate]
"""

import argparse
import resource
import time

import numpy as np
import torch

from labelsets.engine.config import KnnConfig
from labelsets.engine.methods.knn import FeatureDatabase

STEP_COUNT, QUERIES_PER_STEP = 20, 16


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--features", type=int, default=860_000)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--classes", type=int, default=80)
    parser.add_argument("--approximate", action="store_true")
    arguments = parser.parse_args()

    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, arguments.classes + 1) ** 1.2  # class 0 is about as frequent as COCO's person
    labels = rng.choice(arguments.classes, arguments.features, p=frequencies / frequencies.sum())
    features = rng.random((arguments.features, arguments.width), np.float32)
    features[np.arange(len(labels)), labels] += 6  # separate the classes, as training does
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    config = KnnConfig(approximate=arguments.approximate)

    start_time = time.perf_counter()
    database = FeatureDatabase(features, labels, arguments.classes, config, device)
    build_end_time = time.perf_counter()
    for rows in rng.integers(len(labels), size=(STEP_COUNT, QUERIES_PER_STEP)):
        database.is_near(features[rows], labels[rows])
    search_milliseconds = 1000 * (time.perf_counter() - build_end_time) / STEP_COUNT
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"index and thresholds {build_end_time - start_time:.1f} s; "
        f"{QUERIES_PER_STEP} RoIs {search_milliseconds:.0f} ms; peak {peak_gigabytes:.1f} GB"
    )


if __name__ == "__main__":
    main()
