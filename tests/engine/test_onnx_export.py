"""`export`, checked in OpenVINO with the code that the manual shows."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cli_helpers import get_cli_error, run_cli
from model_harness import train_tiny_model
from PIL import Image

from labelsets import LabelsetsError
from labelsets.engine import export, onnx_export
from labelsets.engine.inference.onnx_graph import resize_bicubic
from labelsets.evaluation import Detections, evaluate
from labelsets.geometry.boxes import xyxy_to_xywh

pytest.importorskip("onnxscript")

[MANUAL_CODE] = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/deploying.md").read_text(), re.S)


def test_mask_rcnn_has_the_ap_of_the_run_at_any_batch_size(detector, unseen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check = json.loads(run_cli("export", detector.directory, "-o", "model.onnx", "--json").stdout)
    assert check["agreement"] > 0.95 and check["compared"] > 20 and check["max_score_difference"] < 1e-3
    shutil.copy(unseen.image_path(0), "photo.png")
    exec(MANUAL_CODE, manual := {})
    assert manual["metadata"]["classes"] == list(detector.classes)

    per_image = [manual["detect_objects"](unseen.image_path(row)) for row in range(len(unseen))]
    boxes, labels, scores = map(np.concatenate, zip(*per_image, strict=True))
    rows = np.arange(len(unseen)).repeat(len(scores) // len(unseen))
    detections = Detections(classes=detector.classes, image=rows, label=labels, box=xyxy_to_xywh(boxes), score=scores)
    actual, expected = evaluate(unseen, detections.select(scores > 0)).bbox.AP, detector.evaluate(unseen).bbox.AP
    assert actual == pytest.approx(expected, abs=0.002)

    batch = manual["run_model"](np.stack([Image.open(unseen.image_path(row)) for row in range(3)]))
    assert batch["scores"] == pytest.approx(np.stack([scores for *_, scores in per_image[:3]]), abs=1e-4)


def test_vit_segmenter_with_padding_reproduces_the_run_unless_the_check_fails(shapes, tmp_path, monkeypatch):
    overrides = {"model.backbone": "test_vit", "input.stretch": False, "input.short_side": 72}
    segmenter = train_tiny_model(shapes, tmp_path / "run", 20, overrides, task="semantic")
    programs, convert_to_onnx = [], onnx_export.convert_to_onnx
    monkeypatch.setattr(
        onnx_export, "convert_to_onnx", lambda graph: programs.append(convert_to_onnx(graph)) or programs[0]
    )
    check = export(segmenter.directory, tmp_path / "model.onnx", samples=shapes.image_path(0).parent)
    assert (check.images, check.compared) == (8, 8 * 128 * 96) and check.agreement > 0.99

    monkeypatch.setattr(
        onnx_export, "convert_to_onnx", lambda graph: graph.models[0].classifier.bias.data[0].add_(99) and programs[0]
    )
    with pytest.raises(LabelsetsError, match="reproduces only"):
        export(segmenter.directory, tmp_path / "wrong.onnx")
    assert not list(tmp_path.glob("*wrong*"))


@pytest.mark.parametrize("size", [(14, 18), (37, 37), (50, 9)])
def test_bicubic_decomposition_equals_torch(size):
    planes = torch.randn(1, 3, 37, 37, generator=torch.Generator().manual_seed(0))
    expected = F.interpolate(planes, size, mode="bicubic", antialias=True)
    torch.testing.assert_close(resize_bicubic(planes, size), expected, atol=1e-4, rtol=0)


def test_existing_output_and_missing_extra_are_errors(detector, tmp_path, monkeypatch):
    (path := tmp_path / "model.onnx").write_text("kept")
    assert "already exists" in get_cli_error("export", detector.directory, "-o", path)
    assert path.read_text() == "kept"
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "'export' extra" in get_cli_error("export", detector.directory, "-o", tmp_path / "other.onnx")
