"""The engine's public functions give the same result for a path as for the `Dataset` that it loads as."""

import json

import numpy as np
import pytest
from model_harness import has_same_weights, train_tiny_model

from labelsets import LabelsetsError, load
from labelsets.engine import Segmenter, compare, image_features
from labelsets.engine.runs.metrics import read_metrics
from labelsets.split import split

VAL_IMAGE_COUNT = 6


@pytest.fixture(scope="module")
def dataset_path(split_directory):
    return split_directory.parent / "shapes.json"


@pytest.fixture(scope="module")
def split_path(dataset_path, unseen, tmp_path_factory):
    """A split with different training and validation images, so that loading it with the wrong role is detected."""
    path = tmp_path_factory.mktemp("paths") / "split"
    split(dataset_path, mode="disjoint", val=unseen.select(range(VAL_IMAGE_COUNT))).save(path)
    assert (len(load(path)), len(load(path, role="val"))) == (16, VAL_IMAGE_COUNT)
    return path


@pytest.fixture(params=["str", "Path"])
def path_argument(request, split_path):
    return str(split_path) if request.param == "str" else split_path


@pytest.fixture(scope="module")
def segmenter(dataset_path, tmp_path_factory):
    return train_tiny_model(dataset_path, tmp_path_factory.mktemp("segmenter"), 40, {"epochs": 10}, task="semantic")


def read_records(run_directory, key):
    return [record[key] for record in read_metrics(run_directory) if key in record]


def test_train_accepts_paths(detector, dataset_path, split_path, tmp_path):
    arguments = {
        "datasets": (load(split_path), [load(split_path, role="val")], load(dataset_path)),
        "paths": (split_path, [split_path], dataset_path),
        "strings": (str(split_path), str(split_path), str(dataset_path)),
    }
    for name, (dataset, val, labels) in arguments.items():
        options = {"val": val, "withheld_labels": labels, "init": detector.directory}
        train_tiny_model(dataset, tmp_path / name, 4, {"optimizer.lr": 1e-4}, **options)
    expected_directory = tmp_path / "datasets"
    assert read_records(expected_directory, "val")[0]["bbox"]["AP"] > 0.3
    assert read_records(expected_directory, "teacher")[0]["precision"] > 0
    for name in ("paths", "strings"):
        assert has_same_weights(tmp_path / name, expected_directory)
        for key in ("val", "teacher"):
            assert read_records(tmp_path / name, key) == read_records(expected_directory, key)


def test_compare_accepts_paths(dataset_path, split_path, tmp_path):
    overrides = {"max_steps": 2, "workers": 0, "device": "cpu"}
    options = {"modes": ["disjoint"], "methods": [], "seeds": 1, "preset": "demo", "settings": overrides}
    actual_directory, expected_directory = tmp_path / "paths", tmp_path / "datasets"
    table = compare(dataset_path, str(split_path), actual_directory, **options)
    expected_table = compare(load(dataset_path), load(split_path, role="val"), expected_directory, **options)
    for row in (*table["splits"][0]["rows"], *expected_table["splits"][0]["rows"]):
        del row["minutes"]
    assert table == expected_table
    # The APs of such short runs are near 0, so compare the weights and the digests of both datasets too.
    assert (actual_directory / "terms.json").read_text() == (expected_directory / "terms.json").read_text()
    for run in ("runs/all-labels/seed_0", "runs/disjoint/baseline/seed_0"):
        assert has_same_weights(actual_directory / run, expected_directory / run)
        assert json.loads((actual_directory / run / "scores.json").read_text())["bbox"]["images"] == VAL_IMAGE_COUNT


def test_detector_evaluate_accepts_a_path(detector, path_argument):
    scores = detector.evaluate(path_argument)
    assert scores.to_json() == detector.evaluate(load(path_argument, role="val")).to_json()
    assert scores.bbox.images == VAL_IMAGE_COUNT
    assert min(scores.bbox.AP, scores.segm.AP) > 0.3


def test_detector_detect_accepts_a_path(detector, path_argument):
    detections, expected = detector.detect(path_argument), detector.detect(load(path_argument, role="val"))
    assert set(detections.image) == set(range(VAL_IMAGE_COUNT))
    for column in ("image", "label", "box", "score"):
        assert np.array_equal(getattr(detections, column), getattr(expected, column))
    assert detections.masks == expected.masks


def test_segmenter_evaluate_accepts_a_path(segmenter, path_argument):
    assert isinstance(segmenter, Segmenter)
    scores = segmenter.evaluate(path_argument)
    assert scores.to_json() == segmenter.evaluate(load(path_argument, role="val")).to_json()
    assert scores.images == VAL_IMAGE_COUNT
    assert scores.mIoU > 0.1


def test_image_features_accepts_a_path(path_argument):
    def extract_features(dataset):
        return image_features(dataset, preset="demo", settings={"workers": 0})  # random weights, from the seed

    features = extract_features(path_argument)
    assert np.array_equal(features, extract_features(load(path_argument)))
    assert len(np.unique(features, axis=0)) == 16


def test_a_missing_path_is_rejected_before_any_output_is_written(detector, segmenter, dataset_path, tmp_path):
    missing_path, output_directory = tmp_path / "missing.json", tmp_path / "output"
    for function in (
        lambda path: train_tiny_model(path, output_directory),
        lambda path: train_tiny_model(dataset_path, output_directory, val=path),
        lambda path: compare(path, dataset_path, output_directory),
        lambda path: compare(dataset_path, path, output_directory),
        lambda path: image_features(path, preset="demo"),
        detector.evaluate,
        detector.detect,
        segmenter.evaluate,
    ):
        with pytest.raises(LabelsetsError, match=r"missing\.json: no such file"):
            function(missing_path)
    assert not list(tmp_path.iterdir())
