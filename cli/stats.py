"""`labelsets stats`"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from . import options
from .printing import print_json, print_line, print_table

if TYPE_CHECKING:
    from labelsets.stats import Row, Stats

MAX_LISTED = 100  # a longer list of classes is truncated to its head and tail
HEAD_COUNT, TAIL_COUNT = 25, 5


@click.command("stats")
@options.dataset_paths
@click.option("--image", metavar="ID", help="Show the C⁺ and C⁻ of the image with this id or file name.")
@click.option("--all", "show_all", is_flag=True, help=f"List every class, even if there are more than {MAX_LISTED}.")
@click.option("--levels", is_flag=True, help="Count the masks, boxes, points and tags even in a large dataset.")
@click.option("--csv", type=options.PATH, help="Write the classes to FILE.csv, or all three tables to a directory.")
@click.option("--report", type=options.PATH, metavar="FILE.html", help="Write a report with charts and sample images.")
@click.option("--for-eval", is_flag=True, help="Read DATA as eval does: a split's or YOLO's validation part.")
@options.images
@options.as_json
def run_command(
    paths: tuple[Path, ...],
    image: str | None,
    show_all: bool,
    levels: bool,
    csv: Path | None,
    report: Path | None,
    for_eval: bool,
    images: Path | None,
    as_json: bool,
) -> None:
    """Count images, classes, objects and label set intersections.

    DATA may also be a text file of class names.

    \b
    Example:
      labelsets stats a.json voc/ yolo/data.yaml
    """
    from labelsets import load
    from labelsets.stats import image_stats, stats
    from labelsets.utils.paths import ensure_new_output

    if image is not None and (csv or report):
        raise click.UsageError("--csv and --report describe the full dataset, so they cannot be used with --image")
    for path in filter(None, (csv, report)):
        ensure_new_output(path, is_directory=path is csv and path.suffix.lower() != ".csv")
    dataset = load(*paths, images=images, role="val" if for_eval else "train")
    if image is not None:
        summary = image_stats(dataset, image)
        print_json(summary) if as_json else _print_image(summary, show_all)
        return
    result = stats(dataset, levels=levels)
    if report:
        from labelsets.report import stats_page

        # A split's counts of lost objects apply only to its training parts.
        stats_page(dataset, report, split=paths[0] if len(paths) == 1 and not for_eval else None)
    if csv:
        result.save_csv(csv)
    print_json(result.to_json()) if as_json else print_stats(result, show_all)


def print_stats(result: "Stats", show_all: bool = False) -> None:
    rows = [[*row.values()] for row in result.datasets]
    print_table(["label set", *result.total], [*rows, ["all", *result.total.values()]] if len(rows) > 1 else rows)
    if len(rows) > 1:
        _print_intersections([row[0] for row in rows], result.intersections)
        _print_class_names("Common to all", result.common_classes, show_all)
        click.echo()
    if result.levels:
        print_levels(result.levels)
    if result.classes and (result.total["images"] or show_all):
        _print_classes(result.classes, show_all)


def print_levels(levels: list["Row"]) -> None:
    rows = [[row["level"], row["images"], f"{row['hours']:,.2f}"] for row in levels]
    total = ["all", sum(row["images"] for row in levels), f"{sum(row['hours'] for row in levels):,.2f}"]
    print_table(["labeled with", "images", "hours to annotate"], [*rows, total] if len(rows) > 1 else rows)


def _print_intersections(names: list[str], intersections: list[list[int]]) -> None:
    header = names
    if sum(len(name) + 2 for name in names) > 100:  # too wide for a terminal, so the columns are numbered
        header = [f"({number})" for number in range(1, len(names) + 1)]
        names = [f"{number} {name}" for number, name in zip(header, names, strict=True)]
    rows = [[name, *row] for name, row in zip(names, intersections, strict=True)]
    print_table(["", *header], rows, title="Classes in common")


def _print_classes(classes: list["Row"], show_all: bool) -> None:
    header = ["class", "instances", "in images", "annotated in", "unknown in", "incomplete in"]
    keys = ["name", "instances", "images", "annotated", "unknown", "incomplete"]
    if not any(row["incomplete"] for row in classes):
        header, keys = header[:-1], keys[:-1]
    rows = [[row[key] for key in keys] for row in classes]
    if show_all or len(rows) <= MAX_LISTED:
        print_table(header, rows)
        return
    used = [row for row in rows if row[1]]
    ellipsis = [["..."] + [""] * (len(keys) - 1)] if len(used) > HEAD_COUNT + TAIL_COUNT else []
    print_table(header, used[:HEAD_COUNT] + ellipsis + used[HEAD_COUNT:][-TAIL_COUNT:])
    click.echo(f"{len(used):,} classes have objects and {len(rows) - len(used):,} have none; --all lists every class.")


def _print_image(summary: dict[str, Any], show_all: bool) -> None:
    print_line("Image {id}: {file_name}, from {source}, in label set {label_set}".format_map(summary))
    print_line("Objects: " + (", ".join(f"{count} {name}" for name, count in summary["objects"].items()) or "none"))
    _print_class_names("C⁺, annotated", summary["annotated"], show_all)
    _print_class_names("C⁻, unknown", summary["unknown"], show_all)
    if summary["incomplete"]:
        _print_class_names("Of those, present but incomplete", summary["incomplete"], show_all)


def _print_class_names(title: str, names: Sequence[str], show_all: bool) -> None:
    from labelsets.utils.messages import format_truncated_list

    limit = len(names) if show_all or len(names) <= MAX_LISTED else HEAD_COUNT
    print_line(f"{title} ({len(names):,}): {format_truncated_list(names, limit) or 'none'}")
