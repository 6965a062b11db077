"""`labelsets weaken`"""

from pathlib import Path
from typing import Any

import click

from . import options
from .printing import print_json
from .stats import print_levels


@click.command("weaken")
@options.dataset_paths
@click.option(
    "--to",
    required=True,
    type=click.Choice(["boxes", "squiggles", "points", "tags"]),
    help="The supervision level to convert to.",
)
@options.add_output_option("The .json file to write.")
@click.option(
    "--keep-masks", type=click.FloatRange(0, 1), default=0, metavar="FRACTION", help="Keep masks in FRACTION of images."
)
@click.option(
    "--budget",
    type=click.FloatRange(0),
    metavar="HOURS",
    help="Keep only as many images as could be annotated in this time.",
)
@click.option("--per-instance", is_flag=True, help="Make one point or squiggle per object instead of per class.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="The same seed gives the same file.")
@options.images
@options.as_json
def run_command(paths: tuple[Path, ...], output_path: Path, images: Path | None, as_json: bool, **kwargs: Any) -> None:
    """Convert masks to boxes, squiggles (scribbles), points or tags.

    \b
    Example:
      labelsets weaken voc2007/ImageSets/Segmentation/trainval.txt --to points --keep-masks 0.1 -o points.json
    """
    from labelsets import load
    from labelsets.data.supervision import estimate_annotation_cost
    from labelsets.utils.paths import ensure_new_output
    from labelsets.weaken import weaken

    ensure_new_output(output_path)
    weakened = weaken(load(*paths, images=images), **kwargs)
    weakened.save(output_path)
    levels = estimate_annotation_cost(weakened)
    print_json({"levels": levels}) if as_json else print_levels(levels)
