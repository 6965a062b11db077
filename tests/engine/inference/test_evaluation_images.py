"""Evaluation and validation on images that were trained on, or that cannot be decoded."""

import pytest
from cli_helpers import run_cli
from model_harness import train_tiny_model

from labelsets import LabelsetsError
from labelsets.data.synthetic import draw_shapes
from labelsets.engine.runs.metrics import read_metrics


def test_training_images_are_counted_by_content(detector, tmp_path, caplog):
    dataset = draw_shapes(tmp_path / "images", 5, seed=1)  # the first five training images of `detector`
    dataset.image_path(0).write_bytes(draw_shapes(tmp_path / "other", 1, seed=9).image_path(0).read_bytes())
    dataset.save(tmp_path / "val.json")
    result = run_cli("eval", tmp_path / "val.json", "--model", detector.directory)
    assert "Images scored: 5. Training images among them: 4." in result.stdout
    assert detector.evaluate(dataset).to_json()["bbox"]["training_images"] == 4

    train_tiny_model(dataset.select([0, 1]), tmp_path / "run", 1, val=[dataset])
    records = read_metrics(tmp_path / "run")
    assert [record["val"]["bbox"]["training_images"] for record in records if "val" in record] == [2]
    assert "trained on 2 of the 5 images" in caplog.text


def test_an_unreadable_image_raises_instead_of_counting_as_false_negatives(detector, tmp_path):
    dataset = draw_shapes(tmp_path / "images", 3, seed=4)
    dataset.image_path(1).write_bytes(dataset.image_path(1).read_bytes()[:200])
    with pytest.raises(LabelsetsError, match=r"4_0001\.png: cannot decode"):
        detector.evaluate(dataset)
    with pytest.raises(LabelsetsError, match=r"4_0001\.png: cannot decode.*validation"):
        train_tiny_model(dataset.select([0]), tmp_path / "run", 1, val=[dataset])
    assert not (tmp_path / "run").exists()
