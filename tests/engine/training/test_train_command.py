"""`labelsets train`: its outputs, and its errors for invalid arguments."""

import json
import subprocess
import sys

import pytest
from cli_helpers import get_cli_error, run_cli

from labelsets.engine.runs.metrics import read_metrics

DEMO_OPTIONS = ("--preset", "demo", "--set", "workers=0")


def test_train_logs_the_validation_scores_that_eval_reproduces(detector, split_directory, tmp_path):
    run_directory = tmp_path / "a run"
    # Twenty steps from random weights would end at an AP of 0, which any two models would agree on.
    options = ("--preset", "demo", "--epochs", 10, "--init", detector.directory, "--val", split_directory)
    assert run_cli("train", split_directory, *options, "-o", run_directory).stdout == f"{run_directory}\n"
    records = read_metrics(run_directory)
    assert [record["step"] for record in records if {"loss", "images_per_second"} <= set(record)] == [10, 20]
    assert "precision" in next(record["teacher"] for record in records if "teacher" in record)
    assert any((run_directory / "tensorboard").iterdir())
    assert json.loads((run_directory / "config.json").read_text())["settings"]["method"] == "teacher"

    logged_aps = [record["val"]["bbox"]["AP"] for record in records if "val" in record]
    assert len(logged_aps) == 10
    assert max(logged_aps) > max(0.5, min(logged_aps) + 0.05)
    for file_name, expected_ap in (("best.safetensors", max(logged_aps)), ("model.safetensors", logged_aps[-1])):
        result = run_cli("eval", split_directory, "--model", run_directory / file_name, "--json")
        scores = json.loads(result.stdout)["bbox"]
        assert list(scores["per_label_set"]) == ["part_0", "part_1", "part_2"]
        assert scores["AP"] == pytest.approx(expected_ap)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--method", "nope"], "there is no method 'nope'"),
        (["--preset", "nope"], "there is no preset 'nope'"),
        (["--set", "lr=1"], "did you mean optimizer.lr"),
        (["--set", "batch_size=0"], "batch_size"),
        (["--set", "batch_size"], "expected KEY=VALUE"),
        (["--set", "accumulate=3"], "must be a multiple"),
        (["--set", "model.backbone=nope"], "no backbone named 'nope'"),
        (["--set", "model.weights=nope.safetensors"], "no such weights file"),
        (["--config", "nope.yaml"], "nope.yaml"),
        (["--init", "nope"], "nope is not a run"),
        (["--val", "nope.json"], "no such file"),
    ],
)
def test_an_invalid_argument_gives_one_error_and_no_output(split_directory, arguments, message, tmp_path):
    assert message in get_cli_error("train", split_directory, *DEMO_OPTIONS, *arguments, "-o", tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_failed_weights_download_gives_one_error_and_no_output(split_directory, tmp_path, monkeypatch):
    def fail_download(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", fail_download)
    error = get_cli_error("train", split_directory, "--preset", "cpu", "-o", tmp_path / "run")
    assert "cannot download the weights" in error
    assert not list(tmp_path.iterdir())


def test_the_error_without_torch_names_the_extra_to_install(split_directory, tmp_path):
    program = "import sys; sys.modules['torch'] = None; from labelsets.cli import main; main()"
    command = [sys.executable, "-c", program, "train", split_directory, "-o", tmp_path / "run"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert '".[train]"' in result.stderr


@pytest.mark.parametrize("options", [[], ["--resume"]])
def test_an_existing_output_directory_is_not_modified(split_directory, options, tmp_path):
    (tmp_path / "existing.txt").write_text("content")
    assert "already exists" in get_cli_error("train", split_directory, *DEMO_OPTIONS, "-o", tmp_path, *options)
    assert [path.name for path in tmp_path.iterdir()] == ["existing.txt"]
