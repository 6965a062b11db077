"""KNN (Algorithms 2 to 5): drop the loss of background RoIs that are close to a labeled object of a missing class."""

from copy import deepcopy
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...utils.extras import require_faiss
from ..config import KnnConfig
from ..data.batch import Batch
from ..data.sampler import TestTimeAugmentation
from ..models.base import DetectionModel
from ..models.rcnn.criterion import BoxHeadOutputs, RoiLossPolicy, Rois
from .base import Method, TrainingContext, is_missing

# An approximate index splits a class into IVF cells of about this many objects, and probes the nearest few.
IVF_CELL_SIZE, IVF_PROBE_COUNT = 512, 4


class FeatureDatabase:
    """One index per class, so that each feature is stored once and a RoI searches only its predicted class."""

    def __init__(
        self, features: np.ndarray, labels: np.ndarray, class_count: int, config: KnnConfig, device: torch.device
    ) -> None:
        import faiss  # optional; `Knn` checks for it before training starts

        self._gpu = faiss.StandardGpuResources() if device.type == "cuda" and faiss.get_num_gpus() > 0 else None
        self.indices: dict[int, Any] = {}
        query_rows = [np.zeros(0, np.int64)]
        for label in np.unique(labels).tolist():
            rows = np.flatnonzero(labels == label)
            index: Any = faiss.IndexFlatL2(features.shape[1])
            if config.approximate and (cell_count := len(rows) // IVF_CELL_SIZE) > IVF_PROBE_COUNT:
                index = faiss.index_factory(features.shape[1], f"IVF{cell_count},Flat")
                index.nprobe, index.cp.max_points_per_centroid = IVF_PROBE_COUNT, 64
            if self._gpu is not None:
                index = faiss.index_cpu_to_gpu(self._gpu, device.index or 0, index)
            index.train(class_features := features[rows])
            index.add(class_features)
            self.indices[label] = index
            query_rows.append(np.random.default_rng(label).permutation(rows)[: config.queries])
        rows = np.concatenate(query_rows)
        self.thresholds = self._compute_thresholds(features[rows], labels[rows], class_count, config.neighbours)

    def search_class(self, queries: np.ndarray, label: int, neighbor_count: int) -> np.ndarray:
        """Return the distances [N, neighbor_count] to the nearest objects of a class, padded with infinity."""
        squared_distances, rows = self.indices[label].search(queries, neighbor_count)
        return np.where(rows < 0, np.inf, np.sqrt(squared_distances.clip(0)))

    def _compute_thresholds(self, queries: np.ndarray, labels: np.ndarray, class_count: int, k: int) -> np.ndarray:
        """Algorithm 3: the median distance to the nearest object of the same class, if that is in the `k` nearest.

        It is if fewer than `k` objects of other classes are closer. A class with no such query gets -inf.
        """
        distances, closer_counts = np.full(len(queries), np.inf), np.zeros(len(queries), np.int64)
        for label in self.indices:
            distances[labels == label] = self.search_class(queries[labels == label], label, 2)[:, 1]  # 0 is the query
        for label in self.indices:
            rows = (labels != label) & (closer_counts < k)
            closer_counts[rows] += (self.search_class(queries[rows], label, k) < distances[rows, None]).sum(1)
        is_counted, thresholds = (closer_counts < k) & np.isfinite(distances), np.full(class_count, -np.inf)
        for label in np.unique(labels[is_counted]):
            thresholds[label] = np.median(distances[is_counted & (labels == label)])
        return thresholds

    def is_near(self, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return whether each feature has an object of its class within that class's threshold."""
        is_near = np.zeros(len(labels), bool)
        for label in np.unique(labels[np.isfinite(self.thresholds[labels])]).tolist():
            rows = labels == label
            is_near[rows] = self.search_class(features[rows], label, 1)[:, 0] <= self.thresholds[label]
        return is_near


class Knn(Method, RoiLossPolicy):
    def __init__(self, context: TrainingContext[DetectionModel]) -> None:
        require_faiss("--method knn")  # fail now, as the database is first built after an epoch
        super().__init__(context)
        self.database: FeatureDatabase | None = None
        # Checkpoints store the weights that produced the database, which are much smaller than it.
        self.database_weights: dict[str, Tensor] = {}

    def before_step(self, step: int) -> None:
        # During the first epoch the box head is still random, and its features are uninformative.
        if step and step % self.context.sampler.steps_per_epoch == 0:
            self.build_database(self.context.model)

    def build_database(self, model: DetectionModel) -> None:
        self.database, config = None, self.context.config  # free the previous database first
        self.database_weights = {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}
        view = TestTimeAugmentation(median(config.input.scales))  # the scale of the RoIs that will be queries
        rows, features = self.context.runner.extract_object_features(model, view)
        self.database = FeatureDatabase(features, self.dataset.labels[rows], model.class_count, config.knn, self.device)

    def select_dropped_rois(self, batch: Batch, rois: Rois, outputs: BoxHeadOutputs) -> Tensor:
        labels, is_dropped = outputs.logits.argmax(-1), torch.zeros_like(rois.is_valid)
        if self.database is not None:
            is_query = rois.is_background & is_missing(batch, labels)
            is_near = self.database.is_near(outputs.features[is_query].cpu().numpy(), labels[is_query].cpu().numpy())
            is_dropped[is_query] = torch.from_numpy(is_near).to(is_dropped.device)
        return is_dropped

    def state_dict(self) -> dict[str, Tensor]:
        return self.database_weights

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        if state:
            model = deepcopy(self.context.model)
            model.load_state_dict(state)
            self.build_database(model)
