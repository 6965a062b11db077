"""Semantic runs end to end: training, resuming, evaluation and prediction."""

import json

import numpy as np
import pytest
import torch
from cli_helpers import get_cli_error, run_cli
from model_harness import has_same_weights, train_tiny_model
from PIL import Image

from labelsets import LabelsetsError, load
from labelsets.data.class_map import render_class_map
from labelsets.engine import load_model
from labelsets.engine.runs.metrics import read_metrics
from labelsets.engine.training.trainer import Trainer
from labelsets.merge import merge
from labelsets.weaken import weaken

LOSS_NAMES = ("pixel_loss", "image_loss", "objectness_loss", "self_loss", "projection_loss", "affinity_loss")


class InjectedError(Exception):
    """Interrupts a training run."""


@pytest.fixture(scope="module")
def mixed_levels(shapes):
    """Four images with masks, and three of each weaker supervision level."""
    levels = enumerate(("boxes", "squiggles", "points", "tags"))
    weak_parts = [weaken(shapes.select(np.arange(3) + 4 + 3 * index), level) for index, level in levels]
    return merge(shapes.select(np.arange(4)), *weak_parts)


@pytest.fixture(scope="module")
def segmenter(shapes, tmp_path_factory):
    return train_tiny_model(shapes, tmp_path_factory.mktemp("semantic") / "run", 200, {"epochs": 200}, task="semantic")


def test_eval_command_scores_a_trained_segmenter(segmenter, shapes, tmp_path):
    shapes.save(tmp_path / "shapes.json")
    arguments = ("eval", tmp_path / "shapes.json", "--model", segmenter.directory)
    scores = json.loads(run_cli(*arguments, "--json", "--band", 3).stdout)["semantic"]
    assert scores["mIoU"] > 0.6
    assert scores["bands"]["3"]["interior"] > scores["bands"]["3"]["boundary"]
    refined_scores = json.loads(run_cli(*arguments, "--json", "--crf", "--multi-scale").stdout)["semantic"]
    assert refined_scores["mIoU"] > scores["mIoU"]
    assert "Pixel accuracy" in run_cli(*arguments).stdout


def test_predict_command_writes_palette_images_that_match_the_api_and_ground_truth(segmenter, shapes, tmp_path):
    image_path, output_directory = shapes.image_path(0), tmp_path / "output"
    assert run_cli("predict", segmenter.directory, image_path, "--draw", "-o", output_directory).exit_code == 0
    assert (output_directory / "overlays" / f"{image_path.stem}.jpg").is_file()
    assert json.loads((output_directory / "classes.json").read_text()) == ["background", *shapes.classes]

    label_image = Image.open(output_directory / image_path.name)
    assert label_image.mode == "P"
    assert np.array_equal(label_image, load_model(segmenter.directory).predict(Image.open(image_path)).labels)
    ground_truth = 1 + render_class_map(shapes, 0, shapes.objects.group_by_image(len(shapes))[0])
    assert (np.array(label_image) == ground_truth).mean() > 0.9


def test_run_with_every_level_resumes_exactly(mixed_levels, shapes, tmp_path, monkeypatch, device):
    overrides = {"checkpoint_minutes": 0, "semantic.affinity": 0.5, "device": device}
    train_tiny_model(mixed_levels, tmp_path / "uninterrupted", 10, overrides, task="semantic", val=[shapes])
    records = read_metrics(tmp_path / "uninterrupted")
    [losses] = [record for record in records if "loss" in record]
    assert all(losses[name] > 0 for name in LOSS_NAMES)
    assert any("mIoU" in record.get("val", {}).get("semantic", {}) for record in records)

    train_step = Trainer.train_step

    def raise_at_step_6(trainer, batches):
        if trainer.state.step == 6:
            raise InjectedError
        train_step(trainer, batches)

    with monkeypatch.context() as patch, pytest.raises(InjectedError):
        patch.setattr(Trainer, "train_step", raise_at_step_6)
        train_tiny_model(mixed_levels, tmp_path / "resumed", 10, overrides, task="semantic")
    train_tiny_model(mixed_levels, tmp_path / "resumed", 10, overrides, task="semantic", resume=True)
    assert device != "cpu" or has_same_weights(tmp_path / "uninterrupted", tmp_path / "resumed")


def test_two_ranks_match_one_process_on_every_level(segmenter, mixed_levels, shapes, tmp_path):
    # The reference uses two micro-batches, so that batch norm normalizes the same images together as on two ranks.
    options = {"init": segmenter.directory, "val": [shapes]}
    overrides = {"optimizer.lr": 1e-4, "semantic.affinity": 0.5}
    model = train_tiny_model(mixed_levels, tmp_path / "ranks", 4, overrides, devices=2, **options)
    train_tiny_model(mixed_levels, tmp_path / "process", 4, overrides | {"accumulate": 2}, **options)

    records = read_metrics(tmp_path / "ranks")
    [losses] = [record for record in records if "loss" in record]
    [expected] = [record for record in read_metrics(tmp_path / "process") if "loss" in record]
    for name in LOSS_NAMES:
        assert losses[name] > 0
        assert losses[name] == pytest.approx(expected[name], rel=1e-3), name

    mean_iou = model.evaluate(shapes).mIoU
    assert mean_iou > 0.6
    [logged_scores] = [record["val"]["semantic"] for record in records if "val" in record]
    # Each rank validates with its local running batch norm statistics, and only those of rank 0 are saved.
    assert logged_scores["mIoU"] == pytest.approx(mean_iou, abs=0.02)


def test_init_transfers_classifier_rows_by_class_name(segmenter, shapes, tmp_path):
    shapes.save(tmp_path / "shapes.json")
    (tmp_path / "mix.yaml").write_text("sources: [{path: shapes.json, keep: [star, corner]}]")
    dataset = load(tmp_path / "mix.yaml")
    model = train_tiny_model(dataset, tmp_path / "run", 1, {"optimizer.lr": 1e-9}, init=segmenter.directory)
    expected = segmenter.models[0].classifier.weight[[3, 5, 6]]  # star, corner and the background
    assert torch.allclose(model.models[0].classifier.weight, expected, atol=1e-6)


@pytest.mark.parametrize("level", ["squiggles", "points", "tags"])
def test_detection_rejects_weak_labels_and_names_their_level(shapes, tmp_path, level):
    weaken(shapes, level).save(tmp_path / "weak.json")
    assert f"only {level}" in get_cli_error("train", tmp_path / "weak.json", "--preset", "demo", "-o", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_semantic_training_rejects_a_detection_method(shapes, tmp_path):
    with pytest.raises(LabelsetsError, match="knn is a method for detection"):
        train_tiny_model(shapes, tmp_path / "run", task="semantic", method="knn")


def test_complete_command_rejects_a_semantic_run(segmenter, shapes, tmp_path):
    shapes.save(dataset_path := tmp_path / "shapes.json")
    error = get_cli_error("complete", dataset_path, "--model", segmenter.directory, "-o", tmp_path / "completed.json")
    assert "is a semantic run" in error
