"""Render an HTML template. Every value is escaped, and the page's content security policy blocks network access."""

from typing import Any

import jinja2

from .._version import __version__
from ..utils.messages import format_truncated_list
from ..utils.paths import StrPath, atomic_output

# The Tableau 10 palette, for the ten classes or label sets that a chart distinguishes.
COLORS = ("#4e79a7", "#f28e2b", "#e15759", "#76b7b2", "#59a14f", "#edc948", "#b07aa1", "#ff9da7", "#9c755f", "#3d3d8f")


def write_page(template: str, path: StrPath, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": _format_percent, "thousands": "{:,}".format, "short_list": format_truncated_list}
    environment.globals |= {"version": __version__, "colors": COLORS, "zip": zip}
    html = environment.get_template(template).render(values)
    with atomic_output(path) as temporary_path:
        temporary_path.write_text(html, "utf-8", errors="replace")


def _format_percent(fraction: float | None, digits: int = 1) -> str:
    return "–" if fraction is None else f"{100 * fraction:.{digits}f}"
