"""The pseudo-labels that `teacher` selects, and the weight of each object in the losses."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from model_harness import ModelHarness, has_same_weights, train_tiny_model

from labelsets.engine.models.base import Assignment
from labelsets.engine.runs.metrics import read_metrics
from labelsets.evaluation import Detections


def run_selection(dataset, image_rows, labels, boxes, **overrides):
    """Select pseudo-labels from detections of the ground truth and of `boxes`, all with a score of 0.9.

    Return the harness and the `Selection`.
    """
    harness, objects = ModelHarness(dataset, "teacher", **overrides), dataset.objects
    detections = Detections(
        classes=dataset.classes,
        image=np.array([*objects.image, *image_rows]),
        label=np.array([*objects.label, *labels]),
        box=np.array([*objects.box, *boxes], float),
        score=np.full(len(objects) + len(boxes), 0.9),
    )
    harness.method.passes = [detections]
    return harness, harness.method.update_pseudo_labels()


def load_image_batch(harness, image_row, is_flipped=False):
    """Return a batch of one image, without pseudo-labels."""
    spec = next(harness.sampler.iter_specs()).get_micro_batch(0, harness.config.batch_size)
    return harness.collator[replace(spec, rows=np.array([image_row]), is_flipped=np.array([is_flipped]))]


def create_constant_model(dataset):
    """Return a batch of one image, and a function for the losses on it of a model with constant predictions."""
    harness = ModelHarness(dataset, "teacher", batch_size=1, teacher={"background_weight": 0})
    model, batch = harness.model, harness.load_batch()
    for layer in (model.box_head.classifier, model.rpn.predictor):
        torch.nn.init.zeros_(layer.weight)
    model.box_head.classifier.bias.data[-1] = math.log(4)  # the background has 0.4, and each of six classes 0.1
    model.rpn.predictor.bias.data[::5] = math.log(4)  # the objectness is 0.8

    def compute_losses(weight, is_ground_truth=True):
        batch.targets.weights[:], batch.targets.is_ground_truth[:] = weight, is_ground_truth
        return {name: loss.item() for name, loss in model.compute_losses(batch, harness.method).items()}

    return batch, compute_losses


def test_teacher_equals_baseline_on_a_fully_labeled_dataset(shapes, tmp_path):
    for method in ("teacher", "baseline"):
        train_tiny_model(shapes, tmp_path / method, 12, method=method)
    assert has_same_weights(tmp_path / "teacher", tmp_path / "baseline")
    assert not any("teacher" in record for record in read_metrics(tmp_path / "teacher"))


def test_withheld_labels_affect_the_log_but_not_the_weights(detector, parts, shapes, tmp_path):
    for name, withheld_labels in (("with", shapes), ("without", None)):
        options = {"init": detector.directory, "withheld_labels": withheld_labels}
        train_tiny_model(parts, tmp_path / name, 12, {"optimizer.lr": 1e-4}, **options)
    assert has_same_weights(tmp_path / "with", tmp_path / "without")
    last_round = [record["teacher"] for record in read_metrics(tmp_path / "with") if "teacher" in record][-1]
    assert last_round["added"] == sum(last_round["by_class"].values()) > 10
    assert last_round["precision"] > 0.9
    assert last_round["recall"] > 0.5


def test_pseudo_labels_follow_the_transform_and_exclude_labeled_objects(parts):
    missing_label, labeled_box = int(np.argmin(parts.annotated([0])[0])), parts.objects.box[parts.objects.image == 0][0]
    harness, *_ = run_selection(parts, [0, 0], [missing_label] * 2, [[1, 2, 5, 6], labeled_box])
    batch = load_image_batch(harness, 0, is_flipped=True)
    gt_count = batch.targets.roles.shape[1]
    pseudo_targets = harness.method.update_targets(batch).targets.map(lambda column: column[0, gt_count:])
    assert (pseudo_targets.labels.tolist(), pseudo_targets.weights.tolist()) == ([missing_label], [1])
    assert pseudo_targets.boxes[0].tolist() == pytest.approx([128 - 6, 2, 128 - 1, 8])


def test_class_is_capped_at_its_instance_rate_in_annotated_images(parts):
    is_annotated = parts.annotated()[:, 0]
    image_rows = np.flatnonzero(~is_annotated).repeat(20)
    boxes = [[6 * (index % 20), 0, 4, 4] for index in range(len(image_rows))]
    _, selection = run_selection(parts, image_rows, [0] * len(boxes), boxes)
    assert selection.is_capped.tolist() == [True] + [False] * 5
    instance_rate = (parts.objects.label == 0).sum() / is_annotated.sum()
    assert 0 < len(selection.pseudo_labels) <= instance_rate * (~is_annotated).sum()


def test_class_is_background_only_in_the_label_sets_where_it_is_not_found(parts):
    image_row = int(np.flatnonzero(~parts.annotated()[:, 0])[0])
    label_sets, counts = parts.images.label_set, np.bincount(parts.objects.label)
    harness, selection = run_selection(parts, [image_row], [0], [[1, 2, 5, 6]])
    for row in range(len(parts)):
        is_annotated = parts.annotated([row])[0]
        expected_counts = counts * np.sum(label_sets == label_sets[row]) / parts.annotated().sum(0)
        expected = is_annotated | (expected_counts >= 3)
        expected[0] &= is_annotated[0] or label_sets[row] != label_sets[image_row]
        assert harness.method.update_targets(load_image_batch(harness, row)).annotated[0].tolist() == expected.tolist()
    assert selection.is_absent.sum() > 3


def test_class_that_the_teacher_has_not_learned_is_never_absent(parts):
    harness, _ = run_selection(parts, [0], [0], [[1, 2, 5, 6]])
    harness.method.passes = [replace(detections, score=detections.score / 10) for detections in harness.method.passes]
    assert not harness.method.update_pseudo_labels().is_absent.any()


@pytest.mark.parametrize("background_weight", [0, 0.5])
def test_background_weight_rises_as_a_sample_resembles_a_missing_class_less(parts, background_weight):
    harness = ModelHarness(parts, "teacher", batch_size=1, teacher={"background_weight": background_weight})
    batch, missing_probabilities = harness.load_batch(), torch.tensor([0.3, 0.7, 0.1, 0.5])
    probabilities = torch.full((1, 4, 7), 1e-12)
    probabilities[0, :, batch.annotated[0].int().argmin()] = missing_probabilities
    probabilities[0, :, batch.annotated[0].int().argmax()], probabilities[0, :, -1] = 0.2, 0.8 - missing_probabilities
    indices = torch.zeros(1, 4, dtype=torch.long)
    assignment = Assignment(labels=indices + 6, target_indices=indices, is_positive=indices > 0, is_valid=indices == 0)
    weights = background_weight * torch.tensor([2 / 4, 0, 3 / 4, 1 / 4]) ** 2
    expected = -weights * (0.8 - missing_probabilities).log() - (1 - weights) * math.log(0.8)
    torch.testing.assert_close(harness.method.compute_class_loss(batch, assignment, probabilities.log())[0], expected)


def test_uncertain_pseudo_label_interpolates_between_its_class_and_an_unlabeled_region(parts):
    batch, compute_losses = create_constant_model(parts)
    unlabeled_loss = -math.log(0.4 + 0.1 * (~batch.annotated).sum().item())
    positive_fraction = (compute_losses(1, False)["class_loss"] - unlabeled_loss) / (-math.log(0.1) - unlabeled_loss)
    assert 0.01 < positive_fraction <= 0.25
    expected = unlabeled_loss + 0.25 * positive_fraction * (-math.log(0.1) - unlabeled_loss)
    assert compute_losses(0.25, False)["class_loss"] == pytest.approx(expected, rel=1e-4)


def test_boxes_of_pseudo_labels_are_not_regressed(parts):
    _, compute_losses = create_constant_model(parts)
    for name in ("box_loss", "rpn_box_loss"):
        assert compute_losses(1)[name] > 0 == compute_losses(1, False)[name]
