"""`labelsets compare`"""

from pathlib import Path
from typing import Any

import click

from . import options
from .printing import format_percent, print_json, print_table


@click.command("compare")
@options.dataset_paths
@click.option("--val", required=True, type=options.PATH, help="The dataset to evaluate every run on.")
@options.add_output_option("The directory to create or resume.")
@click.option("--mode", "modes", multiple=True, help="A split mode or preset. Repeatable.  [default: overlap,disjoint]")
@click.option("--assign", type=click.Choice(["content", "random"]), default="content", help="As for split.")
@click.option("--parts", type=int, help="As for split.")
@click.option("--method", "methods", multiple=True, help="Compared with baseline. Repeatable.  [default: teacher]")
@click.option("--seeds", type=click.IntRange(1), default=2, show_default=True, help="Runs for each split and method.")
@click.option(
    "--longer-baseline", type=click.FloatRange(1), metavar="FACTOR", help="Add a baseline with FACTOR times the steps."
)
@click.option("--jobs", type=click.IntRange(1), default=1, help="Parallel runs, which share the cores or GPUs.")
@options.add_training_options
@options.images
@options.as_json
def run_command(
    paths: tuple[Path, ...], val: Path, output_path: Path, images: Path | None, as_json: bool, **kwargs: Any
) -> None:
    """Measure the AP that missing labels cost and each method recovers.

    It splits DATA, trains each method on each split and an upper bound on all labels, and tabulates the scores. Run it
    again to resume, or to add methods, splits or seeds. report.html in --out has the scores of every class.

    \b
    Example:
      labelsets compare trainval.txt --val test.txt --method knn --method teacher -o comparison
    """
    from labelsets import load
    from labelsets.engine import compare

    kwargs["settings"] = kwargs.pop("overrides")
    kwargs |= {key: ",".join(values).split(",") for key in ("modes", "methods") if (values := kwargs.pop(key))}
    table = compare(load(*paths, images=images), load(val, images=images, role="val"), output_path, **kwargs)
    if as_json:
        print_json(table)
        return
    for split in table["splits"]:
        header = ["Method", "Seeds", *split["label_sets"], "AP", "±", "AP50", "Recall", "Gap closed", "Minutes"]
        title = f"{split['name']}: {split['kept']:.0%} of the objects kept"
        print_table(header, map(_format_row, split["rows"]), title=title)


def _format_row(row: dict[str, Any]) -> list[Any]:
    overall = (row[key] for key in ("AP", "AP_spread", "AP50", "recall"))
    scores = map(format_percent, (*row["per_label_set"].values(), *overall))
    gap_closed = None if row["gap_closed"] is None else f"{row['gap_closed']:.0%}"
    return [row["method"], row["seeds"], *scores, gap_closed, f"{row['minutes']:.1f}"]
