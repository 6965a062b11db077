"""Print evaluation scores as tables."""

from typing import TYPE_CHECKING

import click

from .printing import format_percent, print_table

if TYPE_CHECKING:
    from labelsets.evaluation import Scores
    from labelsets.evaluation.mean_iou import SemanticScores


def print_scores(scores: "Scores") -> None:
    """Print AP by class, by label set and overall. The overall table is last, so that it stays on the screen."""
    iou_types = {"Box": scores.bbox} | ({} if scores.segm is None else {"Mask": scores.segm})
    header = [f"{iou_type} {metric}" for iou_type in iou_types for metric in ("AP", "AP50")]
    columns = [column for ap in iou_types.values() for column in (ap.per_class, ap.per_class_AP50)]
    counts = {name: count for name, count in scores.bbox.instances.items() if count}
    rows = [[name, counts[name], *(format_percent(column[name]) for column in columns)] for name in counts]
    print_table(["Class", "Objects", *header], rows)
    if len(scores.bbox.per_label_set) > 1:
        columns = [column for ap in iou_types.values() for column in (ap.per_label_set, ap.per_label_set_AP50)]
        rows = [[name, *(format_percent(column[name]) for column in columns)] for name in columns[0]]
        print_table(["Label set", *header], rows)
    groups = [f"AP {group}" for group in (*scores.bbox.per_size, *scores.bbox.per_frequency)]
    rows = [
        [iou_type, *map(format_percent, (ap.AP, ap.AP50, ap.AP75, *ap.per_size.values(), *ap.per_frequency.values()))]
        for iou_type, ap in iou_types.items()
    ]
    print_table(["Overall (%)", "AP", "AP50", "AP75", *groups], rows)
    _print_image_counts(scores.bbox.images, scores.bbox.training_images)


def print_semantic_scores(scores: "SemanticScores") -> None:
    class_rows = [[name, format_percent(iou)] for name, iou in scores.per_class.items() if iou is not None]
    print_table(["Class", "IoU"], class_rows)
    if scores.bands:
        band_rows = [[width, *map(format_percent, band.values())] for width, band in scores.bands.items()]
        print_table(["Band (pixels)", "Boundary mIoU", "Interior mIoU"], band_rows)
    overall_row = ["Semantic", format_percent(scores.mIoU), format_percent(scores.pixel_accuracy)]
    print_table(["Overall (%)", "mIoU", "Pixel accuracy"], [overall_row])
    _print_image_counts(scores.images, scores.training_images)


def _print_image_counts(image_count: int, training_count: int | None) -> None:
    if training_count is not None:
        line = f"Images scored: {image_count:,}. Training images among them: {training_count:,}."
        click.secho(line, fg="red" if training_count else None)
