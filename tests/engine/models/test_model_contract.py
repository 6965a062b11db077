"""The behavior that training requires of every entry of `MODELS`."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from model_harness import ModelHarness

from labelsets import LabelsetsError
from labelsets.data.detections import align_dataset
from labelsets.data.taxonomy import Taxonomy
from labelsets.engine.models import MODELS
from labelsets.engine.training.optimizer import create_optimizer

VARIANTS = {task: {"task": task} for task in MODELS} | {
    "refiner": {"model.refine_boxes": True},
    "agnostic-masks": {"with_masks": True},
    "per-class-masks": {"with_masks": True, "masks.head": "per-class", "model.class_boxes": True},
    "transfer-masks": {"with_masks": True, "masks.head": "transfer", "model.class_boxes": True},
}

pytestmark = pytest.mark.parametrize("overrides", VARIANTS.values(), ids=VARIANTS)


def perturb_parameters(model, seed):
    """Add noise to `model`. Initial values of zero would block gradients, and make different classes equal."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    return model


def create_harness(dataset, overrides, seed=0):
    harness = ModelHarness(dataset, **overrides)
    perturb_parameters(harness.model, seed)
    return harness


def create_model(config, class_count, seed):
    return perturb_parameters(MODELS[config.task](config, class_count, [range(class_count)], False), seed)


def compute_losses(harness):
    metrics = harness.model.compute_losses(harness.load_batch(), harness.method)
    return {name: value for name, value in metrics.items() if name.endswith("_loss")}


def test_losses_are_finite_and_reach_every_trainable_parameter(shapes, overrides):
    harness = create_harness(shapes, overrides)
    losses = compute_losses(harness)
    assert losses
    for name, loss in losses.items():
        assert loss.shape == () and loss.isfinite() and loss > 0, name
    sum(losses.values()).backward()
    gradients = {name: value.grad for name, value in harness.model.named_parameters() if value.requires_grad}
    assert gradients
    for name, gradient in gradients.items():
        assert gradient is not None and gradient.isfinite().all() and gradient.any(), name


def test_backbone_parameters_are_those_of_the_timm_model_and_have_a_separate_learning_rate(shapes, overrides):
    harness = ModelHarness(shapes, **overrides, **{"optimizer.lr": 1.0, "optimizer.backbone_lr_factor": 0.25})
    names = {parameter: name for name, parameter in harness.model.named_parameters()}
    backbone_names = [names[parameter] for parameter in harness.model.get_backbone_parameters()]
    assert backbone_names == [name for name in names.values() if name.startswith("backbone.body.")]
    assert 0 < len(backbone_names) < len(names)

    groups = create_optimizer(harness.model, harness.config.optimizer).param_groups
    assert {names[parameter]: group["peak_lr"] for group in groups for parameter in group["params"]} == {
        name: 0.25 if name in backbone_names else 1 for parameter, name in names.items() if parameter.requires_grad
    }


def test_a_transfer_to_reordered_classes_preserves_the_losses(shapes, overrides):
    source_labels = np.roll(np.arange(len(shapes.classes)), 1)  # this permutation differs from its inverse
    reordered = align_dataset(shapes, Taxonomy(tuple(shapes.classes[label] for label in source_labels)))
    source, target = create_harness(shapes, overrides), create_harness(reordered, overrides, seed=1)
    expected = compute_losses(source)
    target.model.transfer_weights(source.model, source_labels)
    torch.testing.assert_close(compute_losses(target), expected)


def test_a_transfer_keeps_the_initial_weights_of_new_classes_only(shapes, overrides):
    config = ModelHarness(shapes, **overrides).config
    source, target, restored = create_model(config, 3, 0), create_model(config, 5, 1), create_model(config, 3, 2)
    source_weights, initial_weights = deepcopy(source.state_dict()), deepcopy(target.state_dict())
    source_labels = np.array([2, -1, 0, 1, -1])
    target.transfer_weights(source, source_labels)

    class_specific = [name for name, value in initial_weights.items() if value.shape != source_weights[name].shape]
    assert class_specific
    for name, value in target.state_dict().items():
        if name not in class_specific:
            torch.testing.assert_close(value, source_weights[name], atol=0, rtol=0, msg=name)
            continue
        rows_per_class = (len(value) - len(source_weights[name])) // 2
        is_initial = (value == initial_weights[name]).reshape(len(value) // rows_per_class, -1).all(1)
        assert is_initial.nonzero()[:, 0].tolist() == np.flatnonzero(source_labels < 0).tolist(), name

    restored.transfer_weights(target, np.array([2, 3, 0]))  # the inverse mapping, which removes the new classes
    torch.testing.assert_close(restored.state_dict(), source_weights, atol=0, rtol=0)


def test_a_transfer_from_another_architecture_raises(shapes, overrides):
    source, target = (ModelHarness(shapes, **overrides, **{"model.channels": width}).model for width in (16, 32))
    with pytest.raises(LabelsetsError, match="another architecture"):
        target.transfer_weights(source, np.arange(len(shapes.classes)))
