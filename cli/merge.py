"""`labelsets merge`"""

from pathlib import Path
from typing import Any

import click

import labelsets

from . import options
from .printing import print_json, print_table


@click.command("merge")
@options.dataset_paths
@options.add_output_option("The COCO file to write.")
@click.option("--dedupe", is_flag=True, help="Compare the images by content, and merge duplicates.")
@click.option("--for-eval", is_flag=True, help="Merge ground truth: read validation parts, keep unused classes in C⁺.")
@options.images
@options.as_json
def run_command(
    paths: tuple[Path, ...], output_path: Path, dedupe: bool, for_eval: bool, images: Path | None, as_json: bool
) -> None:
    """Merge datasets into one COCO file that keeps their label sets.

    Classes are matched by name. To keep, drop or rename classes, use a mix file as DATA.

    \b
    Example:
      labelsets merge a.json voc/ yolo/data.yaml -o all.json
    """
    from labelsets.loading.loader import load_each
    from labelsets.merge import merge
    from labelsets.utils.paths import ensure_new_output

    if output_path.suffix.lower() != ".json":  # the other commands detect the format by the suffix
        raise click.ClickException(f"{output_path}: the output is a COCO file, so its name must end in .json")
    ensure_new_output(output_path)
    role = "val" if for_eval else "train"
    datasets = load_each(*paths, images=images, role=role)
    merged = merge(*datasets, dedupe=dedupe, role=role)
    merged.save(output_path)
    names = [", ".join(label_set.name for label_set in dataset.label_sets) for dataset in datasets]
    inputs, output = list(map(_summarize_dataset, names, datasets)), _summarize_dataset(str(output_path), merged)
    if as_json:
        print_json({"in": inputs, "out": output})
    else:
        rows = [["in", *row.values()] for row in inputs] + [["out", *output.values()]]
        print_table(["", "dataset", "images", "classes", "instances"], rows, left_count=2)


def _summarize_dataset(name: str, dataset: "labelsets.Dataset") -> dict[str, Any]:
    classes = {class_name for label_set in dataset.label_sets for class_name in label_set.classes}
    return {"name": name, "images": len(dataset), "classes": len(classes), "instances": len(dataset.objects)}
