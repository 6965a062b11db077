"""`labelsets export`"""

from dataclasses import asdict
from pathlib import Path

import click

from . import options
from .printing import print_json, print_line


@click.command("export")
@click.argument("run", type=options.PATH)
@options.add_output_option("The .onnx file to write.")
@click.option(
    "--samples", multiple=True, type=options.PATH, help="Images or a dataset to check on.  [default: synthetic shapes]"
)
@options.as_json
def run_command(run: Path, output_path: Path, samples: tuple[Path, ...], as_json: bool) -> None:
    """Write a model as one ONNX file that runs without labelsets.

    The file includes normalization, NMS and the mask head, and has the class names in its metadata. It is checked
    against the run on sample images.

    \b
    Example:
      labelsets export run --samples photos/ -o model.onnx
    """
    from labelsets.engine import export

    check = export(run, output_path, samples=samples)
    if as_json:
        print_json(asdict(check))
    elif check.agreement is None:
        print_line("The run detects nothing in the sample images, so nothing was compared; give others with --samples")
    elif check.max_score_difference is None:
        print_line(f"The file and the run agree on {check.agreement:.1%} of the pixels of {check.images} images")
    else:
        print_line(
            f"The file reproduces {check.agreement:.0%} of the run's {check.compared} leading detections in "
            f"{check.images} images; scores differ by at most {check.max_score_difference:.1g}"
        )
    print_line(f"Wrote {output_path}", err=True)
