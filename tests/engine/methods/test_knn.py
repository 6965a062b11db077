"""The feature database of `knn`, and its distance thresholds."""

import numpy as np
import pytest
import torch
from model_harness import ModelHarness

from labelsets.engine.config import KnnConfig
from labelsets.engine.data.sampler import NO_AUGMENTATION, make_inference_specs
from labelsets.engine.methods.knn import FeatureDatabase

CPU = torch.device("cpu")


@pytest.mark.parametrize("seed", range(4))
def test_thresholds_match_a_brute_force_search(seed):
    rng = np.random.default_rng(seed)
    labels = np.append(rng.integers(3, size=60), 3)  # class 3 has one object, and class 4 has none
    features = (rng.normal(size=(61, 4)) + labels[:, None] / 2).astype(np.float32)
    distance_matrix = np.linalg.norm(features[:, None] - features, axis=2) + np.diag(np.full(61, np.inf))
    nearest_by_class = [[] for _ in range(5)]
    for distances, label in zip(distance_matrix, labels, strict=True):
        nearest_by_class[label] += [distances[row] for row in np.argsort(distances)[:5] if labels[row] == label][:1]
    expected = [np.median(distances) if distances else -np.inf for distances in nearest_by_class]

    database = FeatureDatabase(features, labels, 5, KnnConfig(), CPU)
    assert database.thresholds == pytest.approx(expected, rel=1e-4)
    assert not database.is_near(features[-2:], np.array([4, 3])).any()


def test_approximate_index_has_nearly_the_exact_threshold():
    features, labels = np.random.default_rng(0).normal(size=(4000, 4)).astype(np.float32), np.zeros(4000, int)
    exact = FeatureDatabase(features, labels, 1, KnnConfig(approximate=False), CPU)
    approximate = FeatureDatabase(features, labels, 1, KnnConfig(approximate=True), CPU)
    assert approximate.indices[0].nlist > 1
    assert approximate.thresholds == pytest.approx(exact.thresholds, rel=0.05)


def test_database_features_are_those_of_the_resized_boxes(parts, device):
    harness = ModelHarness(parts, "knn", device, **{"input.short_side": 192, "input.max_side": 256})  # a scale of 2
    model, dataset = harness.model, harness.dataset
    object_rows, features = harness.runner.extract_object_features(model)
    assert sorted(object_rows) == list(range(len(parts.objects)))

    image_rows = dataset.objects.image[object_rows[-1:]]
    [spec] = make_inference_specs(image_rows, dataset.sizes, harness.config.input, NO_AUGMENTATION, max_pixels=1)
    x, y, width, height = 2 * parts.objects.box[dataset.get_source_rows()[object_rows[-1]]]
    boxes_xyxy = torch.tensor([[[x, y, x + width, y + height]]], device=device).float()
    pyramid = model.eval().extract_features(harness.collator[spec].to(harness.device).images)
    expected = model.extract_box_features(pyramid, boxes_xyxy)[0, 0]
    assert features[-1] == pytest.approx(expected.detach().cpu().numpy(), abs=1e-3)
