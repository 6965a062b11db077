"""A small synthetic dataset of shapes, with masks, on which a detector trains in seconds."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from ..geometry.segmentation import get_polygon_box
from ..utils.paths import StrPath
from .dataset import Dataset


def _make_radial_polygon(vertex_count: int, radii: tuple[float, ...] = (1,)) -> np.ndarray:
    angles = 2 * np.pi * np.arange(vertex_count) / vertex_count
    return np.stack([np.sin(angles), -np.cos(angles)], 1) * np.resize(radii, vertex_count)[:, None]


_CROSS_ARM, _ROTATE_90 = np.array([(-0.3, -1), (0.3, -1), (0.3, -0.3)]), np.array([(0, 1), (-1, 0)])
POLYGONS = {
    "circle": _make_radial_polygon(24),
    "square": np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]),
    "triangle": np.array([(0, -1), (1, 1), (-1, 1)]),
    "star": _make_radial_polygon(10, (1, 0.45)),
    "cross": np.concatenate([_CROSS_ARM @ np.linalg.matrix_power(_ROTATE_90, power) for power in range(4)]),
    "corner": np.array([(-1, -1), (-0.3, -1), (-0.3, 0.3), (1, 0.3), (1, 1), (-1, 1)]),
}


def draw_shapes(directory: StrPath, image_count: int, *, seed: int = 0, size: tuple[int, int] = (128, 96)) -> Dataset:
    """Write images of two to five randomly colored shapes to `directory`, and return them fully annotated."""
    directory, rng, classes = Path(directory), np.random.RandomState(seed), list(POLYGONS)
    directory.mkdir(parents=True, exist_ok=True)
    names = [f"{seed}_{row:04}.png" for row in range(image_count)]
    rows, labels, polygons = [], [], []
    for row, name in enumerate(names):
        image = Image.fromarray(rng.randint(0, 90, (3, 4, 3), dtype=np.uint8)).resize(size, Image.Resampling.BICUBIC)
        for center, radius in _sample_locations(rng, size):
            labels.append(rng.randint(len(classes)))
            points = (center + radius * POLYGONS[classes[labels[-1]]]).round()
            ImageDraw.Draw(image).polygon(points.ravel().tolist(), tuple(rng.randint(110, 256, 3).tolist()))
            rows.append(row)
            polygons.append(points + 0.5)  # Pillow's coordinates refer to a pixel's center, and COCO's to its corner
        image.save(directory / name, compress_level=1)
    return Dataset.from_columns(
        name="shapes",
        classes=classes,
        file_name=names,
        width=size[0],
        height=size[1],
        image=rows,
        label=labels,
        box=[get_polygon_box(points) for points in polygons],
        extra=[{"segmentation": [points.ravel().tolist()]} for points in polygons],
        image_root=directory,
    )


def _sample_locations(rng: np.random.RandomState, size: tuple[int, int]) -> list[tuple[np.ndarray, float]]:
    """Return the centers and radii of shapes that do not overlap."""
    locations: list[tuple[np.ndarray, float]] = []
    shape_count = rng.randint(2, 6)
    for _ in range(50):
        radius = rng.uniform(10, 19)
        center = rng.uniform(radius + 1, np.array(size) - radius - 2)
        if len(locations) < shape_count and all(np.abs(center - xy).max() > radius + r for xy, r in locations):
            locations.append((center, radius))
    return locations
