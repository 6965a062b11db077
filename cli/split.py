"""`labelsets split`"""

from pathlib import Path
from typing import Any

import click

from . import options
from .printing import print_json, print_table


@click.command("split")
@options.dataset_paths
@options.add_output_option("The directory to write.")
@click.option("--mode", type=click.Choice(["overlap", "disjoint"]), help="Whether the parts have classes in common.")
@click.option("--preset", metavar="NAME", help="Fixed class lists instead of a mode: coco-disjoint or coco-overlap.")
@click.option("--parts", type=int, help="The number of parts.  [default: 3]")
@click.option(
    "--assign",
    type=click.Choice(["content", "random"]),
    default="content",
    help="Assign each image to a part that labels one of its objects, or to any part.  [default: content]",
)
@click.option("--seed", default=0, show_default=True, help="The same seed gives the same files.")
@click.option("--val", multiple=True, type=options.PATH, help="A dataset to make validation parts from. Repeatable.")
@options.images
@options.as_json
def run_command(
    paths: tuple[Path, ...], output_path: Path, val: tuple[Path, ...], images: Path | None, as_json: bool, **kwargs: Any
) -> None:
    """Split a dataset into parts that label different classes.

    Each image is assigned to one part and keeps only the objects of that part's classes.

    \b
    Example:
      labelsets split voc2007/ImageSets/Main/trainval.txt --mode overlap -o split
    """
    from labelsets import load
    from labelsets.split import split
    from labelsets.utils.paths import ensure_new_output

    ensure_new_output(output_path, is_directory=True)
    val_dataset = load(*val, images=images, role="val") if val else None
    result = split(load(*paths, images=images), val=val_dataset, **kwargs)
    result.save(output_path)
    print_json(result.manifest) if as_json else _print_manifest(result.manifest)


def _print_manifest(manifest: dict[str, Any]) -> None:
    """Print the thesis' Tables 5.2 and 5.3."""

    def build_row(part: dict[str, Any]) -> list[Any]:
        return [Path(part["file"]).stem, part["images"], len(part["classes"]), part["instances"]]

    header = ["dataset", "images", "classes", "instances"]
    image_count, class_count, total = (manifest["original"][key] for key in header[1:])
    kept_classes = {name for part in manifest["train"] for name in part["classes"]}
    kept = sum(part["instances"] for part in manifest["train"])
    totals = [["all parts", image_count, len(kept_classes), kept], ["original", image_count, class_count, total]]
    print_table(header, [*map(build_row, manifest["train"]), *totals])
    if manifest["val"]:
        print_table(header, map(build_row, manifest["val"]))
    click.echo(f"Objects lost: {total - kept:,} of {total:,} ({manifest['share_lost']:.1%})")
