"""`Detector.predict` and `Detector.inspect`."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from labelsets import LabelsetsError
from labelsets.engine import Detector
from labelsets.engine.data.detection import DetectionDataset
from labelsets.geometry.boxes import xywh_to_xyxy


def test_a_moved_run_predicts_in_the_coordinates_of_the_input_image(detector, unseen, tmp_path):
    moved_detector = Detector.load(shutil.copytree(detector.directory, tmp_path / "moved"))
    path, gt_boxes = unseen.image_path(0), xywh_to_xyxy(unseen.objects.box[unseen.objects.image == 0])
    original, upscaled = moved_detector.predict([path, Image.open(path).resize((384, 288))], min_score=0.5)
    for prediction, scale in ((original, 1), (upscaled, 3)):
        errors = np.abs(prediction.boxes[:, None] / scale - gt_boxes).max(2)
        assert errors.min(0).max() < 5
        assert prediction.masks.shape == (len(prediction.names), 96 * scale, 128 * scale)
    assert moved_detector.predict(str(path), min_score=0.5).names == original.names
    assert moved_detector.predict([]) == []


@pytest.mark.parametrize("disable_gradients", [torch.no_grad, torch.inference_mode])
def test_a_run_loads_and_predicts_with_gradients_disabled(detector, unseen, disable_gradients):
    with disable_gradients():
        prediction = Detector.load(detector.directory).predict(unseen.image_path(0))
    assert prediction.names
    assert prediction.names == detector.predict(unseen.image_path(0)).names


def test_inspect_equals_separate_detection_and_feature_passes(detector, unseen):
    (detections, (rows, features)), expected_detections = detector.inspect(unseen), detector.detect(unseen)
    assert np.array_equal(detections.box, expected_detections.box)
    assert detections.masks == expected_detections.masks
    index = DetectionDataset(unseen)
    object_rows, expected_features = detector.create_runner(index).extract_object_features(detector.models[0])
    assert rows.tolist() == list(range(len(unseen.objects)))
    assert np.allclose(features[index.get_source_rows()[object_rows]], expected_features, atol=1e-4)


def test_the_exif_orientation_is_applied(detector, unseen, tmp_path):
    exif, rotated_path = Image.Exif(), tmp_path / "rotated.png"
    exif[0x0112] = 6
    Image.open(unseen.image_path(1)).transpose(Image.Transpose.ROTATE_90).save(rotated_path, exif=exif)
    expected_boxes = detector.predict(unseen.image_path(1)).boxes
    assert len(expected_boxes)
    for image in (rotated_path, Image.open(rotated_path)):
        assert np.array_equal(detector.predict(image).boxes, expected_boxes)


def test_a_corrupt_image_is_rejected(detector, tmp_path):
    (tmp_path / "corrupt.jpg").write_text("text")
    with pytest.raises(LabelsetsError, match="not an image"):
        detector.predict(tmp_path / "corrupt.jpg")
