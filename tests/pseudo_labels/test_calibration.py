"""Estimates of precision and object counts in images that do not annotate a class."""

from dataclasses import replace

import numpy as np
import pytest

from labelsets.pseudo_labels.calibration import CalibrationStats


def test_probabilities_and_precisions_match_analytic_values():
    # In positive images the precision is 1 at a score of 0.8, and 0.5 at 0.4.
    # A negative image has 0.1 false positives at 0.4, so 20 are expected in 200 images.
    stats = CalibrationStats(
        true_positives=np.repeat([0.4, 0.8], [10, 20]),
        false_positives=np.full(10, 0.4),
        negative_image_false_positives=np.full(10, 0.4),
        negative_image_count=100,
    )
    scores = np.repeat([0.8, 0.4], [10, 40])
    expected = np.repeat([1, 0.5 * (40 - 20) / 40], [10, 40])
    assert stats.estimate_probabilities(scores, unannotated_image_count=200) == pytest.approx(expected)
    assert stats.estimate_precisions(scores, 200)[[9, 49]] == pytest.approx([1, (1 - 20 / 50) * 30 / 50])


def test_negative_image_false_positives_scale_with_the_unannotated_image_count():
    stats = CalibrationStats(
        true_positives=np.full(10_000, 0.95),
        false_positives=np.zeros(0),
        negative_image_false_positives=np.array([0.6]),
        negative_image_count=100,
    )
    scores = np.linspace(0.9, 0.5, 100)
    # Of the 100 detections, 10 are expected to be false positives in 1,000 images, and 30 in 3,000.
    assert stats.count_at_precision(0.8, scores, unannotated_image_count=1000) == 100
    assert stats.count_at_precision(0.8, scores, unannotated_image_count=3000) == (scores > 0.6).sum()
    imprecise_stats = replace(stats, false_positives=np.full(5000, 0.95))
    assert imprecise_stats.count_at_precision(0.8, scores, unannotated_image_count=0) == 0


def test_precision_follows_the_score_distribution_of_the_unannotated_images():
    # In annotated images the precision is 1 at a score of 0.9, 0.5 at 0.3, and 0.95 overall.
    stats = CalibrationStats(
        true_positives=np.repeat([0.3, 0.9], [5_000, 90_000]),
        false_positives=np.full(5_000, 0.3),
        negative_image_false_positives=np.zeros(0),
        negative_image_count=0,
    )
    # With n detections at 0.3, the precision (100 + n / 2) / (100 + n) is 0.79 at n = 72.4.
    scores = np.repeat([0.9, 0.3], [100, 400])
    assert stats.count_at_precision(0.79, scores, unannotated_image_count=10) in (171, 172)
