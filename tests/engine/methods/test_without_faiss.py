"""Commands in an installation without faiss."""

import sys
from types import SimpleNamespace

import pytest
from cli_helpers import get_cli_error, run_cli
from model_harness import train_tiny_model


@pytest.mark.parametrize(("platform", "advice"), [("linux", "pip install faiss-cpu"), ("win32", "WSL")])
@pytest.mark.parametrize(
    "arguments", [("train", "--preset", "demo", "--method", "knn"), ("complete", "--tags")], ids=["knn", "tags"]
)
def test_a_command_that_needs_faiss_fails_early(split_directory, arguments, platform, advice, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", None)
    monkeypatch.setattr("labelsets.utils.extras.sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(
        "labelsets.engine.inference.embedding.create_backbone", lambda *_, **__: pytest.fail("loaded a backbone")
    )
    message = get_cli_error(*arguments, split_directory, "-o", tmp_path / "output")
    assert "needs faiss" in message and advice in message and "extra" not in message
    assert not list(tmp_path.iterdir())


def test_other_commands_work_without_faiss(parts, split_directory, tmp_path, monkeypatch):
    train_tiny_model(parts, tmp_path / "knn", 1, method="knn")
    monkeypatch.setitem(sys.modules, "faiss", None)
    for arguments in (
        ["train", split_directory, "--preset", "demo", "--set", "max_steps=2", "-o", tmp_path / "teacher"],
        ["complete", split_directory, "--model", tmp_path / "knn", "-o", tmp_path / "completed.json"],
    ):
        assert run_cli(*arguments).exit_code == 0
