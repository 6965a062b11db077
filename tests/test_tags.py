import json

import numpy as np
import pytest
from scipy.linalg import solve_sylvester

from labelsets import Dataset, LabelsetsError, load, tags

CLASSES = ["cat", "dog", "bird"]


def make_dataset(present, annotated, classes=CLASSES, **kwargs):
    image, label = (present & annotated).nonzero()
    return Dataset.from_columns(
        name="pets",
        classes=classes,
        file_name=[f"{row}.jpg" for row in range(len(present))],
        width=64,
        height=64,
        image=image,
        label=label,
        box=[[1, 1, 9, 9]] * len(image),
        annotated=annotated,
        **kwargs,
    )


def make_clusters(image_count):
    """Return `present`, `annotated` and features clustered by class. Each class is annotated in 2/3 of the images."""
    rng = np.random.default_rng(0)
    present = np.eye(3, dtype=bool)[rng.integers(3, size=image_count)]
    annotated = ~np.eye(3, dtype=bool)[rng.integers(3, size=image_count)]
    return present, annotated, present @ rng.normal(size=(3, 16)) + rng.normal(0, 0.2, (image_count, 16))


@pytest.mark.parametrize("seed", range(3))
def test_scores_match_the_dense_sylvester_equation(seed):
    rng = np.random.default_rng(seed)
    image_count, class_count, neighbor_count = 100, 70, 10
    features, known = rng.normal(size=(image_count, 8)), rng.random((image_count, class_count)) < 0.7
    present = (rng.random((image_count, class_count // 2)) < 0.3).repeat(2, axis=1) & known  # pairs co-occur

    points = features - features.mean(axis=0)
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    distance = np.linalg.norm(points[:, None] - points, axis=2)
    ranked = np.sort(distance, axis=1)
    is_neighbor, sigma = (distance > 0) & (distance <= ranked[:, [neighbor_count]]), ranked[:, tags.SCALE_NEIGHBOR_RANK]
    image_weights = np.exp(-(distance**2) / np.outer(sigma, sigma)) * (is_neighbor | is_neighbor.T)
    degrees = image_weights.sum(axis=1)
    image_laplacian = np.eye(image_count) - image_weights / np.sqrt(np.outer(degrees, degrees))
    normalized = present / np.linalg.norm(present, axis=0)
    class_weights = np.exp(-tags.SHARPNESS * (1 - normalized.T @ normalized)) * (normalized.T @ normalized > 0)
    coefficients = (
        np.eye(image_count) + tags.IMAGE_SMOOTHNESS * image_laplacian,
        tags.CLASS_SMOOTHNESS * (np.diag(class_weights.sum(axis=1)) - class_weights),
    )
    smoothed_present, smoothed_known = (solve_sylvester(*coefficients, 1.0 * mask) for mask in (present, known))
    expected = smoothed_present / (smoothed_known + tags.NEGATIVE_PRIOR)

    dataset = make_dataset(present, known, [f"c{label}" for label in range(class_count)])
    scores = tags.probable_classes(dataset, features)
    np.testing.assert_allclose(scores, np.where(known, present, expected), atol=1e-4)


@pytest.mark.parametrize("max_exact_search_images", [10_000, 100])
def test_unlabeled_classes_are_recovered_by_exact_and_approximate_search(monkeypatch, max_exact_search_images):
    monkeypatch.setattr(tags, "MAX_EXACT_SEARCH_IMAGES", max_exact_search_images)
    present, annotated, features = make_clusters(3000)
    probable = tags.probable_classes(make_dataset(present, annotated), features) >= tags.MIN_TAG_SCORE
    assert not (probable & ~present).any()
    assert probable[present & ~annotated].mean() > 0.9


def test_class_is_inferred_from_cooccurrence_if_features_are_uninformative():
    present = np.zeros((400, 3), bool)
    present[::2, :2] = True
    annotated = np.ones_like(present)
    annotated[:40, 1] = False
    scores = tags.probable_classes(make_dataset(present, annotated), np.random.default_rng(0).normal(size=(400, 8)))
    assert scores[:40:2, 1].min() > 0.5 > scores[1:40:2, 1].max()


def test_tags_are_saved_for_missing_classes_only_and_change_nothing_else(tmp_path):
    present, annotated, features = make_clusters(300)
    incomplete = np.zeros_like(present)
    incomplete[0] = ~annotated[0]
    extra = [{"camera": row, "probable_classes": {"stale": 1}} for row in range(300)]
    dataset = make_dataset(present, annotated, incomplete=incomplete, image_extra=extra)
    dataset.save(tmp_path / "untagged.json")
    tags.with_tags(load(tmp_path / "untagged.json"), features).save(tmp_path / "tagged.json")
    untagged, tagged = (json.loads((tmp_path / name).read_text()) for name in ("untagged.json", "tagged.json"))
    image_tags = [image.pop("probable_classes") for image in tagged["images"]]
    for image in untagged["images"]:
        del image["probable_classes"]
    assert (tagged["images"], tagged["annotations"]) == (untagged["images"], untagged["annotations"])
    assert image_tags[0] == {CLASSES[incomplete[0].argmax()]: 1}
    is_tagged = np.array([dataset.get_class_mask(list(names)) for names in image_tags])[1:]
    assert is_tagged.sum() > 50
    assert not (is_tagged & (annotated | ~present)[1:]).any()


def test_probable_classes_and_with_tags_accept_a_path(tmp_path):
    present, annotated, features = make_clusters(300)
    path = tmp_path / "a.json"
    make_dataset(present, annotated).save(path)
    np.testing.assert_array_equal(tags.probable_classes(path, features), tags.probable_classes(load(path), features))
    tags.with_tags(str(path), features).save(tmp_path / "from_path.json")
    tags.with_tags(load(path), features).save(tmp_path / "from_dataset.json")
    assert (tmp_path / "from_path.json").read_bytes() == (tmp_path / "from_dataset.json").read_bytes()


@pytest.mark.parametrize("image_count", [0, 1, 2, 50])
def test_tiny_datasets_and_duplicate_images_get_finite_scores(image_count):
    present, annotated, _ = make_clusters(image_count)
    scores = tags.probable_classes(make_dataset(present, annotated), np.ones((image_count, 4)))
    assert scores.shape == (image_count, 3)
    assert ((scores >= 0) & (scores <= 1)).all()


@pytest.mark.parametrize("features", [np.ones((9, 4)), np.ones(10), np.full((10, 4), np.nan)])
def test_invalid_features_are_rejected(features):
    with pytest.raises(LabelsetsError, match="each of the 10 images"):
        tags.probable_classes(make_dataset(*make_clusters(10)[:2]), features)
