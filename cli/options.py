"""Arguments and options that several commands share."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

type Callback = Callable[..., None]

PATH = click.Path(path_type=Path)

dataset_paths = click.argument("paths", metavar="DATA...", nargs=-1, required=True, type=PATH)
images = click.option("--images", type=PATH, help="The image directory, if the annotations do not specify it.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
model_path = click.option("--model", "model_path", type=PATH, help="A run directory, or a weights file in one.")
results = click.option("--results", type=PATH, help="A COCO results file, or a directory of YOLO files with scores.")
results_ids = click.option(
    "--results-ids",
    type=click.Choice(["dataset", "ultralytics", "yolov5"]),
    help="The convention of the image and category ids in --results, if it is ambiguous.",
)
multi_scale = click.option("--multi-scale", is_flag=True, help="Semantic: average the predictions at three scales.")
crf = click.option("--crf", is_flag=True, help="Semantic: refine the boundaries with a CRF.")
trust_model_labels = click.option("--trust-model-labels", is_flag=True, help="Accept pseudo-labels as ground truth.")


def add_output_option(description: str, *aliases: str, required: bool = True) -> Callable[[Callback], Callback]:
    return click.option("-o", "--out", *aliases, "output_path", required=required, type=PATH, help=description)


def reject_unused_options(reason: str, **options: object) -> None:
    """Raise a usage error with `reason` if one of `options`, which would have no effect, is set."""
    for name, value in options.items():
        if value is not None and value is not False and value != ():
            raise click.UsageError(f"--{name.replace('_', '-')} {reason}")


def add_training_options(callback: Callback) -> Callback:
    """Add the options that configure a training run. `callback` receives them as `preset` and `overrides`."""

    @click.option("--preset", help="cpu, fast, gpu or thesis.  [default: gpu on CUDA, else cpu]")
    @click.option(
        "--image-size",
        type=click.IntRange(32),
        help="The input's longer edge in pixels.  [default: from the box sizes]",
    )
    @click.option("--epochs", type=int, help="[default: the preset's, or more on a small dataset]")
    @click.option("--max-steps", type=int, help="Shorten the schedule to at most this many steps.")
    @click.option("--config", type=PATH, help="A YAML or JSON config file, or a run's config.json.")
    @click.option("--set", "pairs", multiple=True, metavar="KEY=VALUE", help="Override one config value. Repeatable.")
    @wraps(callback)
    def collect_overrides(config: Path | None, pairs: tuple[str, ...], **kwargs: Any) -> None:
        from labelsets.engine.config import get_size_overrides
        from labelsets.engine.config_files import parse_override, read_overrides

        overrides = (read_overrides(config) if config else {}) | dict(map(parse_override, pairs))
        overrides |= {key: value for key in ("epochs", "max_steps") if (value := kwargs.pop(key)) is not None}
        overrides |= get_size_overrides(kwargs.pop("image_size"))
        callback(overrides=overrides, **kwargs)

    return collect_overrides
