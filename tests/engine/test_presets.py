"""The presets, and the overrides that are applied to them."""

import pytest
from torch import nn
from torchvision.models.detection import FasterRCNN

from labelsets.engine import train
from labelsets.engine.runs.metrics import read_metrics
from labelsets.engine.runs.resolution import resolve_config


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"input.short_side": 512}, (512, 730)),
        ({"input": {"short_side": 128}}, (128, 182)),
        ({"input.short_side": 512, "input.max_side": 600}, (512, 600)),
        ({"input.short_side": 8000}, (8000, 8192)),
    ],
)
def test_max_side_scales_with_short_side_unless_it_is_set(overrides, expected):
    input_config = resolve_config("fast", overrides).input
    assert (input_config.short_side, input_config.max_side) == expected


def test_the_thesis_preset_has_the_hyperparameters_of_torchvision_faster_rcnn():
    backbone = nn.Identity()
    backbone.out_channels = 1
    reference, config = FasterRCNN(backbone, num_classes=2), resolve_config("thesis", {})
    transform, rpn, roi_heads, model = reference.transform, reference.rpn, reference.roi_heads, config.model
    assert (config.input.short_side, config.input.max_side) == (*transform.min_size, transform.max_size)
    assert model.sampled_anchors == rpn.fg_bg_sampler.batch_size_per_image
    assert model.train_proposals == reference.train().rpn.post_nms_top_n()
    assert model.test_proposals == reference.eval().rpn.post_nms_top_n()
    assert model.sampled_rois == roi_heads.fg_bg_sampler.batch_size_per_image
    assert model.positive_share == roi_heads.fg_bg_sampler.positive_fraction
    assert (model.min_score, model.max_detections) == (roi_heads.score_thresh, roi_heads.detections_per_img)


def test_a_run_with_the_thesis_preset_follows_the_thesis_schedule(shapes, tmp_path):
    """Six epochs at batch size 1, with the learning rate divided by 10 after the fourth and after the fifth."""
    model = {"backbone": "test_resnet", "weights": "random", "channels": 8, "hidden": 8, "sampled_rois": 8}
    overrides = {"model": model, "input.short_side": 64, "workers": 0, "device": "cpu"}
    # With ten images, each log record is the last step of an epoch.
    train(shapes.select(range(10)), tmp_path / "run", preset="thesis", method="baseline", settings=overrides)
    learning_rates = {record["step"]: record["lr"] for record in read_metrics(tmp_path / "run") if "lr" in record}
    warmup_lr = 0.0021 * 10 / 16  # the warmup is limited to a quarter of the run, so it peaks at step 16
    expected = {10: warmup_lr, 20: 0.0021, 30: 0.0021, 40: 0.0021, 50: 0.00021, 60: 0.000021}
    assert learning_rates == pytest.approx(expected)
