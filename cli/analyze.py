"""`labelsets analyze`"""

from pathlib import Path
from typing import Any

import click

from . import options
from .printing import print_line


@click.command("analyze")
@click.argument("runs", metavar="RUN [RUN]", nargs=-1, required=True, type=options.PATH)
@click.argument("path", metavar="DATA", type=options.PATH)
@options.add_output_option("The HTML file to write.", "--output")
@options.images
@click.option("--min-score", type=click.FloatRange(0, 1), help="The score threshold for errors.  [default: best F1]")
@click.option("--no-umap", is_flag=True, help="Project the features by PCA, which is much faster than UMAP.")
@options.trust_model_labels
def run_command(
    runs: tuple[Path, ...], path: Path, output_path: Path, no_umap: bool, images: Path | None, **kwargs: Any
) -> None:
    """Write an HTML report of a model's errors.

    It shows AP by class against frequency, errors by type with examples, nearest neighbors, and a 2D projection of the
    features. Pass two runs to compare them.

    \b
    Example:
      labelsets analyze run val.json -o errors.html
      labelsets analyze baseline knn val.json -o both.html
    """
    from labelsets import load
    from labelsets.report import analyze

    analyze(runs, load(path, images=images, role="val"), output_path, umap=not no_umap, **kwargs)
    print_line(f"Wrote {output_path}", err=True)
