"""Train and score methods on PASCAL VOC in scenarios with missing labels.

    python benchmarks/scenarios.py voc2007 -o scenarios --scenarios cameras-all-labels cameras [--preset fast]

`cameras` is the disjoint split with a different simulated camera for each part, so that an image's appearance
identifies its label set. `random` is a disjoint split with `--assign random`. `few` is an overlap split of 300 images.
`with-bccd` merges 1,700 images with the BCCD blood cell dataset (--bccd), and judges every class on every test image.
With --held-out, it trains on two fifths of trainval and evaluates on another fifth instead of on the test list. Runs
that exist in the output directory are resumed.
"""

import argparse
import json
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

from labelsets import load
from labelsets.engine import train
from labelsets.engine.config_files import parse_override
from labelsets.engine.runs.metrics import read_metrics
from labelsets.merge import merge
from labelsets.split import split
from labelsets.utils.paths import atomic_output

SCENARIOS = ("all-labels", "overlap", "disjoint", "random", "few", "cameras-all-labels", "cameras", "with-bccd")
CHANNEL_GAINS = np.array([1.1, 0.95, 0.8])


def apply_camera(image, camera):
    """Camera 0 is blurred and warm, camera 1 is sharpened and cool, and camera 2 is grayscale."""
    if camera == 2:
        return image.convert("L")
    pixels, blurred = np.asarray(image, float), np.asarray(image.filter(ImageFilter.BoxBlur(1)), float)
    pixels = blurred * CHANNEL_GAINS if camera == 0 else (2 * pixels - blurred) * CHANNEL_GAINS[::-1]
    return Image.fromarray(pixels.clip(0, 255).round().astype(np.uint8))


def apply_cameras(dataset, cameras, image_directory):
    """Return `dataset` with each image processed by its entry in `cameras`, and stored in `image_directory`."""
    if not image_directory.exists():
        with atomic_output(image_directory, is_directory=True) as temporary_directory:
            for row, camera in enumerate(cameras):
                image = Image.open(dataset.image_path(row)).convert("RGB")
                apply_camera(image, camera).save(temporary_directory / dataset.image_path(row).name, quality=95)
    return replace(dataset, sources=(replace(dataset.sources[0], image_root=image_directory.resolve()),), origin=None)


def build_scenario(name, arguments):
    """Return the training set, the same images with all labels, and the test set."""
    train_path = arguments.voc / "ImageSets/Main/trainval.txt"
    test_path = train_path if arguments.held_out else train_path.with_name("test.txt")
    labels, test_set = load(train_path), load(test_path)
    train_ids = labels.images.id[np.arange(len(labels)) % 5 < (2 if arguments.held_out else 5)]
    if name.startswith("cameras"):
        parts = split(labels, mode="disjoint").train
        cameras = np.argmax([np.isin(labels.images.id, part.images.id) for part in parts], 0)
        labels = apply_cameras(labels, cameras, arguments.out / "images/by-part")
        image_directory = arguments.out / f"images/{test_path.stem}-in-turn"
        test_set = apply_cameras(test_set, np.arange(len(test_set)) % 3, image_directory)
    if arguments.held_out:
        test_set = test_set.select(np.arange(len(test_set)) % 5 == 4)

    def select_training_images(dataset):
        return dataset.select(np.isin(dataset.images.id, train_ids))

    if name == "with-bccd":
        bccd_train, bccd_test = (load(arguments.bccd / f"ImageSets/Main/{subset}.txt") for subset in ("train", "val"))
        if not arguments.held_out:
            bccd_train, bccd_test = merge(bccd_train, bccd_test), load(arguments.bccd / "ImageSets/Main/test.txt")
        test_set = merge(test_set, bccd_test)
        dataset = merge(select_training_images(labels).select(range(1700)), bccd_train)
        return dataset, None, test_set.with_annotated(test_set.classes)
    if name.endswith("all-labels"):
        return select_training_images(labels), None, test_set
    if name == "few":
        return merge(*split(select_training_images(labels).select(range(300)), mode="overlap").train), labels, test_set
    options = {"mode": "overlap" if name == "overlap" else "disjoint", "assign": "content"}
    parts = split(labels, **options | ({"assign": "random"} if name == "random" else {})).train
    return merge(*map(select_training_images, parts)), labels, test_set


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("voc", type=Path)
    parser.add_argument("-o", "--out", type=Path, required=True)
    parser.add_argument("--bccd", type=Path)
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=["cameras-all-labels", "cameras"])
    parser.add_argument("--methods", nargs="+", default=["baseline", "marginal", "teacher"])
    parser.add_argument("--preset", default="cpu")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--set", nargs="*", type=parse_override, default=[], metavar="KEY=VALUE")
    parser.add_argument("--name", default="run", help="distinguishes runs with different options")
    arguments = parser.parse_args()
    if "with-bccd" in arguments.scenarios and arguments.bccd is None:
        parser.error("the with-bccd scenario needs --bccd")

    for scenario in arguments.scenarios:
        dataset, labels, test_set = build_scenario(scenario, arguments)
        methods = ["baseline"] if scenario.endswith("all-labels") else arguments.methods
        for seed, method in product(arguments.seeds, methods):
            directory = arguments.out / f"{arguments.name}-{arguments.preset}-{scenario}-{method}-{seed}"
            options = {"method": method, "preset": arguments.preset, "settings": {"seed": seed, **dict(arguments.set)}}
            scores = (
                train(dataset, directory, val=(), withheld_labels=labels, resume=True, **options)
                .evaluate(test_set)
                .bbox
            )
            records = read_metrics(directory)
            minutes = sum(record.get("training_seconds", 0) for record in records) / 60
            rounds = [record["teacher"] for record in records if "teacher" in record][-1:]
            quality = [{key: last.get(key) for key in ("added", "precision", "recall")} for last in rounds]
            summary = (
                f"AP {100 * scores.AP:.1f}, AP50 {100 * scores.AP50:.1f}, recall {scores.recall:.2f}, {minutes:.1f} min"
            )
            print(f"{directory.name}: {summary}", *map(json.dumps, quality), flush=True)


if __name__ == "__main__":
    main()
