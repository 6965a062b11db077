"""Estimate which classes of C⁻ each image contains, by multi-label learning with missing labels (thesis, 2.7).

N counts images and C classes. Labels Y [N, C] are smoothed over similar images and similar classes by solving
Z + λx·Lx·Z + λc·Z·Lc = Y, where Lx and Lc are the Laplacians of the two graphs. The thesis solves it once, for labels
of +1 and -1, which ranks a class higher merely because few similar images were annotated for it. Here it is solved for
the positives and for all known labels, and the score is their ratio: the fraction of nearby labels that are positive.
"""

from dataclasses import replace
from math import isqrt
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from .data.dataset import Dataset, DatasetLike, as_dataset
from .data.records import Records
from .errors import LabelsetsError
from .utils.extras import require_faiss
from .utils.progress import track_progress

if TYPE_CHECKING:
    from scipy.sparse import csr_array

NEIGHBOR_COUNT, SCALE_NEIGHBOR_RANK = 30, 7  # k and h of equation 2.8
SHARPNESS = 10  # η of equation 2.9
IMAGE_SMOOTHNESS, CLASS_SMOOTHNESS = 0.5, 3.0  # λx and λc
# The weight of a negative prior; an image's neighbors have a total weight of 1/3. Datasets collect images of the
# classes that they label, so a few annotated neighbors that are all positive are weak evidence.
NEGATIVE_PRIOR = 0.1
MIN_TAG_SCORE = 0.5  # the minimum score of a tag

MAX_CLASSES = 5_000  # the class graph is dense
MAX_EXACT_SEARCH_IMAGES = 20_000  # larger datasets use an inverted file (IVF) index
IVF_LIST_SIZE, IVF_PROBE_COUNT = 256, 8
ITERATION_COUNT = 10  # each iteration divides the error by at least (1 + λx) / λx
BLOCK_SIZE = 64  # columns solved at a time


def probable_classes(dataset: DatasetLike, features: ArrayLike) -> np.ndarray:
    """Return a score from 0 to 1 for each image and class of `dataset` [N, C], from the images' `features` [N, D].

    A class that is known to be present scores 1, and one that is known to be absent scores 0.
    Raise LabelsetsError if `features` is not finite [N, D], there are over 5,000 classes, or faiss is not installed.
    """
    dataset, features = as_dataset(dataset), np.asarray(features, np.float32)
    if features.ndim != 2 or len(features) != len(dataset) or not np.isfinite(features).all():
        raise LabelsetsError(f"features must have one row of finite values for each of the {len(dataset):,} images")
    if len(dataset.classes) > MAX_CLASSES:
        raise LabelsetsError(f"tagging supports at most {MAX_CLASSES:,} classes, not {len(dataset.classes):,}")
    is_present = dataset.get_present_classes().to_dense() | dataset.incomplete()
    is_known = dataset.annotated() | is_present
    if is_known.all() or len(features) < 2:
        return is_present.astype(np.float32)
    graphs = build_image_graph(features), build_class_graph(is_present)
    scores = propagate_labels(is_present, *graphs)
    scores /= propagate_labels(is_known, *graphs) + NEGATIVE_PRIOR
    np.copyto(scores, is_present, where=is_known)
    return scores.clip(0, 1, out=scores)


def with_tags(dataset: DatasetLike, features: ArrayLike) -> Dataset:
    """Return `dataset` with the image field `probable_classes`: those in C⁻ that score at least 0.5, highest first.

    `features` and the errors are those of `probable_classes`.
    """
    dataset = as_dataset(dataset)
    scores, records = probable_classes(dataset, features), []
    for row, mask in enumerate((scores >= MIN_TAG_SCORE) & ~dataset.annotated()):
        tags = [(dataset.classes[label], round(float(scores[row, label]), 3)) for label in np.flatnonzero(mask)]
        tags.sort(key=lambda tag: -tag[1])
        records.append(dataset.images.records.get_fields(row) | {"probable_classes": dict(tags)})
    return replace(dataset, images=replace(dataset.images, records=Records.from_dicts(records)))


def build_image_graph(features: np.ndarray) -> "csr_array":
    """Return equation 2.8's weights [N, N], symmetrized and normalized by degree, so that Lx is I minus them."""
    from scipy.sparse import csr_array

    image_count = len(features)
    squared_distances, neighbors = _find_neighbors(features, min(NEIGHBOR_COUNT, isqrt(image_count)))
    is_edge = (neighbors >= 0) & (neighbors != np.arange(image_count)[:, None])
    scale = np.sqrt(np.where(is_edge, squared_distances, 0)[:, : SCALE_NEIGHBOR_RANK + 1].max(axis=1))
    scale = scale.clip(1e-3)  # the distance between duplicates is 0
    rows, columns = is_edge.nonzero()[0], neighbors[is_edge]
    weights = np.exp(-squared_distances[is_edge] / (scale[rows] * scale[columns]))
    graph = csr_array((weights, (rows, columns)), shape=(image_count, image_count))
    graph = graph.maximum(graph.T)
    norm = graph.sum(axis=1).clip(1e-12) ** -0.5
    return csr_array(graph * norm[:, None] * norm)


def build_class_graph(is_present: np.ndarray) -> np.ndarray:
    """Return equation 2.9's weights [C, C]. Classes that never co-occur get 0, as many small weights would add up."""
    labels = is_present.astype(np.float32)
    cooccurrence = labels.T @ labels
    norm = np.sqrt(cooccurrence.diagonal().clip(1))
    weights = np.exp(-SHARPNESS * (1 - cooccurrence / norm / norm[:, None])) * (cooccurrence > 0)
    np.fill_diagonal(weights, 0)
    return weights


def propagate_labels(labels: np.ndarray, image_weights: "csr_array", class_weights: np.ndarray) -> np.ndarray:
    """Solve the Sylvester equation for `labels`. In Lc's eigenbasis, each column is an independent sparse system."""
    eigenvalues, basis = np.linalg.eigh(np.diag(class_weights.sum(axis=1)) - class_weights)
    diagonal = 1 + IMAGE_SMOOTHNESS + CLASS_SMOOTHNESS * eigenvalues
    coupling, solution = IMAGE_SMOOTHNESS * image_weights, labels.astype(np.float32) @ basis
    blocks = [slice(start, start + BLOCK_SIZE) for start in range(0, len(basis), BLOCK_SIZE)]
    for block in track_progress(blocks, "Propagating labels", len(blocks)):
        targets = solution[:, block].copy()
        estimate = targets / diagonal[block]
        for _ in range(ITERATION_COUNT):
            estimate = (targets + coupling @ estimate) / diagonal[block]
        solution[:, block] = estimate
    return solution @ basis.T


def _find_neighbors(features: np.ndarray, neighbor_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return squared distances and rows [N, neighbor_count + 1] of each image and its neighbors, padded with row -1."""
    require_faiss("tagging")
    import faiss

    points = np.ascontiguousarray(features - features.mean(axis=0), np.float32)
    faiss.normalize_L2(points)
    index: Any = faiss.IndexFlatL2(points.shape[1])
    if len(points) > MAX_EXACT_SEARCH_IMAGES:
        index = faiss.index_factory(points.shape[1], f"IVF{len(points) // IVF_LIST_SIZE},Flat")
        index.nprobe, index.cp.max_points_per_centroid = IVF_PROBE_COUNT, 64
    index.train(points)
    index.add(points)
    batch_count = 1 + len(points) // 4096
    batches = track_progress(np.array_split(points, batch_count), "Finding similar images", batch_count)
    results = [index.search(batch, neighbor_count + 1) for batch in batches]
    squared_distances, neighbors = map(np.concatenate, zip(*results, strict=True))
    return squared_distances.clip(0), neighbors
