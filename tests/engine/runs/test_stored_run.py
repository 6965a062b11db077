"""The runs that release 0.1.0 wrote still load, and give the same predictions."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from labelsets import load
from labelsets.engine import load_model
from labelsets.engine.config_files import read_overrides
from labelsets.engine.runs.resolution import resolve_config

STORED_DIRECTORY = Path(__file__).parents[2] / "stored"
IMAGE_PATH = STORED_DIRECTORY / "images/a.png"
EXPECTED_PREDICTIONS = json.loads((STORED_DIRECTORY / "predictions.json").read_text())
CPU_FP32 = {"device": "cpu", "precision": "fp32"}


def test_the_stored_detector_gives_the_recorded_prediction():
    detector = load_model(STORED_DIRECTORY / "run", CPU_FP32)
    assert detector.classes == ("cat", "dog", "cow")
    assert detector.find_training_images(load(STORED_DIRECTORY / "dataset.json")).all()
    prediction, expected = detector.predict(IMAGE_PATH, min_score=0), EXPECTED_PREDICTIONS["run"]
    assert prediction.names[0] == expected["name"]
    assert prediction.scores[0] == pytest.approx(expected["score"], abs=1e-3)
    assert prediction.boxes[0] == pytest.approx(expected["box"], abs=0.1)
    assert prediction.masks[0].sum() == pytest.approx(expected["area"], abs=3)


def test_the_stored_segmenter_gives_the_recorded_prediction():
    labels = load_model(STORED_DIRECTORY / "semantic_run", CPU_FP32).predict(IMAGE_PATH).labels
    assert np.bincount(labels.ravel(), minlength=4) == pytest.approx(EXPECTED_PREDICTIONS["semantic_run"], abs=3)


def test_a_run_with_removed_teacher_settings_loads_and_serves_as_a_config_file(tmp_path):
    path = shutil.copytree(STORED_DIRECTORY / "run", tmp_path / "run") / "config.json"
    document = json.loads(path.read_bytes())
    document["settings"]["teacher"] |= {"max_weight": 3.0, "mistakes": 0.03}
    path.write_text(json.dumps(document))
    stored = load_model(path.parent, CPU_FP32).run.settings
    assert stored == load_model(STORED_DIRECTORY / "run", CPU_FP32).run.settings
    config = resolve_config("cpu", read_overrides(path))
    assert (config.model, config.input, config.teacher) == (stored.model, stored.input, stored.teacher)
