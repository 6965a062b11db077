"""`labelsets predict`"""

from pathlib import Path
from typing import Any

import click

from . import options
from .printing import print_line


@click.command("predict")
@click.argument("run", type=options.PATH)
@click.argument("paths", metavar="IMAGES...", nargs=-1, required=True, type=options.PATH)
@options.add_output_option("A .json file, or a directory for it and the visualizations.")
@click.option("--draw", is_flag=True, help="Also save each image with its boxes, masks and class names.")
@click.option("--min-score", type=click.FloatRange(0, 1), help="[default: 0.3; for a dataset, no threshold]")
@options.multi_scale
@options.crf
@options.images
def run_command(
    run: Path,
    paths: tuple[Path, ...],
    output_path: Path,
    min_score: float | None,
    multi_scale: bool,
    crf: bool,
    **kwargs: Any,
) -> None:
    """Run a model on images, directories of images, a video, or a dataset.

    For images, the output is a COCO dataset. For a dataset, it is COCO results with the dataset's ids, which
    eval --results reads. For a video, it lists each frame's detections. A semantic run writes palette PNGs.

    \b
    Example:
      labelsets predict run photos/ --draw -o predictions
    """
    from labelsets.engine import Detector, Segmenter, load_model, predict_video
    from labelsets.images.video import is_video

    if any(map(is_video, paths)):
        if len(paths) > 1:
            raise click.UsageError("a video must be the only input")
        options.reject_unused_options(
            "is not for videos", multi_scale=multi_scale, crf=crf, images=kwargs.pop("images")
        )
        kwargs |= {} if min_score is None else {"min_score": min_score}
        summary = f"{predict_video(Detector.load(run), paths[0], output_path, **kwargs):,} detections"
    elif isinstance(model := load_model(run), Segmenter):
        options.reject_unused_options("is for detectors", min_score=min_score)
        summary = (
            f"{model.predict_files(paths, output_path, multi_scale=multi_scale, crf=crf, **kwargs):,} segmentations"
        )
    else:
        options.reject_unused_options("is for semantic runs", multi_scale=multi_scale, crf=crf)
        summary = f"{len(model.predict_files(paths, output_path, min_score=min_score, **kwargs)):,} detections"
    print_line(f"Wrote {summary} to {output_path}")
