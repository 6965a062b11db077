"""Training in fp16 with loss scaling."""

import logging

import pytest
import torch
import torch.nn.functional as F
from model_harness import ModelHarness, has_same_weights, train_tiny_model

from labelsets import LabelsetsError
from labelsets.engine.methods import METHODS
from labelsets.engine.models import MODELS
from labelsets.engine.runs.directory import CHECKPOINT_FILE, WEIGHTS_FILE, read_tensors
from labelsets.engine.runs.metrics import read_metrics
from labelsets.engine.runtime.device import DeviceConfig
from labelsets.engine.training.trainer import Trainer
from labelsets.weaken import weaken

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")

FP16 = {"precision": "fp16"}


class Interruption(Exception):
    pass


def configure_scaler(monkeypatch, **options):
    def create_scaler(device_config):
        return torch.amp.GradScaler(device_config.device.type, enabled=device_config.precision == "fp16", **options)

    monkeypatch.setattr(DeviceConfig, "create_scaler", create_scaler)


def train_until(stop_step, monkeypatch, dataset, output_directory, step_count, settings):
    """Interrupt a run after its checkpoint at `stop_step`, and return the checkpoint's tensors."""
    train_step = Trainer.train_step

    def train_step_or_interrupt(trainer, batches):
        if trainer.state.step == stop_step:
            raise Interruption
        train_step(trainer, batches)

    with monkeypatch.context() as patch, pytest.raises(Interruption):
        patch.setattr(Trainer, "train_step", train_step_or_interrupt)
        train_tiny_model(dataset, output_directory, step_count, settings | {"checkpoint_minutes": 0}, resume=True)
    return read_tensors(output_directory / CHECKPOINT_FILE)


def create_trainer(dataset, device, output_directory, **overrides):
    """Return a trainer and its first batch."""
    # Without weight decay, an update depends only on the gradient.
    defaults = {"batch_size": 4, "optimizer.name": "sgd", "optimizer.weight_decay": 0}
    harness = ModelHarness(dataset, device=device, **defaults | overrides)
    return Trainer(harness.method, output_directory), harness.load_batch(fixed_shapes=True)


def flatten_parameters(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def read_loss_scales(run_directory):
    return [record["loss_scale"] for record in read_metrics(run_directory) if "loss_scale" in record]


def has_finite_weights(run_directory):
    return all(value.isfinite().all() for value in read_tensors(run_directory / WEIGHTS_FILE).values())


@pytest.mark.parametrize("settings", [{}, {"optimizer.max_gradient_norm": 0.1}, {"accumulate": 2}], ids=str)
def test_an_fp16_step_approximates_an_fp32_step(shapes, settings, device, tmp_path, monkeypatch):
    configure_scaler(monkeypatch, init_scale=1024.0)
    updates = {}
    for precision in ("fp32", "fp16"):
        trainer, batch = create_trainer(
            shapes, device, tmp_path, precision=precision, **settings | {"optimizer.lr": 1.0}
        )
        initial = flatten_parameters(trainer.model)
        trainer.train_step(iter([batch, batch]))
        updates[precision] = flatten_parameters(trainer.model) - initial
    assert (updates["fp16"] - updates["fp32"]).norm() < 0.2 * updates["fp32"].norm()


def test_loss_scaling_preserves_gradients_below_the_range_of_fp16(shapes, device, tmp_path):
    trainer, batch = create_trainer(shapes, device, tmp_path, **FP16)
    weight = trainer.model.box_head.fc2.weight
    inputs = torch.ones(1, weight.shape[1], device=weight.device)
    trainer.loss_module = lambda *_: {"small_loss": 1e-8 * F.linear(inputs, weight).float().sum()}
    trainer.forward_backward(batch)
    trainer.scaler.unscale_(trainer.optimizer)
    torch.testing.assert_close(weight.grad, torch.full_like(weight, 1e-8), rtol=1e-2, atol=0)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_an_overflow_in_the_first_step_affects_no_later_update(shapes, optimizer, device, tmp_path, monkeypatch):
    settings = FP16 | {"optimizer.name": optimizer, "optimizer.max_gradient_norm": 35.0}
    # Uninitialized memory is often zero, which would hide a read of it.
    monkeypatch.setattr(torch, "empty_like", lambda tensor, **options: torch.full_like(tensor, torch.nan, **options))
    configure_scaler(monkeypatch, init_scale=2.0**40, backoff_factor=2.0**-32)
    trainer, batch = create_trainer(shapes, device, tmp_path, **settings)
    initial = flatten_parameters(trainer.model)
    trainer.train_step(iter([batch]))
    assert torch.equal(flatten_parameters(trainer.model), initial)
    trainer.train_step(iter([batch]))

    configure_scaler(monkeypatch, init_scale=2.0**8)
    reference, _ = create_trainer(shapes, device, tmp_path, **settings)
    reference.state.step = 1  # for the same learning rate
    reference.train_step(iter([batch]))
    expected = flatten_parameters(reference.model)
    assert (flatten_parameters(trainer.model) - expected).norm() < 0.05 * (expected - initial).norm()


@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_and_predicts_in_fp16(parts, method, device, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    settings, val_set = FP16 | {"device": device, "batch_size": 8}, parts.select(image_rows=[0])
    train_tiny_model(parts, tmp_path / "run", 3, settings, method=method, masks=True, val=[val_set])
    assert f"on {device} in fp16" in caplog.text
    assert has_finite_weights(tmp_path / "run")


@pytest.mark.parametrize("level", ["boxes", "points"])
def test_semantic_segmentation_trains_in_fp16(shapes, level, device, tmp_path):
    train_tiny_model(weaken(shapes, to=level), tmp_path / "run", 3, FP16 | {"device": device}, task="semantic")
    assert has_finite_weights(tmp_path / "run")


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_an_fp16_run_resumes_exactly(parts, optimizer, device, tmp_path, monkeypatch):
    # The scale both decreases and increases within these steps.
    configure_scaler(monkeypatch, init_scale=2.0**26, backoff_factor=2.0**-16, growth_interval=3)
    settings = FP16 | {"device": device, "optimizer.name": optimizer, "method": "baseline"}
    train_tiny_model(parts, tmp_path / "uninterrupted", 10, settings)
    for stop_step in (1, 6):
        train_until(stop_step, monkeypatch, parts, tmp_path / "resumed", 10, settings)
    train_tiny_model(parts, tmp_path / "resumed", 10, settings, resume=True)
    # The scale has one overflow, and then doubles three times.
    assert read_loss_scales(tmp_path / "resumed") == read_loss_scales(tmp_path / "uninterrupted") == [2.0**13]
    if device == "cpu":  # cuDNN's gradients are not deterministic
        assert has_same_weights(tmp_path / "uninterrupted", tmp_path / "resumed")


@pytest.mark.parametrize(("before", "after"), [("fp32", "fp16"), ("bf16", "fp16"), ("fp16", "fp32")])
def test_a_run_resumes_when_auto_selects_another_precision(parts, before, after, device, tmp_path, monkeypatch):
    settings = {"device": device, "optimizer.name": "sgd", "method": "baseline"}
    monkeypatch.setattr(DeviceConfig, "from_config", lambda _: DeviceConfig(torch.device(device), before, 0))
    checkpoint = train_until(2, monkeypatch, parts, tmp_path / "run", 4, settings)
    assert ("scaler.scale" in checkpoint) == (before == "fp16")
    monkeypatch.setattr(DeviceConfig, "from_config", lambda _: DeviceConfig(torch.device(device), after, 0))
    train_tiny_model(parts, tmp_path / "run", 4, settings, resume=True)
    assert bool(read_loss_scales(tmp_path / "run")) == (after == "fp16")
    assert has_finite_weights(tmp_path / "run")


@pytest.mark.parametrize("source", ["loss", "gradient"])
def test_a_persistent_fp16_overflow_stops_the_run(parts, source, device, tmp_path, monkeypatch):
    configure_scaler(monkeypatch, init_scale=4.0)

    def compute_overflowing_loss(model, *_):
        weight = model.box_head.fc2.weight.half()
        return {"large_loss": (weight * 1e4 * 1e4).sum() if source == "loss" else 1e6 * weight.float().sum()}

    monkeypatch.setattr(MODELS["detection"], "compute_losses", compute_overflowing_loss)
    with pytest.raises(LabelsetsError, match=rf"{source} is not finite.*--set precision=fp32"):
        train_tiny_model(parts, tmp_path / "run", 4, FP16 | {"device": device}, method="baseline")
    assert not (tmp_path / "run" / WEIGHTS_FILE).exists()


@requires_cuda
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_an_fp16_step_does_not_synchronize_with_the_host(shapes, optimizer, tmp_path):
    settings = FP16 | {"optimizer.name": optimizer, "optimizer.max_gradient_norm": 35.0}
    trainer, batch = create_trainer(shapes, "cuda", tmp_path, **settings)
    trainer.train_step(iter([batch]))  # the first step copies constants to the device
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.train_step(iter([batch]))
    finally:
        torch.cuda.set_sync_debug_mode("default")


@requires_cuda
def test_a_cuda_graph_reads_the_current_loss_scale(shapes, tmp_path, monkeypatch):
    configure_scaler(monkeypatch, init_scale=4.0, growth_factor=4.0, growth_interval=1)
    updates = {}
    for cuda_graphs in (False, True):
        trainer, batch = create_trainer(shapes, "cuda", tmp_path, cuda_graphs=cuda_graphs, **FP16)
        initial = flatten_parameters(trainer.model)
        for _ in range(4):
            trainer.train_step(iter([batch]))
        updates[cuda_graphs] = flatten_parameters(trainer.model) - initial
    assert len(trainer.graph_runner.graphs) == 1
    assert (updates[True] - updates[False]).norm() < 0.2 * updates[False].norm()
