"""`labelsets match`"""

from itertools import groupby
from pathlib import Path
from typing import Any

import click

from . import options
from .printing import escape_control_characters, format_command, print_json, print_line, print_table


@click.command("match")
@options.dataset_paths
@options.add_output_option("Write a mix file with the proposed renames, to review.", "--output", required=False)
@click.option("--spelling-only", is_flag=True, help="Use no model: match only spellings, plurals and listed synonyms.")
@options.images
@options.as_json
def run_command(paths: tuple[Path, ...], output_path: Path | None, as_json: bool, **kwargs: Any) -> None:
    """Propose which class names refer to the same class.

    DATA are datasets, or text files of class names. A pair is the same, synonyms, broader, narrower, or part and
    whole. Nothing is merged until you use the mix file. The first run downloads two small language models (420 MB).

    \b
    Example:
      labelsets match coco.json voc/ -o mix.yaml
    """
    from labelsets.match import match
    from labelsets.utils.paths import ensure_new_output

    if output_path:
        ensure_new_output(output_path)
    matches = match(*paths, **kwargs)
    if output_path:
        matches.save(output_path)
    if as_json:
        print_json(matches.to_json())
    else:
        for (i, j), group in groupby(matches.proposals, lambda proposal: proposal.sources):
            pairs, header = list(group), [paths[i].name, paths[j].name, "Relation", "Score", "Reason"]
            rows = [[p.a, p.b, p.relation, f"{p.score:.2f}", p.reason] for p in pairs if p.score < 1]
            title = f"{paths[i]} and {paths[j]}: {len(pairs) - len(rows)} spelled alike, {len(rows)} other pairs"
            if rows:
                print_table(header, rows, title=title, left_count=5)
            else:
                click.secho(f"{escape_control_characters(title)}\n", bold=True)
        if not matches.proposals:
            click.echo("No related class names.")
    if output_path:
        command = format_command("stats", output_path, *(("--images", kwargs["images"]) if kwargs["images"] else ()))
        print_line(f"Review {output_path}, then use it as DATA: {command}", err=True)
