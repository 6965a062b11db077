"""Compare mask heads on a frozen detector, with the masks of half the classes withheld.

    python benchmarks/mask_heads.py RUN voc2007/ImageSets/Segmentation/trainval.txt \
        voc2007/ImageSets/Segmentation/test.txt -o heads

Every second class, in name order, keeps only its boxes. Every fifth training image is held out for model selection.
The score is the mask AP of the box-only classes. Runs that exist in the output directory are resumed.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from labelsets import load
from labelsets.engine import train

BASE_OVERRIDES = {"masks.head": "agnostic", "masks.depth": 4, "masks.true_boxes": False}
HEADS = {
    "agnostic": BASE_OVERRIDES,
    "transfer": BASE_OVERRIDES | {"masks.head": "transfer"},
    "deep": BASE_OVERRIDES | {"masks.depth": 8},
    "deep-on-true-boxes": BASE_OVERRIDES | {"masks.depth": 8, "masks.true_boxes": True},
    "from-boxes": BASE_OVERRIDES | {"masks.from_boxes": 0.5},
}


def remove_masks(dataset, class_names):
    rows = np.flatnonzero(dataset.get_class_mask(class_names)[dataset.objects.label])
    records = dataset.objects.records.replace_rows(rows, [{}] * len(rows))
    return replace(dataset, objects=dataset.objects.with_records(records))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("run", "train", "test"):
        parser.add_argument(name)
    parser.add_argument("-o", "--out", type=Path, required=True)
    parser.add_argument("--heads", nargs="*", choices=HEADS, default=list(HEADS), help="train with masks withheld")
    parser.add_argument(
        "--bounds", nargs="*", choices=HEADS, default=["agnostic", "deep-on-true-boxes"], help="train with all masks"
    )
    arguments = parser.parse_args()

    source, test_set = load(arguments.train), load(arguments.test, role="val")
    is_held_out, box_only_classes = np.arange(len(source)) % 5 == 0, sorted(source.classes)[::2]
    fully_masked, held_out_set = source.select(~is_held_out), source.select(is_held_out)
    partially_masked = remove_masks(fully_masked, box_only_classes)

    experiments = [(head, head, partially_masked) for head in arguments.heads]
    experiments += [(f"{head}-all-masks", head, fully_masked) for head in arguments.bounds]
    for name, head, dataset in experiments:
        detector = train(
            dataset,
            arguments.out / name,
            preset="fast",
            masks=True,
            init=arguments.run,
            settings=HEADS[head],
            resume=True,
        )
        for subset, ground_truth in (("held out", held_out_set), ("test", test_set)):
            scores = detector.evaluate(ground_truth)
            class_aps = [scores.segm.per_class.get(class_name) for class_name in box_only_classes]
            mean_ap = np.mean([ap for ap in class_aps if ap is not None])
            overall = f"mask AP {scores.segm.AP:.3f}, AP50 {scores.segm.AP50:.3f}, box AP50 {scores.bbox.AP50:.3f}"
            print(f"{name}, {subset}: {mean_ap:.3f} (all classes: {overall})", flush=True)


if __name__ == "__main__":
    main()
