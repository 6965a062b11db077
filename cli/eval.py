"""`labelsets eval`"""

from pathlib import Path
from typing import Any

import click

from . import options
from .printing import print_json
from .scores import print_scores, print_semantic_scores


@click.command("eval")
@options.dataset_paths
@options.model_path
@options.results
@options.results_ids
@click.option(
    "--max-detections",
    type=click.IntRange(1),
    help="The limit per image and class.  [default: 100, or the maximum object count of a class in an image]",
)
@options.trust_model_labels
@click.option(
    "--band",
    multiple=True,
    type=click.IntRange(1),
    metavar="PIXELS",
    help="Semantic: report mIoU within and beyond this distance of a boundary. Repeatable.",
)
@options.multi_scale
@options.crf
@options.images
@options.as_json
def run_command(
    paths: tuple[Path, ...],
    model_path: Path | None,
    results: Path | None,
    results_ids: str | None,
    band: tuple[int, ...],
    multi_scale: bool,
    crf: bool,
    images: Path | None,
    as_json: bool,
    **kwargs: Any,
) -> None:
    """Evaluate a model, scoring each class only where it is annotated.

    \b
    Example:
      labelsets eval voc/ImageSets/Main/test.txt --model run
      labelsets eval instances_val.json --results detections.json --json
    """
    from labelsets import engine, load
    from labelsets.evaluation import evaluate, read_results

    if (model_path is None) == (results is None):
        raise click.UsageError("give either --model or --results")
    if results is None:
        options.reject_unused_options("needs --results", results_ids=results_ids)
    ground_truth = load(*paths, images=images, role="val")
    model = None if model_path is None else engine.load_model(model_path)
    if model is not None and isinstance(model, engine.Segmenter):  # importing Segmenter needs torch
        options.reject_unused_options("is for detectors", max_detections=kwargs.pop("max_detections"))
        semantic_scores = model.evaluate(ground_truth, bands=band, multi_scale=multi_scale, crf=crf, **kwargs)
        print_json(semantic_scores.to_json()) if as_json else print_semantic_scores(semantic_scores)
        return
    options.reject_unused_options("is for semantic runs", band=band, multi_scale=multi_scale, crf=crf)
    if model is not None:
        scores = model.evaluate(ground_truth, **kwargs)
    elif results is not None:
        scores = evaluate(ground_truth, read_results(results, ground_truth, ids=results_ids), **kwargs)
    print_json(scores.to_json()) if as_json else print_scores(scores)
