"""Evaluate semantic segmentation at each level of supervision, on PASCAL VOC.

    python benchmarks/semantic.py voc2007 -o semantic [--rows masks points] [--seeds 0 1]

It evaluates on Segmentation/test.txt. With --held-out, for tuning, it instead excludes every fifth image with masks
from training and evaluates on those. Runs that exist in the output directory are resumed.
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np

from labelsets import load
from labelsets.engine import train
from labelsets.engine.config_files import parse_override
from labelsets.weaken import weaken

TAG_SECONDS_PER_IMAGE = 20  # a budget experiment has the annotation time that tagging every image would take
PUBLISHED_OVERRIDES = {"semantic.exclusion": 0, "semantic.refine_boxes": False}
# For each row of the results table, the options of `weaken` and the config overrides.
EXPERIMENTS = {
    "masks": (None, {}),
    "masks-and-more-boxes": (None, {}),
    "rectangles": ({"to": "boxes"}, PUBLISHED_OVERRIDES | {"semantic.boxes": "rectangles"}),
    "grabcut": ({"to": "boxes"}, PUBLISHED_OVERRIDES | {"semantic.boxes": "grabcut"}),
    "points-no-prior": ({"to": "points"}, PUBLISHED_OVERRIDES | {"semantic.prior": 0}),
}
for level in ("boxes", "squiggles", "points", "tags"):
    EXPERIMENTS[level], EXPERIMENTS[f"{level}-published"] = ({"to": level}, {}), ({"to": level}, PUBLISHED_OVERRIDES)
for level in ("masks", "squiggles", "points"):
    EXPERIMENTS[f"budget-{level}"] = ({"to": "tags", "keep_masks": 1} if level == "masks" else {"to": level}, {})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("voc", type=Path)
    parser.add_argument("-o", "--out", type=Path, required=True)
    parser.add_argument("--rows", nargs="*", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1])
    parser.add_argument("--preset", default="cpu")
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--set", nargs="*", type=parse_override, default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()

    image_sets = arguments.voc / "ImageSets"
    train_set, ground_truth = load(image_sets / "Segmentation/trainval.txt"), load(image_sets / "Segmentation/test.txt")
    if arguments.held_out:
        is_held_out = np.arange(len(train_set)) % 5 == 0
        train_set, ground_truth = train_set.select(~is_held_out), train_set.select(is_held_out)
    for seed, name in product(arguments.seeds, arguments.rows):
        (weaken_options, overrides), dataset = EXPERIMENTS[name], train_set
        if name == "masks-and-more-boxes":
            dataset = load(image_sets / "Main/trainval.txt")
            dataset = dataset.select(~np.isin(dataset.images.id, ground_truth.images.id))
        if weaken_options:
            budget_hours = TAG_SECONDS_PER_IMAGE * len(dataset) / 3600 if name.startswith("budget") else None
            dataset = weaken(dataset, **weaken_options, budget=budget_hours, seed=seed)
        overrides = overrides | {"seed": seed} | dict(arguments.set)
        run_directory = arguments.out / f"{name}-{seed}"
        segmenter = train(
            dataset, run_directory, task="semantic", preset=arguments.preset, settings=overrides, resume=True
        )
        single_scale_miou = segmenter.evaluate(ground_truth).mIoU
        refined_miou = segmenter.evaluate(ground_truth, multi_scale=True, crf=True).mIoU
        scores = f"mIoU {100 * single_scale_miou:.1f}, with three scales and the CRF {100 * refined_miou:.1f}"
        print(f"{name}, seed {seed}, {len(dataset)} images: {scores}", flush=True)


if __name__ == "__main__":
    main()
