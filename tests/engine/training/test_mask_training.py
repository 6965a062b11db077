"""Training runs with a mask head."""

import pytest
from model_harness import remove_masks, train_tiny_model

from labelsets import LabelsetsError
from labelsets.engine import Detector
from labelsets.engine.runs.metrics import read_metrics


@pytest.mark.parametrize(("masked_image_count", "expected_step_count"), [(1, 16 + 2), (3, 16 + 3), (4, 16), (16, 16)])
def test_images_with_masks_are_oversampled_if_they_are_rare(shapes, masked_image_count, expected_step_count, tmp_path):
    dataset = remove_masks(shapes, range(masked_image_count, 16), "image")
    train_tiny_model(dataset, tmp_path / "run", None, {"epochs": 1, "batch_size": 1, "masks.repeats": 3}, masks=True)
    assert read_metrics(tmp_path / "run")[-1]["step"] == expected_step_count


@pytest.mark.parametrize("head", ["agnostic", "per-class", "transfer"])
def test_a_mask_head_trains_on_a_frozen_detector_without_changing_its_boxes(detector, shapes, head, device, tmp_path):
    box_run, mask_run = tmp_path / "boxes", tmp_path / "masks"
    train_tiny_model(shapes, box_run, 1, {"optimizer.lr": 1e-9}, init=detector.directory)
    settings = {"masks.head": head, "device": device}
    train_tiny_model(remove_masks(shapes, [0]), mask_run, 48, settings, init=box_run, masks=True)
    before, after = (Detector.load(run).evaluate(shapes) for run in (box_run, mask_run))
    assert after.bbox == before.bbox
    assert after.segm.AP50 > 0.5


def test_every_model_of_a_separate_run_trains_a_mask_head(parts, tmp_path):
    detector = train_tiny_model(parts, tmp_path / "run", 12, {"model.min_score": 0}, method="separate", masks=True)
    detections = detector.detect(parts)
    assert len(detections.masks) == len(detections) > 0
    assert {record["network"] for record in read_metrics(tmp_path / "run") if "mask_loss" in record} == {0, 1, 2}


def test_a_dataset_without_masks_is_rejected(shapes, tmp_path):
    with pytest.raises(LabelsetsError, match="no object in the dataset has one"):
        train_tiny_model(remove_masks(shapes, range(len(shapes.classes))), tmp_path / "run", masks=True)
    assert not (tmp_path / "run").exists()
