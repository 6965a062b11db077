"""The layout of the chart of AP against class frequency (the thesis' Figure 5.7), in SVG pixels."""

from collections.abc import Mapping, Sequence
from math import ceil, log
from typing import Any

LEFT, WIDTH, BOTTOM, HEIGHT = 50, 1070, 370, 350
CHARACTER_WIDTH, LINE_HEIGHT = 7, 14
MAX_LABEL_LENGTH, MAX_LABELS = 20, 80


def layout_scatter_plot(counts: Mapping[str, int], runs: Sequence[Mapping[str, float | None]]) -> dict[str, Any]:
    """Position the ticks, and each class's point for each run. `counts` has the most frequent class first."""
    x_min, x_max = min(counts.values()) / 1.3, max(counts.values()) * 1.3
    tenths = max(1, ceil(10 * max((run.get(name) or 0) for run in runs for name in counts) - 1e-6))

    def to_x(count: int) -> float:
        return round(LEFT + WIDTH * log(count / x_min) / log(x_max / x_min), 1)

    def to_y(ap: float | None) -> float | None:
        return None if ap is None else round(BOTTOM - HEIGHT * ap * 10 / tenths, 1)

    points = {name: (to_x(count), [to_y(run.get(name)) for run in runs]) for name, count in counts.items()}
    steps = (1, 2, 5) if x_max > 10 * x_min else range(1, 10)
    ticks = [step * 10**power for power in range(9) for step in steps]
    return {
        "x_ticks": {tick: to_x(tick) for tick in ticks if x_min <= tick <= x_max},
        "y_ticks": {10 * tenth: to_y(tenth / 10) for tenth in range(tenths + 1)},
        "points": points,
        "labels": _layout_labels({name: (x, [y for y in ys if y is not None]) for name, (x, ys) in points.items()}),
    }


def _layout_labels(points: dict[str, tuple[float, list[float]]]) -> list[tuple[str, float, float]]:
    """Position each label above, below or next to its points. Skip it if it would cover another point or label."""
    occupied = [(x, y, 4.0) for x, ys in points.values() for y in ys]  # center and half width
    labels = []
    for name, (x, ys) in list(points.items())[:MAX_LABELS]:
        text = name if len(name) <= MAX_LABEL_LENGTH else name[: MAX_LABEL_LENGTH - 1] + "…"
        radius, top, bottom = CHARACTER_WIDTH * len(text) / 2, min(ys, default=BOTTOM), max(ys, default=BOTTOM)
        for u, v in (x, top - LINE_HEIGHT), (x, bottom + LINE_HEIGHT), (x + radius + 8, top), (x - radius - 8, top):
            is_in_bounds = LEFT + radius <= u <= LEFT + WIDTH - radius and v <= BOTTOM
            if is_in_bounds and all(abs(u - a) > radius + r or abs(v - b) > LINE_HEIGHT - 2 for a, b, r in occupied):
                occupied.append((u, v, radius))
                labels.append((text, round(u, 1), round(v, 1)))
                break
    return labels
