"""Print results to stdout and log messages to stderr, with control characters escaped."""

import codecs
import io
import json
import logging
import re
import shlex
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import click


def escape_control_characters(text: str) -> str:
    """Escape the characters that a terminal would interpret."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match.group())[1:-1], text)


def tolerate_output_encoding() -> None:
    """Print a character that the output encoding lacks in its NFKC form (C+ for C⁺) or as an escape sequence."""

    def replace_unencodable(error: Any) -> tuple[str, int]:
        text = unicodedata.normalize("NFKC", error.object[error.start : error.end]).replace("\N{MINUS SIGN}", "-")
        return text.encode("ascii", "backslashreplace").decode(), error.end

    codecs.register_error("labelsets", replace_unencodable)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and (stream.encoding, stream.errors) != ("utf-8", "surrogateescape"):
            stream.reconfigure(errors="labelsets")


class StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_line(record.getMessage(), err=True)


def print_line(text: str, *, err: bool = False) -> None:
    click.echo(escape_control_characters(text), err=err)


def print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]], *, title: str = "", left_count: int = 1) -> None:
    """Print a table without wrapping or truncation. The first `left_count` columns are left-aligned."""
    from rich.cells import cell_len

    cells = [[_format_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    if title:
        click.secho(escape_control_characters(title), bold=True)
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = [cell + gaps[index] if index < left_count else gaps[index] + cell for index, cell in enumerate(row)]
        click.echo("  ".join(padded).rstrip())
    click.echo()


def format_command(*arguments: object) -> str:
    return shlex.join(["labelsets", *map(str, arguments)])


def format_percent(fraction: float | None) -> str | None:
    return None if fraction is None else f"{100 * fraction:.1f}"


def _format_cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else escape_control_characters(str(value))
