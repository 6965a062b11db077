"""Training and inference with two local ranks."""

import logging
from functools import partial

import numpy as np
import pytest
import torch
from model_harness import ModelHarness, remove_masks, train_tiny_model

from labelsets.engine import Detector
from labelsets.engine.methods import METHODS
from labelsets.engine.runs.metrics import read_metrics
from labelsets.engine.runtime import distributed
from labelsets.engine.training.trainer import Trainer

STATEFUL_METHODS = ("knn", "eps-mhc", "teacher")


def compute_gradient(dataset, method, **overrides):
    """Return the gradient of one batch of four images. Batch norm is frozen, as it is with pretrained weights."""
    harness = ModelHarness(dataset, method, with_masks=True, batch_size=4, **overrides)
    trainer, gradients = Trainer(harness.method, None), []
    harness.model.backbone.eval()
    parameters = [parameter for parameter in harness.model.parameters() if parameter.requires_grad]
    trainer.optimizer.step = lambda: gradients.extend(parameter.grad.flatten() for parameter in parameters)
    trainer.train_step(trainer.iter_micro_batches())
    return torch.cat(gradients)


def compute_method_state(dataset, method):
    """Return the thresholds or the state dict of `method` after its first inference pass and one step."""
    harness = ModelHarness(dataset, method, batch_size=4)
    harness.method.before_step(
        harness.method.round_steps[0] if method == "teacher" else harness.sampler.steps_per_epoch
    )
    trainer = Trainer(harness.method, None)
    trainer.train_step(trainer.iter_micro_batches())
    return harness.method.database.thresholds if method == "knn" else harness.method.state_dict()


def run_rank(parts, detector_directory, output_directory):
    """Compute the results of all tests in one launch, because starting the ranks is slow."""
    results = {method: compute_gradient(parts, method) for method in ("marginal", "mhc")}
    # This dataset has images without objects, and objects without masks.
    sparse_dataset = remove_masks(parts.select(object_rows=parts.objects.image % 3 == 0), [0, 1, 2])
    for method, head in zip(METHODS, ["agnostic", "per-class", "transfer"] * 3, strict=False):
        settings = {"batch_size": 2, "masks.head": head, "checkpoint_minutes": 0}
        options = {"method": method, "masks": True, "val": [parts.select([0, 5, 9])]}
        train_tiny_model(sparse_dataset, output_directory / method, 10, settings, **options)
    results |= {method: compute_method_state(parts, method) for method in STATEFUL_METHODS}
    detector = Detector.load(detector_directory, {"device": "cpu", "workers": 0})
    results["detections"] = detector.detect(parts, masks=False)
    torch.save(results, output_directory / f"rank_{distributed.get_rank()}.pt")


def log_info_and_warning():
    logger = logging.getLogger("labelsets.engine")
    logger.info("info from rank %d", distributed.get_rank())
    logger.warning("warning from rank %d", distributed.get_rank())


@pytest.fixture(scope="module")
def output_directory(detector, parts, tmp_path_factory):
    """The directory in which `run_rank` wrote a run for each method and the results of each rank."""
    directory = tmp_path_factory.mktemp("ranks")
    distributed.launch_ranks(partial(run_rank, parts, detector.directory, directory), 2)
    return directory


@pytest.fixture(scope="module")
def rank_results(output_directory):
    return [torch.load(output_directory / f"rank_{rank}.pt", weights_only=False) for rank in (0, 1)]


@pytest.mark.parametrize("method", ["marginal", "mhc"])
def test_two_ranks_compute_the_single_process_gradient(rank_results, parts, method):
    torch.testing.assert_close(rank_results[0][method], compute_gradient(parts, method), atol=1e-5, rtol=1e-4)


def test_accumulation_computes_the_full_batch_gradient(parts):
    actual, expected = compute_gradient(parts, "mhc", accumulate=2), compute_gradient(parts, "mhc")
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_finishes_when_a_rank_has_no_targets(output_directory, method):
    assert any("val" in record for record in read_metrics(output_directory / method))
    assert Detector.load(output_directory / method).run.settings.method == method


@pytest.mark.parametrize("method", STATEFUL_METHODS)
def test_ranks_have_equal_thresholds_and_pseudo_labels(rank_results, method):
    states = [results[method] for results in rank_results]
    if method == "teacher":  # compare only the detections, because batch norm statistics differ between ranks
        states = [{name: value for name, value in state.items() if name.startswith("look.")} for state in states]
    assert len(states[0])
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_the_parent_logs_info_from_rank_0_and_warnings_from_every_rank(caplog):
    with caplog.at_level(logging.INFO, "labelsets"):
        distributed.launch_ranks(log_info_and_warning, 2)
    assert sorted(caplog.messages) == ["info from rank 0", "warning from rank 0", "warning from rank 1"]


def test_sharded_detection_processes_each_image_once(rank_results, detector, parts):
    expected = Detector.load(detector.directory, {"device": "cpu"}).detect(parts, masks=False)
    for results in rank_results:
        assert results["detections"].image.tolist() == expected.image.tolist()
        assert np.allclose(results["detections"].box, expected.box)
