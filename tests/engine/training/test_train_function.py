"""`train`: initialization from a run, the output directory, and its errors for data that cannot be trained on."""

import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from cli_helpers import get_cli_error
from model_harness import train_tiny_model

from labelsets import LabelsetsError


def test_init_transfers_the_weights_of_each_class_by_name(detector, shapes, tmp_path):
    order = [5, 4, 3, 2, 1, 0]
    dataset = shapes.relabel([shapes.categories[label] for label in order], order)
    dataset = dataset.rename_classes(["Corner", *dataset.classes[1:-1], "ring"])
    initialized = train_tiny_model(dataset, tmp_path / "run", 1, {"optimizer.lr": 1e-9}, init=detector.directory)
    scores = initialized.evaluate(dataset).bbox.per_class_AP50
    assert min(scores[name] for name in dataset.classes[:-1]) > 0.8


def test_the_output_can_be_an_empty_working_directory(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_tiny_model(shapes, ".", 1)
    assert (tmp_path / "model.safetensors").exists()
    assert not list(tmp_path.glob(".*"))
    shapes.save(tmp_path / "shapes.json")
    assert "already exists" in get_cli_error("train", "shapes.json", "-o", ".")


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
def test_a_script_needs_no_main_guard(split_directory, tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, labelsets, labelsets.engine\n"
        "settings = {'max_steps': 2, 'workers': 1}\n"
        "labelsets.engine.train(labelsets.load(sys.argv[1]), 'run', preset='demo', settings=settings)\n"
    )
    subprocess.run([sys.executable, "script.py", split_directory], cwd=tmp_path, check=True)
    assert (tmp_path / "run" / "model.safetensors").exists()


def test_normalized_box_coordinates_are_rejected(shapes, tmp_path):
    objects = replace(shapes.objects, box=shapes.objects.box / (128, 96, 128, 96))
    with pytest.raises(LabelsetsError, match="fractions of the image's size"):
        train_tiny_model(replace(shapes, objects=objects), tmp_path / "run")


def test_a_warning_names_the_classes_that_have_only_ignore_regions(shapes, tmp_path, caplog):
    objects = replace(shapes.objects, crowd=shapes.objects.label == 3)
    train_tiny_model(replace(shapes, objects=objects), tmp_path / "run", 1)
    assert "only ignore regions (iscrowd, ignore or difficult): star" in caplog.text


def test_a_missing_image_is_rejected_and_a_corrupt_image_is_skipped(shapes, tmp_path, caplog):
    image_root = shutil.copytree(shapes.sources[0].image_root, tmp_path / "images")
    dataset = replace(shapes, sources=(replace(shapes.sources[0], image_root=image_root),))
    (image_root / "0_0003.png").unlink()
    with pytest.raises(LabelsetsError, match=r"1 of 16 images are missing: .*0_0003.png"):
        train_tiny_model(dataset, tmp_path / "run")
    (image_root / "0_0003.png").write_text("not an image")
    train_tiny_model(dataset, tmp_path / "run", 8)
    assert caplog.text.count("0_0003.png") == 1  # one warning in two epochs
