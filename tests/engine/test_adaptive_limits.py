"""The proposal and detection limits increase to cover a dense image, unless the user sets them."""

from dataclasses import replace

import numpy as np
import pytest
from model_harness import train_tiny_model
from PIL import Image

from labelsets import Dataset
from labelsets.data.synthetic import draw_shapes
from labelsets.engine import Detector, complete


@pytest.fixture(scope="module")
def mosaic(tmp_path_factory):
    """One image of 6 × 6 tiles, with over a hundred objects."""
    directory = tmp_path_factory.mktemp("mosaic")
    tiles, image = draw_shapes(directory / "tiles", 36, seed=7), Image.new("RGB", (768, 576))
    offsets = np.array([(row % 6 * 128, row // 6 * 96, 0, 0) for row in range(36)])
    for row in range(36):
        image.paste(Image.open(tiles.image_path(row)), tuple(offsets[row, :2].tolist()))
    image.save(directory / "a.png")
    return Dataset.from_columns(
        name="mosaic",
        classes=tiles.classes,
        file_name=["a.png"],
        width=768,
        height=576,
        image=[0] * len(tiles.objects),
        label=tiles.objects.label,
        box=tiles.objects.box + offsets[tiles.objects.image],
        image_root=directory,
    )


def test_inference_increases_the_limits_for_a_dense_image(detector, mosaic, device):
    overrides, object_count = {"input.short_side": 576, "device": device}, len(mosaic.objects)
    assert object_count > 5 * detector.run.settings.model.max_detections
    adaptive_detector = Detector.load(detector.directory, overrides)
    assert adaptive_detector.evaluate(mosaic).bbox.AP50 > 0.8
    assert len(adaptive_detector.predict(mosaic.image_path(0))) > 0.9 * object_count

    fixed_detector = Detector.load(detector.directory, overrides | {"model.max_detections": 15})
    assert len(fixed_detector.predict(mosaic.image_path(0))) == 15

    images = replace(mosaic.images, annotated=~mosaic.images.annotated)
    unlabeled = replace(mosaic.select(object_rows=[]), images=images)
    completed = complete(unlabeled, adaptive_detector, min_recall=0).data
    assert completed.annotated().all()
    assert len(completed.objects) > 0.9 * object_count
    assert not complete(unlabeled, fixed_detector, min_recall=0).data.annotated().any()


def test_training_stores_limits_that_cover_its_densest_image(mosaic, tmp_path):
    limits = train_tiny_model(mosaic, tmp_path / "adaptive", 1).run.settings.model
    assert limits.max_detections == len(mosaic.objects) <= min(limits.train_proposals, limits.test_proposals) / 2
    fixed_limits = train_tiny_model(mosaic, tmp_path / "fixed", 1, {"model.max_detections": 9}).run.settings.model
    assert fixed_limits.max_detections == 9
