"""`labelsets complete`"""

from collections import Counter
from pathlib import Path
from typing import Any

import click

from . import options
from .printing import print_json, print_line, print_table


@click.command("complete")
@options.dataset_paths
@options.model_path
@options.results
@options.results_ids
@options.add_output_option("The COCO file to write.")
@click.option("--precision", default=0.8, show_default=True, help="The target precision of the pseudo-labels.")
@click.option("--min-recall", default=0.5, show_default=True, help="The measured recall at which a class moves to C⁺.")
@click.option(
    "--classes", multiple=True, metavar="NAME", help="A class to label, new or not. Repeatable.  [default: DATA's]"
)
@click.option("--val", type=options.PATH, help="A labeled dataset, not used in training, to calibrate thresholds on.")
@click.option("--tags", is_flag=True, help="Only tag images with their probable missing classes. Needs no --model.")
@options.images
@options.as_json
def run_command(
    paths: tuple[Path, ...],
    model_path: Path | None,
    results: Path | None,
    results_ids: str | None,
    output_path: Path,
    val: Path | None,
    tags: bool,
    images: Path | None,
    as_json: bool,
    **kwargs: Any,
) -> None:
    """Add a model's pseudo-labels for the missing classes.

    Existing labels are unchanged. Pseudo-labels have a score and "origin": "model". Low-confidence detections become
    ignore regions.

    \b
    Example:
      labelsets complete a.json voc/ --model run -o full.json
      labelsets complete helmets/ --results found/ --classes person -o full.json
      labelsets complete a.json voc/ --tags -o tagged.json
    """
    from labelsets import engine, load
    from labelsets.pseudo_labels import complete_from_results
    from labelsets.utils.extras import require_faiss
    from labelsets.utils.paths import ensure_new_output

    if tags + (model_path is not None) + (results is not None) != 1:
        raise click.UsageError("give either --model, --results or --tags")
    if model_path is None:
        options.reject_unused_options("needs --model", classes=tags and kwargs["classes"], val=val)
    if results is None:
        options.reject_unused_options("needs --results", results_ids=results_ids)
    ensure_new_output(output_path)
    dataset = load(*paths, images=images)
    if tags:
        from labelsets.tags import with_tags

        require_faiss("--tags")
        tagged = with_tags(dataset, engine.image_features(dataset))
        tagged.save(output_path)
        records = map(tagged.images.records.get_fields, range(len(tagged)))
        counts = dict(Counter(name for record in records for name in record["probable_classes"]).most_common())
        print_json(counts) if as_json else print_table(["Class", "Images tagged"], counts.items())
    else:
        if model_path is not None:
            ground_truth = None if val is None else load(val, images=images, role="val")
            result = engine.complete(dataset, engine.Detector.load(model_path), val=ground_truth, **kwargs)
        elif results is not None:
            result = complete_from_results(dataset, results, results_ids=results_ids, **kwargs)
        result.data.save(output_path)
        header = ["Class", "Pseudo-labels", "Low-confidence", "Threshold", "Calibrated on"]
        header += ["Precision", "Recall", "C⁻ (images)"]
        rows = [[name, *row.values()] for name, row in result.classes.items()]
        print_json(result.classes) if as_json else print_table(header, rows)
    print_line(f"Wrote {output_path}", err=True)
