"""The `compare` page: the results of each method on each split, as in the thesis' Tables 5.4 and 5.5."""

from collections.abc import Mapping
from typing import Any

from ..utils.paths import StrPath
from .html import write_page

UPPER_BOUND, BASELINE = "all labels", "baseline"


def compare_page(table: Mapping[str, Any], path: StrPath) -> None:
    """Write the `table` of `compare` (see docs/reports.md) to `path`. Raise LabelsetsError if `path` exists."""
    write_page("comparison.html", path, splits=list(map(_summarize_split, table["splits"])), upper_bound=UPPER_BOUND)


def _summarize_split(split: Mapping[str, Any]) -> dict[str, Any]:
    rows, scored = split["rows"], [row for row in split["rows"] if row["AP"] is not None]
    by_method = {row["method"]: row for row in scored}
    return {
        **split,
        "best": max((row for row in scored if row["method"] != UPPER_BOUND), key=lambda row: row["AP"], default=None),
        "upper_bound": by_method.get(UPPER_BOUND),
        "baseline": by_method.get(BASELINE),
        "scale": max((row["AP"] + (row["AP_spread"] or 0) for row in scored), default=0) * 1.05 or 1,
        "classes": list({name: None for row in rows for name, ap in row["per_class"].items() if ap is not None}),
    }
