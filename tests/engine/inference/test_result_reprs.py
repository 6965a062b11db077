"""Models and their results have one-line reprs, and a length where it has a meaning."""

import re
from pathlib import Path

import numpy as np
from PIL import Image

from labelsets.engine import Segmenter
from labelsets.predictions import Prediction, Segmentation

STORED_DIRECTORY = Path(__file__).parents[2] / "stored"


def test_the_repr_of_a_model_has_its_directory_class_count_and_method(detector):
    assert repr(detector) == f"<Detector {detector.directory}: 6 classes, teacher>"
    directory = STORED_DIRECTORY / "semantic_run"
    assert repr(Segmenter.load(directory)) == f"<Segmenter {directory}: 3 classes, marginal>"


def test_the_length_of_a_prediction_is_its_object_count(detector, unseen):
    prediction = detector.predict(unseen.image_path(0), min_score=0.5)
    assert len(prediction) == (unseen.objects.image == 0).sum()
    assert len(prediction) == len(prediction.boxes) == len(prediction.scores) == len(prediction.masks)
    assert repr(prediction).startswith(f"<Prediction: 128×96; {prediction.names[0]} {prediction.scores[0]:.2f}, ")


def test_a_prediction_without_objects_has_length_zero(detector, unseen):
    prediction = detector.predict(unseen.image_path(0), min_score=1.1)
    assert (len(prediction), repr(prediction)) == (0, "<Prediction: 128×96; no objects>")


def test_the_repr_of_a_result_with_many_objects_or_classes_is_truncated():
    image, names = Image.new("RGB", (40, 25)), [f"class_{index}" for index in range(1000)]
    prediction = Prediction(image, image.size, np.zeros((1000, 4)), names, np.ones(1000), None)
    segmentation = Segmentation(image, np.arange(1000).reshape(25, 40), names)
    assert re.fullmatch(r"<Prediction: 40×25; class_0 1\.00, .{1,100}>", repr(prediction))
    assert re.fullmatch(r"<Segmentation: 40×25; class_0, .{1,100}>", repr(segmentation))


def test_the_repr_of_a_segmentation_has_only_the_classes_that_are_present():
    image, labels = Image.new("RGB", (3, 1)), np.array([[0, 2, 2]], np.uint8)
    assert repr(Segmentation(image, labels, ["cat", "dog"])) == "<Segmentation: 3×1; dog>"
    assert repr(Segmentation(image, 0 * labels, ["cat", "dog"])) == "<Segmentation: 3×1; background>"


def test_the_reprs_of_detections_and_scores_are_one_short_line(detector, shapes):
    detections = detector.detect(shapes)
    assert repr(detections) == f"<Detections: {len(detections.score)} masks in 16 images, 6 classes>"
    assert re.fullmatch(r"<Scores: box AP [\d.]+, mask AP [\d.]+; 16 images>", repr(detector.evaluate(shapes)))
