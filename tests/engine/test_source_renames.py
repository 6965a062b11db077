"""A run that was trained on a mix file applies each source's renames to that source alone."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from cli_helpers import run_cli
from model_harness import train_tiny_model

from labelsets import load
from labelsets.engine import Detector, complete


@pytest.fixture
def mix_directory(unseen, tmp_path):
    """Two sources that both have the class `blob`: circles in one, and stars in the other, which `mix.yaml` renames."""
    unseen.select(range(30)).rename_classes(["blob", "square", *[None] * 4]).save(tmp_path / "round.json")
    stars = unseen.select(range(30, 60)).rename_classes([None, None, "triangle", "blob", None, None])
    stars.save(tmp_path / "pointed.json")
    (tmp_path / "mix.yaml").write_text("sources: [round.json, {path: pointed.json, rename: {blob: star}}]")
    return tmp_path


@pytest.fixture(params=["sources", "renames"])
def run_directory(request, detector, mix_directory):
    """The weights of `detector`, with the manifest of a run on the mix: per-source names, or one table of renames."""
    train_tiny_model(load(mix_directory / "mix.yaml"), mix_directory / "stub", 1)
    stub = json.loads((mix_directory / "stub/config.json").read_bytes())
    fields = {"renames": {"blob": "star"}} if request.param == "renames" else {"sources": stub["sources"]}
    fields |= {"classes": ["blob", *detector.classes[1:]], "label_sets": stub["label_sets"]}
    manifest_path = shutil.copytree(detector.directory, mix_directory / "run") / "config.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_bytes()) | fields))
    return manifest_path.parent


def test_eval_and_predict_apply_the_renames(run_directory, mix_directory):
    for file_name in ("round.json", "pointed.json"):
        dataset_path, results_path = mix_directory / file_name, mix_directory / f"results-{file_name}"
        scores = json.loads(run_cli("eval", dataset_path, "--model", run_directory, "--json").stdout)["bbox"]
        assert scores["per_class_AP50"]["blob"] > 0.8
        run_cli("predict", run_directory, dataset_path, "-o", results_path)
        results_scores = json.loads(run_cli("eval", dataset_path, "--results", results_path, "--json").stdout)["bbox"]
        assert results_scores["AP50"] == pytest.approx(scores["AP50"], abs=1e-3)


def test_complete_applies_the_renames(run_directory, mix_directory):
    dataset = load(mix_directory / "pointed.json")
    images = replace(dataset.images, annotated=dataset.images.annotated & (np.arange(30) < 20)[:, None])
    partially_labeled = replace(dataset.select(object_rows=dataset.objects.image < 20), images=images)
    objects = complete(partially_labeled, Detector.load(run_directory), precision=0.6).data.objects
    pseudo_labels = objects[objects.model_made & ~objects.crowd & (objects.label == 1)]
    withheld_labels = dataset.objects[(dataset.objects.image >= 20) & (dataset.objects.label == 1)]
    assert len(pseudo_labels)
    assert set(pseudo_labels.image) <= set(withheld_labels.image)


def test_init_applies_the_renames(run_directory, mix_directory):
    dataset = load(mix_directory / "pointed.json")
    initialized = train_tiny_model(dataset, mix_directory / "new", 1, {"optimizer.lr": 1e-9}, init=run_directory)
    assert initialized.evaluate(dataset).bbox.per_class_AP50["blob"] > 0.7
