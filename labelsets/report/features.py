"""Nearest neighbors and a 2D projection of a detector's features for the ground truth objects."""

import logging
import warnings

import numpy as np

log = logging.getLogger(__name__)

NEIGHBOR_COUNT = 4  # as in the thesis' 5.3.2
MAX_QUERIES = 10_000  # estimates a fraction to about half a percent
MAX_POINTS = 4_000
MIN_UMAP_POINTS = 20  # the UMAP graph connects each point to 15 others
MAX_DISTANCES = 1 << 24  # in memory at a time


def find_neighbors(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return sampled query rows [Q] of `features` [M, D], and their neighbors [Q, K] by ascending L2 distance."""
    queries, neighbor_count = sample_rows(len(features), MAX_QUERIES), min(NEIGHBOR_COUNT, len(features) - 1)
    half_norms, chunks = np.einsum("md,md->m", features, features) / 2, []
    for rows in np.array_split(queries, min(len(queries), 1 + len(queries) * len(features) // MAX_DISTANCES)):
        distance = half_norms - features[rows] @ features.T  # has the same order as the L2 distance
        distance[np.arange(len(rows)), rows] = np.inf
        nearest = np.argpartition(distance, neighbor_count - 1)[:, :neighbor_count]
        chunks.append(np.take_along_axis(nearest, np.take_along_axis(distance, nearest, 1).argsort(), 1))
    return queries, np.concatenate(chunks)


def compute_random_match_rate(labels: np.ndarray) -> float:
    """Return the probability that two distinct random objects have the same label."""
    return float((np.bincount(labels)[labels] - 1).mean() / (len(labels) - 1))


def project_features(features: np.ndarray, umap: bool = True) -> tuple[np.ndarray, np.ndarray, str]:
    """Return a sample of rows, their coordinates in the unit square, and the name of the projection method."""
    rows = sample_rows(len(features), MAX_POINTS)
    centered = features[rows] - features[rows].mean(axis=0)
    points, method = (_compute_umap(centered) if umap and len(rows) >= MIN_UMAP_POINTS else None), "UMAP"
    if points is None:
        axes = np.linalg.eigh(centered.T @ centered).eigenvectors
        points, method = centered @ axes[:, [-1, -min(2, len(axes))]], "PCA"
    points = np.nan_to_num(points)
    return rows, (points - points.min(axis=0)) / np.maximum(np.ptp(points, axis=0), 1e-12), method


def sample_rows(row_count: int, limit: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(row_count)[:limit]


def _compute_umap(features: np.ndarray) -> np.ndarray | None:
    with warnings.catch_warnings(action="ignore"):  # umap warns about options that are not used here
        try:
            from umap import UMAP
        except ModuleNotFoundError:
            log.warning("Projecting features by PCA. For UMAP, install the 'report' extra: pip install \".[report]\"")
            return None
        log.info("Computing the UMAP; its compilation takes up to a minute, which --no-umap avoids.")
        return UMAP(random_state=0).fit_transform(features)
