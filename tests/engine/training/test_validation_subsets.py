"""Without --val, `train` evaluates on the validation subset of each source that has one."""

import pytest
from cli_helpers import get_cli_error, run_cli
from model_harness import has_same_weights, train_tiny_model

from labelsets import load
from labelsets.convert import convert
from labelsets.engine.runs.metrics import read_metrics
from labelsets.loading.validation_subsets import load_validation_subsets


def list_validation_epochs(run_directory):
    return [record["epoch"] for record in read_metrics(run_directory) if "val" in record]


def export_subsets(shapes, directory, to, has_val=True):
    """Write images 0 to 11 as the training subset, and the last four for validation."""
    train_set, val_set = shapes.select(range(12)), shapes.select(range(12, 16)) if has_val else None
    if to != "coco":
        convert(train_set, to, directory, val=val_set)
        return directory
    train_set.save(directory / "annotations/instances_train.json")
    if has_val:
        val_set.save(directory / "annotations/instances_val.json")
    return directory


@pytest.mark.parametrize("to", ["coco", "voc", "yolo"])
def test_subset_is_found_in_each_format_and_its_absence_is_silent(shapes, to, tmp_path, caplog):
    subset = load_validation_subsets(load(export_subsets(shapes, tmp_path / "both", to)))
    assert [subset.image_path(row).stem for row in range(len(subset))] == [f"0_00{row}" for row in range(12, 16)]
    dataset = load(export_subsets(shapes, tmp_path / "train-only", to, has_val=False))
    caplog.clear()
    assert load_validation_subsets(dataset) is None
    assert not caplog.messages


def test_mix_file_edits_apply_and_a_source_without_a_subset_is_left_out(shapes, unseen, tmp_path):
    export_subsets(shapes, tmp_path / "a", "yolo")
    unseen.rename_classes(["disc", *[None] * 5]).save(tmp_path / "b.json")
    (tmp_path / "mix.yaml").write_text("sources: [{path: a, rename: {star: asterisk}, absent: disc}, b.json]")
    subset = load_validation_subsets(load(tmp_path / "mix.yaml"))
    assert len(subset) == 4 and "asterisk" in subset.classes and "star" not in subset.classes


def test_subsets_are_evaluated_four_times_and_do_not_affect_the_weights(shapes, tmp_path):
    directory = export_subsets(shapes, tmp_path / "data", "yolo")
    train_tiny_model(directory, tmp_path / "default", 30)
    train_tiny_model(directory, tmp_path / "disabled", 30, val=())
    assert list_validation_epochs(tmp_path / "default") == [3, 5, 8, 10]
    assert list_validation_epochs(tmp_path / "disabled") == []
    assert has_same_weights(tmp_path / "default", tmp_path / "disabled")


def test_no_val_option(split_directory, tmp_path):
    arguments = "train", split_directory, "--preset", "demo", "--max-steps", 1, "--no-val", "-o", tmp_path / "run"
    assert "--val contradicts --no-val" in get_cli_error(*arguments, "--val", split_directory)
    assert run_cli(*arguments).exit_code == 0
    assert list_validation_epochs(tmp_path / "run") == []


@pytest.mark.parametrize("path", ["annotations/instances_val.json", "image"])
def test_unusable_subset_is_a_warning(shapes, path, tmp_path, caplog):
    directory = export_subsets(shapes, tmp_path / "data", "coco")
    text = (val_path := directory / "annotations/instances_val.json").read_text()
    val_path.write_text(text.replace("0_0013", "missing") if path == "image" else text[:100])
    train_tiny_model(directory, tmp_path / "run", 1)
    assert "Not validating" in caplog.text
    assert list_validation_epochs(tmp_path / "run") == []
