"""The input size that `train` chooses from the boxes, and the estimated training time."""

import logging
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from cli_helpers import run_cli
from model_harness import train_tiny_model

from labelsets import Dataset
from labelsets.engine import load_model
from labelsets.engine.data.sampler import BatchSampler
from labelsets.engine.models.backbones.feature_cache import CacheUsage
from labelsets.engine.runs.resolution import resolve_config
from labelsets.engine.training import time_estimate
from labelsets.engine.training.input_size import ObjectSizes, choose_views


def make_dataset(box_sides, image_size=(1280, 960), labels=None):
    """Return one image with a square object for each of `box_sides`."""
    return Dataset.from_columns(
        name="squares",
        classes=["a", "b"],
        file_name=["0.png"],
        width=image_size[0],
        height=image_size[1],
        image=[0] * len(box_sides),
        label=labels or [0] * len(box_sides),
        box=[[0, 0, side, side] for side in box_sides],
    )


def choose_size(dataset, preset="cpu", **overrides):
    config = ObjectSizes(dataset, resolve_config(preset, overrides)).choose_input_size()
    return config.short_side, config.max_side


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        (make_dataset([200] * 10), (224, 320)),
        (make_dataset([200] * 19 + [5]), (224, 320)),  # a few small objects do not count
        (make_dataset([200] * 19 + [60], labels=[0] * 19 + [1]), (512, 512)),  # unless they are a class
        (make_dataset([60] * 10), (512, 512)),  # 60 · 512 / 1280 = 24
        (make_dataset([5] * 10), (768, 768)),  # the pixel limit
        (make_dataset([5] * 10, (1280, 320)), (1344, 1344)),  # which a wide image reaches later
        (make_dataset([5] * 10, (200, 150)), (384, 384)),  # at most twice the original size
    ],
)
def test_size_grows_until_nine_tenths_of_the_objects_span_three_cells(dataset, expected):
    assert choose_size(dataset) == expected


def test_explicit_size_and_the_thesis_preset_are_not_adapted():
    dataset = make_dataset([2] * 10)
    assert choose_size(dataset, **{"input.short_side": 112}) == (112, 160)
    assert choose_size(dataset, "thesis") == (800, 1333)


@pytest.mark.parametrize(
    ("image_count", "overrides", "view_count"),
    [(400, {}, 6), (1200, {}, 2), (1300, {}, 1), (9, {"input.flip": False}, 1)],
)
def test_small_dataset_gets_flips_and_scales_unless_they_are_set(image_count, overrides, view_count):
    """Each input has 288 × 224 pixels, and the preset allows 160 megapixels."""
    dataset = Dataset.from_columns(name="a", classes=["a"], file_name=["0.png"] * image_count, width=640, height=480)
    config = choose_views(dataset, resolve_config("cpu", overrides).input)
    assert (1 + config.flip) * len(config.scales) == view_count


def test_message_has_the_fraction_of_small_objects_and_advises_if_it_is_high():
    config = resolve_config("cpu", {})
    message = ObjectSizes(make_dataset([200, 200, 200, 20, 20]), config).describe()
    assert "Image size 288: 40% of the objects are under 24 pixels" in message and "--image-size" in message
    assert "--image-size" not in ObjectSizes(make_dataset([200]), config).describe()


def test_chosen_size_is_stored_and_the_run_resumes_with_it(shapes, tmp_path):
    small = replace(shapes, objects=replace(shapes.objects, box=shapes.objects.box * [1, 1, 0.6, 0.6]))
    for _ in range(2):
        detector = train_tiny_model(small, tmp_path / "run", 1, {"input.adaptive_pixels": 192 * 160}, resume=True)
        assert detector.run.settings.input.max_side == 192


def test_image_size_option_sets_the_longer_edge(split_directory, tmp_path):
    arguments = "--preset", "demo", "--max-steps", 1, "--image-size", 160, "--no-val"
    assert "Image size 160" in run_cli("train", split_directory, *arguments, "-o", tmp_path / "run").stderr
    assert load_model(tmp_path / "run").run.settings.input.max_side == 160


@pytest.mark.parametrize(("cache_bytes", "expected"), [(0, "2.2 h"), (10**9, "41 min"), (50_000, "87 min")])
def test_estimate_counts_cached_features_once(cache_bytes, expected, monkeypatch, caplog):
    """Four epochs of 1,000 steps take 0.16 s per step, and 1.84 s more where features are computed."""
    clock, usage = SimpleNamespace(seconds=0), CacheUsage(cache_bytes)
    monkeypatch.setattr(time_estimate.time, "perf_counter", lambda: clock.seconds)
    sampler = BatchSampler(np.arange(8000), np.ones((8000, 2)), resolve_config("cpu", {"epochs": 4}))
    estimator = time_estimate.TimeEstimator(sampler, usage, 0)
    with caplog.at_level(logging.INFO, "labelsets"):
        for step in range(1, 30):
            clock.seconds, usage.miss_seconds = clock.seconds + 2, usage.miss_seconds + 1.84
            usage.byte_count += 100
            estimator.update(step)
    assert caplog.messages == [f"Estimated training time: {expected}, without validation"]
