"""`labelsets check`"""

from pathlib import Path
from typing import Any

import click

from . import options
from .printing import print_json, print_line

MAX_LISTED = 10  # findings of each kind, and files of each finding


@click.command("check")
@options.dataset_paths
@click.option("--val", multiple=True, type=options.PATH, help="A validation dataset to check for leaks. Repeatable.")
@click.option("--all", "show_all", is_flag=True, help=f"List every finding, not the first {MAX_LISTED} of each kind.")
@options.images
@options.as_json
def run_command(paths: tuple[Path, ...], show_all: bool, as_json: bool, **kwargs: Any) -> None:
    """Find corrupt images, wrong sizes, duplicates and leaks into --val.

    Every image is decoded and compared by content, so renamed, re-encoded and resized copies are detected too.
    The exit status is 1 if there is a fault.

    \b
    Example:
      labelsets check a.json voc/ --val val.json
    """
    from labelsets.check import FAULTS, TITLES, check
    from labelsets.utils.messages import format_truncated_list

    report = check(*paths, **kwargs)
    if as_json:
        print_json(report.to_json())
    else:
        for kind, title in TITLES.items():
            if findings := report.get_findings(kind):
                click.secho(f"{title}: {len(findings):,}", fg="red" if kind in FAULTS else "yellow", bold=True)
                for finding in findings if show_all else findings[:MAX_LISTED]:
                    files = format_truncated_list(finding.files, len(finding.files) if show_all else MAX_LISTED)
                    print_line(f"  {files}: {finding.detail}")
                if len(findings) > MAX_LISTED and not show_all:
                    click.echo(f"  and {len(findings) - MAX_LISTED:,} more; --all lists them")
                click.echo()
        if report.get_findings("duplicate") or report.get_findings("duplicate_across"):
            click.echo("`labelsets merge --dedupe` merges duplicate images, unless their labels conflict.")
        click.echo(f"Images checked: {report.image_count:,}. Faults: {len(report.faults) or 'none'}.")
    if report.faults:
        raise SystemExit(1)
