"""`labelsets demo`"""

import tempfile
from contextlib import nullcontext
from pathlib import Path

import click

from . import options
from .printing import format_command, format_percent, print_line, print_table
from .stats import print_stats


@click.command("demo")
@options.add_output_option("Keep the images, the split and the runs in this directory.", required=False)
@click.option("--max-steps", type=click.IntRange(1), help="Limit the training steps, for a smoke test.")
def run_command(output_path: Path | None, max_steps: int | None) -> None:
    """Split, train and evaluate on synthetic shapes, with no download.

    \b
    Example:
      labelsets demo -o demo
    """
    from labelsets import load
    from labelsets.data.synthetic import draw_shapes
    from labelsets.engine import Detector, train
    from labelsets.split import split
    from labelsets.stats import stats
    from labelsets.utils.paths import ensure_new_output

    with nullcontext(output_path) if output_path else tempfile.TemporaryDirectory() as location:
        ensure_new_output(root := Path(location), is_directory=True)
        click.secho("1. Generate images of six shapes, and split them into three datasets of two classes.\n", bold=True)
        full, val = draw_shapes(root / "images", 90), draw_shapes(root / "images", 150, seed=1)
        val.save(root / "val.json")
        parts = split(full, mode="disjoint")
        parts.save(root / "split")
        dataset = load(root / "split")
        print_stats(stats(dataset))
        click.echo(f"{parts.manifest['share_lost']:.0%} of the shapes in the images are now unlabeled.\n")

        click.secho("2. Train with those as background (baseline), and with pseudo-labels (teacher).\n", bold=True)
        rows, overrides = [], {"epochs": 42, "max_steps": max_steps}
        for method in ("baseline", "teacher"):
            model = train(
                dataset, root / method, method=method, preset="demo", withheld_labels=full, settings=overrides
            )
            assert isinstance(model, Detector)
            scores = model.evaluate(val).bbox
            rows.append([method, format_percent(scores.AP), format_percent(scores.AP50)])
        click.secho(f"\n3. Evaluate both models on {len(val)} new, fully labeled images.\n", bold=True)
        print_table(["Method", "Box AP", "Box AP50"], rows)
    if output_path:
        command = format_command("predict", root / "teacher", root / "val.json", "--draw", "-o", root / "drawn")
        print_line(f"Next: {command}")
