"""The per-class score thresholds of `eps-mhc`."""

import math

import numpy as np
import pytest
import torch
from model_harness import ModelHarness


def test_threshold_is_the_mean_of_the_last_50_correct_scores(parts):
    method, rng, class_count = ModelHarness(parts, "eps-mhc").method, np.random.default_rng(0), len(parts.classes)
    histories = [[] for _ in range(class_count + 1)]
    for score_count in (3, 400, 20, 130):
        labels, scores = rng.choice([0, 1, 1, 1, 4, class_count], score_count), rng.random(score_count, np.float32)
        method.record_scores(torch.tensor(labels), torch.tensor(scores))
        for label, score in zip(labels, scores, strict=True):
            histories[label].append(score)
        expected = [np.mean(history[-50:]) if history else math.inf for history in histories[:class_count]]
        assert method.compute_thresholds()[:class_count].tolist() == pytest.approx(expected)
