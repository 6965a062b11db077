"""`labelsets convert`"""

from dataclasses import asdict
from pathlib import Path

import click

from labelsets.formats import OUTPUT_FORMATS

from . import options
from .printing import print_json, print_table


@click.command("convert")
@options.dataset_paths
@click.option("--to", required=True, type=click.Choice(OUTPUT_FORMATS, case_sensitive=False), help="The output format.")
@options.add_output_option("The output file (COCO, LVIS) or directory (YOLO, VOC).")
@click.option("--val", multiple=True, type=options.PATH, help="YOLO, VOC: the validation subset. Repeatable.")
@click.option("--masks", is_flag=True, help="YOLO: write polygons instead of boxes. VOC: add mask PNGs.")
@click.option("--link", is_flag=True, help="YOLO, VOC: hard-link the images instead of copying them.")
@click.option("--for-eval", is_flag=True, help="For ground truth: read validation parts; keep unused classes in C⁺.")
@options.images
@options.as_json
def run_command(
    paths: tuple[Path, ...],
    to: str,
    output_path: Path,
    val: tuple[Path, ...],
    masks: bool,
    link: bool,
    for_eval: bool,
    images: Path | None,
    as_json: bool,
) -> None:
    """Write datasets as COCO, LVIS, YOLO or VOC.

    labelsets reads the label sets back from every format. Other tools read them only from LVIS.

    \b
    Example:
      labelsets convert a.json voc/ --val val.json --to yolo -o dataset
    """
    from labelsets import load
    from labelsets.convert import convert
    from labelsets.utils.paths import ensure_new_output

    ensure_new_output(output_path, is_directory=OUTPUT_FORMATS[to].is_directory)
    dataset = load(*paths, images=images, role="val" if for_eval else "train")
    val_dataset = load(*val, images=images, role="val") if val else None
    counts = asdict(convert(dataset, to, output_path, val=val_dataset, masks=masks, link=link))
    if as_json:
        print_json(counts)
    else:
        print_table(["written", *(key.replace("_", " ") for key in counts)], [[output_path, *counts.values()]])
