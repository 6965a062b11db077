"""Score `complete --tags` against the labels that a split withholds, with class frequencies as a baseline.

python benchmarks/tags.py voc2007/ImageSets/Main/trainval.txt [--mode disjoint] [--features cache.npy]

DATA must be fully labeled. Only pairs of an image and a class in its C⁻ are scored.
"""

import argparse
import time
from pathlib import Path

import numpy as np

from labelsets import Dataset, engine, load, tags
from labelsets.merge import merge
from labelsets.split import split


def get_presence_matrix(dataset: Dataset) -> np.ndarray:
    """Return whether each image has objects of each class, as bool [N, C]."""
    is_present = np.zeros((len(dataset), len(dataset.classes)), bool)
    is_present[dataset.objects.image, dataset.objects.label] = True
    return is_present


def compute_average_precision(scores: np.ndarray, is_positive: np.ndarray) -> float:
    """Tied scores form one threshold, so the result does not depend on the order of the images."""
    ranks = np.unique(-scores, return_inverse=True)[1]
    true_positives = np.bincount(ranks, is_positive)
    return float(true_positives @ (true_positives.cumsum() / np.bincount(ranks).cumsum()) / true_positives.sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path, metavar="DATA")
    parser.add_argument("--mode", default="disjoint")
    parser.add_argument("--assign", default="content")
    parser.add_argument("--parts", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--features", type=Path, help="a .npy file that caches DATA's features between runs")
    args = parser.parse_args()

    full_dataset = load(args.dataset)
    is_cached = args.features and args.features.exists()
    features = np.load(args.features) if is_cached else engine.image_features(full_dataset)
    if args.features and not is_cached:
        np.save(args.features, features)
    dataset = merge(*split(full_dataset, mode=args.mode, parts=args.parts, assign=args.assign, seed=args.seed).train)
    row_by_name = {name: row for row, name in enumerate(full_dataset.images.file_name.tolist())}
    rows = [row_by_name[name] for name in dataset.images.file_name.tolist()]
    labels = [full_dataset.classes.index(name) for name in dataset.classes]
    ground_truth = get_presence_matrix(full_dataset)[np.ix_(rows, labels)]
    is_present, is_annotated = get_presence_matrix(dataset), dataset.annotated()
    is_unknown = ~is_annotated
    is_withheld = ground_truth & is_unknown

    start = time.perf_counter()
    scores = tags.probable_classes(dataset, features[rows])
    seconds = time.perf_counter() - start
    print(f"{is_withheld.sum():,} of {is_unknown.sum():,} unknown pairs are present; {seconds:.1f} s")
    image_weights, class_weights = tags.build_image_graph(features[rows]), tags.build_class_graph(is_present)
    frequencies = is_present.sum(axis=0) / is_annotated.sum(axis=0).clip(1)
    scores_by_method = {
        "class frequency": np.broadcast_to(frequencies, is_present.shape),
        "labels of +1 and -1": tags.propagate_labels(2.0 * is_present - is_annotated, image_weights, class_weights),
        "labelsets": scores,
    }
    for method, method_scores in scores_by_method.items():
        class_aps = []
        for label in np.flatnonzero(is_withheld.any(axis=0)):
            entries = is_unknown[:, label], label
            class_aps.append(compute_average_precision(method_scores[entries], ground_truth[entries]))
        pooled_ap = compute_average_precision(method_scores[is_unknown], ground_truth[is_unknown])
        print(f"{method:20} AP over all pairs {pooled_ap:.3f}, mean AP of the classes {np.mean(class_aps):.3f}")
    is_tagged = is_unknown & (scores >= tags.MIN_TAG_SCORE)
    true_positive_count = (is_tagged & ground_truth).sum()
    precision, recall = true_positive_count / max(is_tagged.sum(), 1), true_positive_count / is_withheld.sum()
    print(f"{is_tagged.sum():,} tags: precision {precision:.3f}, recall {recall:.3f}")


if __name__ == "__main__":
    main()
