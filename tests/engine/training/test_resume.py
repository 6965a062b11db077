"""Runs that are interrupted by a signal or an error, and resumed."""

import errno
import itertools
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from cli_helpers import run_cli
from model_harness import has_same_weights, train_tiny_model

from labelsets import LabelsetsError
from labelsets.engine.methods import METHODS
from labelsets.engine.runs.directory import CHECKPOINT_FILE, WEIGHTS_FILE, read_tensors
from labelsets.engine.runs.metrics import read_metrics
from labelsets.engine.training.trainer import Trainer

CHECKPOINT_EVERY_STEP = {"checkpoint_minutes": 0}


class InjectedError(Exception):
    pass


def call_after_steps(monkeypatch, step_count, callback):
    """Call `callback` at the start of the training step that follows the next `step_count` steps."""
    train_step, counter = Trainer.train_step, itertools.count()

    def run_patched_step(self, batches):
        if next(counter) == step_count:
            callback()
        train_step(self, batches)

    monkeypatch.setattr(Trainer, "train_step", run_patched_step)


def raise_error(error=InjectedError):
    raise error


@pytest.mark.parametrize("method", METHODS)
def test_a_resumed_run_has_the_weights_of_an_uninterrupted_run(detector, parts, method, tmp_path, monkeypatch):
    # Trained weights give every method state to restore: dropped RoIs, pseudo-labels or score histories.
    options, overrides = {"method": method, "init": detector.directory, "masks": True}, {"optimizer.lr": 1e-4}
    uninterrupted, resumed = tmp_path / "uninterrupted", tmp_path / "resumed"
    train_tiny_model(parts, uninterrupted, 14, overrides, **options)
    for step_count in (0, 6, 4):
        with monkeypatch.context() as patch, pytest.raises(InjectedError):
            call_after_steps(patch, step_count, raise_error)
            train_tiny_model(parts, resumed, 14, overrides | CHECKPOINT_EVERY_STEP, resume=True, **options)
    train_tiny_model(parts, resumed, 14, overrides, resume=True, **options)
    assert has_same_weights(uninterrupted, resumed)
    expected_records = read_metrics(uninterrupted)
    assert [record["step"] for record in read_metrics(resumed)] == [record["step"] for record in expected_records]
    if method == "knn":
        assert sum(record.get("dropped_rois", 0) for record in expected_records) > 0


def test_a_run_resumes_after_sigkill(split_directory, tmp_path):
    overrides = ("--set", "checkpoint_minutes=0", "--set", "device=cpu")
    arguments = ("train", split_directory, "--preset", "demo", "--epochs", 12, *overrides)
    uninterrupted, killed = tmp_path / "uninterrupted", tmp_path / "killed"
    command = [sys.executable, "-m", "labelsets.cli", *map(str, arguments), "-o", killed]
    with subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}) as process:
        while not (killed / CHECKPOINT_FILE).exists() and process.poll() is None:
            time.sleep(0.01)
        time.sleep(0.2)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert run_cli(*arguments, "-o", killed, "--resume").exit_code == 0
    assert run_cli(*arguments, "-o", uninterrupted).exit_code == 0
    assert has_same_weights(killed, uninterrupted)
    assert not list(killed.glob(".partial*"))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_signal_saves_a_checkpoint(parts, signal_number, tmp_path, monkeypatch):
    call_after_steps(monkeypatch, 2, lambda: signal.raise_signal(signal_number))
    with pytest.raises(LabelsetsError, match="stopped at step 3 of 6; add --resume"):
        train_tiny_model(parts, tmp_path / "run")
    assert read_tensors(tmp_path / "run" / CHECKPOINT_FILE)["position.step"] == 3


def test_a_full_disk_preserves_the_previous_checkpoint(parts, tmp_path, monkeypatch):
    error = OSError(errno.ENOSPC, "No space left on device")
    call_after_steps(monkeypatch, 2, lambda: monkeypatch.setattr(os, "fsync", lambda _: raise_error(error)))
    with pytest.raises(LabelsetsError, match="No space left"):
        train_tiny_model(parts, tmp_path / "run", 6, CHECKPOINT_EVERY_STEP)
    assert read_tensors(tmp_path / "run" / CHECKPOINT_FILE)["position.step"] == 2
    assert not list((tmp_path / "run").glob(".partial*"))


def test_the_resume_error_names_the_settings_or_data_that_changed(parts, tmp_path):
    run_directory = tmp_path / "run"
    train_tiny_model(parts, run_directory, 1)
    with pytest.raises(LabelsetsError, match=r"optimizer.lr \(0.004 → 0.5\)"):
        train_tiny_model(parts, run_directory, 1, {"optimizer.lr": 0.5}, resume=True)
    with pytest.raises(LabelsetsError, match=r"changed: the objects$"):
        train_tiny_model(parts.select(object_rows=slice(1, None)), run_directory, 1, resume=True)
    unused_overrides = {"masks.dice": 1, "eps_mhc.history": 9}  # the run has no mask head, and its method is teacher
    train_tiny_model(parts, run_directory, 1, unused_overrides, resume=True)
    with pytest.raises(LabelsetsError, match=r"teacher.cap"):
        train_tiny_model(parts, run_directory, 1, {"teacher.cap": 2}, resume=True)


def test_the_out_of_memory_error_names_the_settings_to_change(parts, tmp_path, monkeypatch):
    call_after_steps(monkeypatch, 0, lambda: raise_error(torch.OutOfMemoryError))
    with pytest.raises(LabelsetsError, match=r"accumulate=2.*batch_size"):
        train_tiny_model(parts, tmp_path / "run")


def test_the_non_finite_loss_error_names_the_images(parts, tmp_path):
    with pytest.raises(LabelsetsError, match=r"not finite at step \d+, on .*0_00\d\d\.png"):
        train_tiny_model(parts, tmp_path / "run", 30, {"optimizer.lr": 1e30})
    assert not (tmp_path / "run" / WEIGHTS_FILE).exists()
