"""Run directories that cannot be loaded."""

import shutil

import pytest
import torch
from cli_helpers import get_cli_error


@pytest.fixture
def run_directory(detector, tmp_path):
    return shutil.copytree(detector.directory, tmp_path / "run")


def test_a_pickle_is_rejected_as_a_weights_file(run_directory, split_directory):
    torch.save({"a": torch.zeros(1)}, run_directory / "model.safetensors")
    assert "is corrupt" in get_cli_error("eval", split_directory, "--model", run_directory)


def test_a_newer_run_format_is_rejected(run_directory, split_directory):
    (run_directory / "config.json").write_text('{"labelsets_run_format": 2}')
    assert "run format 2" in get_cli_error("eval", split_directory, "--model", run_directory)
