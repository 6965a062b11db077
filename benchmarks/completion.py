"""Evaluate the pseudo-labels of `complete` against the labels that a split withheld, at IoU 0.5.

    python benchmarks/completion.py full.json voc2007/ImageSets/Main/trainval.txt

The first file is the output of `complete` for a split, and the second is the source dataset of that split.
"""

import argparse

import numpy as np

from labelsets import load
from labelsets.data.detections import Detections, align_dataset
from labelsets.evaluation.matching import match_detections


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("completed")
    parser.add_argument("source")
    arguments = parser.parse_args()

    dataset, source = load(arguments.completed), load(arguments.source)
    row_by_name = {name: row for row, name in enumerate(source.images.file_name.tolist())}
    source_rows = [row_by_name[name] for name in dataset.images.file_name.tolist()]
    ground_truth = align_dataset(source.select(source_rows), dataset.taxonomy)
    objects, gt_objects, class_count = dataset.objects, ground_truth.objects, len(dataset.classes)

    def count_labels(labels):
        return np.bincount(labels, minlength=class_count)[:class_count]  # the source may have more classes

    labeled_counts = count_labels(objects.label[~objects.model_made & ~objects.crowd])
    withheld_counts = count_labels(gt_objects.label[~gt_objects.crowd]) - labeled_counts
    rows = np.flatnonzero(objects.model_made & ~objects.crowd)
    pseudo_labels = Detections(
        classes=dataset.classes,
        image=objects.image[rows],
        label=objects.label[rows],
        box=objects.box[rows],
        score=np.array([dataset.field(row, "score") for row in rows]),
    )
    is_true, is_false = match_detections(ground_truth, pseudo_labels)
    true_counts, is_annotated = count_labels(pseudo_labels.label[is_true]), dataset.annotated().all(0)
    print(f"{len(rows):,} pseudo-labels: precision {is_true.sum() / (is_true | is_false).sum():.3f}")
    for title, selection in (("All classes", slice(None)), ("In C⁺", is_annotated), ("Still in C⁻", ~is_annotated)):
        if withheld_count := withheld_counts[selection].sum():
            recalls = true_counts[selection] / withheld_counts[selection].clip(1)
            print(
                f"{title} ({len(recalls)}): {withheld_count:,} withheld, "
                f"recall {true_counts[selection].sum() / withheld_count:.3f}, minimum {recalls.min():.3f}"
            )


if __name__ == "__main__":
    main()
