"""Steps that are replayed as CUDA graphs, with eager steps as the reference."""

import pytest
import torch
from model_harness import ModelHarness, train_tiny_model

from labelsets.engine.runs.directory import WEIGHTS_FILE, read_tensors
from labelsets.engine.runtime.cuda_graphs import CudaGraphRunner, cache_constant
from labelsets.weaken import weaken

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")

# The optimizer is SGD, because Adam would amplify the rounding error of a tiny gradient to a full-size update.
SETTINGS = {"device": "cuda", "precision": "fp32", "optimizer.name": "sgd", "input.scales": [0.7, 1.0]}


def assert_graphs_match_eager_training(dataset, directory, monkeypatch, settings=(), **options):
    replays, replay_graph = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay_graph(graph)))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def train_weights(run_name, step_count, cuda_graphs):
        overrides = SETTINGS | dict(settings) | {"cuda_graphs": cuda_graphs}
        train_tiny_model(dataset, directory / run_name, step_count, overrides, **options)
        tensors = read_tensors(directory / run_name / WEIGHTS_FILE)
        return torch.cat([value.flatten() for name, value in sorted(tensors.items()) if name.endswith("weight")])

    initial, expected = train_weights("initial", 1, False), train_weights("eager", 12, False)
    assert not replays
    assert (train_weights("graphs", 12, True) - expected).norm() < 0.05 * (expected - initial).norm()
    assert len(replays) >= 4


@pytest.mark.parametrize("method", ["baseline", "mhc", "eps-mhc", "teacher"])
def test_graphs_match_eager_detection_training(parts, detector, method, tmp_path, monkeypatch):
    assert_graphs_match_eager_training(parts, tmp_path, monkeypatch, method=method, masks=True, init=detector.directory)


def test_graphs_match_eager_gradient_accumulation(parts, detector, tmp_path, monkeypatch):
    options = {"method": "marginal", "init": detector.directory}
    assert_graphs_match_eager_training(parts, tmp_path, monkeypatch, {"accumulate": 2}, **options)


@pytest.mark.parametrize("level", ["boxes", "points"])
def test_graphs_match_eager_semantic_training(shapes, level, tmp_path, monkeypatch):
    assert_graphs_match_eager_training(weaken(shapes, to=level), tmp_path, monkeypatch, task="semantic")


def test_a_graph_retains_its_constants_after_cache_eviction(shapes):
    @cache_constant
    def get_constant(value):
        return torch.tensor([float(value)], device="cuda")

    batch = ModelHarness(shapes, device="cuda").load_batch()
    graph_runner = CudaGraphRunner(lambda batch: {"sum": batch.rows + get_constant(7)})
    graph_runner(batch)
    for value in range(100, 300):  # more entries than the cache keeps
        get_constant(value)
    assert graph_runner(batch)["sum"].tolist() == (batch.rows + 7).tolist()
