"""`labelsets train`"""

from pathlib import Path
from typing import Any

import click

from . import options
from .printing import print_line


@click.command("train")
@options.dataset_paths
@options.add_output_option("The run directory to create.")
@click.option("--task", type=click.Choice(["detection", "semantic"]), help="[default: detection]")
@click.option("--method", help="teacher (the default), marginal, knn, eps-mhc, mhc, separate or baseline.")
@click.option("--masks", is_flag=True, help="Also predict instance masks.")
@click.option("--mask-head", type=click.Choice(["agnostic", "per-class", "transfer"]), help="Implies --masks.")
@click.option("--val", multiple=True, type=options.PATH, help="A dataset to evaluate on after each epoch. Repeatable.")
@click.option("--no-val", is_flag=True, help="Do not evaluate on DATA's validation subsets, the default --val.")
@click.option("--seed", type=int, help="[default: 0]")
@click.option("--init", type=options.PATH, help="A run to initialize from. Adding --masks to one freezes its detector.")
@click.option("--resume", is_flag=True, help="Resume the run in --out.")
@click.option("--devices", type=click.IntRange(1), default=1, help="The number of this machine's GPUs to train on.")
@options.add_training_options
@options.images
def run_command(
    paths: tuple[Path, ...],
    output_path: Path,
    mask_head: str | None,
    val: tuple[Path, ...],
    no_val: bool,
    seed: int | None,
    overrides: dict[str, Any],
    images: Path | None,
    **kwargs: Any,
) -> None:
    """Train one detector or segmenter on all of DATA.

    \b
    Example:
      labelsets train a.json voc/ yolo/data.yaml -o run
      labelsets train split --method knn --val split --set optimizer.lr=0.0005 -o run
      labelsets train masks.json points.json --task semantic -o run
    """
    from labelsets import load
    from labelsets.engine import train
    from labelsets.split import source_of

    if no_val:
        options.reject_unused_options("contradicts --no-val", val=val)
    overrides |= {key: value for key, value in {"seed": seed, "masks.head": mask_head}.items() if value is not None}
    kwargs["masks"] |= mask_head is not None
    dataset, val_datasets = load(*paths, images=images), [load(path, images=images, role="val") for path in val]
    unsplit_dataset = source_of(paths[0]) if len(paths) == 1 else None
    kwargs["val"] = val_datasets if val or no_val else None
    train(dataset, output_path, withheld_labels=unsplit_dataset, settings=overrides, **kwargs)
    print_line(str(output_path))
