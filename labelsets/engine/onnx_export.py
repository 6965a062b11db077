"""`export`: write a run as one ONNX file, and check the file against the run in an independent runtime."""

import json
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from ..data.dataset import Dataset
from ..data.synthetic import draw_shapes
from ..errors import LabelsetsError
from ..predictions import Prediction, Segmentation
from ..utils.extras import require_extra
from ..utils.paths import StrPath, atomic_output
from ..utils.progress import show_status
from .data.detection import DetectionDataset, ensure_image_files
from .data.transforms import SIZE_DIVISOR, Transform, compute_input_sizes
from .inference.detector import Detector
from .inference.inputs import load_inputs
from .inference.load import load_model
from .inference.onnx_graph import InferenceGraph, convert_to_onnx
from .inference.segmenter import Segmenter
from .models.ops.boxes import compute_iou
from .models.ops.mask_paste import paste_masks

SAMPLE_COUNT, DETECTIONS_PER_SAMPLE = 8, 10
MAX_SAMPLE_SIZE = 1024  # pixels; it bounds the memory of comparing class probabilities
MIN_IOU, MAX_SCORE_DIFFERENCE = 0.95, 0.01  # within which two detections agree
MIN_AGREEMENT = 0.9  # rounding can change which of two nearly equal detections NMS keeps

type Outputs = dict[str, np.ndarray]


@dataclass(frozen=True)
class ExportCheck:
    """How the ONNX file's results on the sample images compare with the run's."""

    images: int
    compared: int  # detections, or pixels for a segmenter
    agreement: float | None  # the fraction of those that the file reproduces
    max_score_difference: float | None = None  # among the reproduced detections


def export(run: StrPath, output_path: StrPath, *, samples: Sequence[StrPath] = ()) -> ExportCheck:
    """Write the run directory `run`, or a weights file in one, to `output_path` as ONNX (docs/deploying.md).

    It is checked on some of `samples`, which are as for `predict_files`, or else on synthetic shapes. Raise
    LabelsetsError, and write nothing, if `output_path` exists or the file does not reproduce the run's results.
    """
    with require_extra("export"):
        import onnxscript  # noqa: F401 (torch imports it only after tracing)

        sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type] # importing it sends telemetry
        import openvino
    predictor = load_model(run, {"device": "cpu", "precision": "fp32"})
    with atomic_output(output_path) as temporary_path, tempfile.TemporaryDirectory() as directory:
        samples = [samples] if isinstance(samples, str | Path) else samples
        dataset = load_inputs(samples, predictor.classes, None)[0] if samples else draw_shapes(directory, SAMPLE_COUNT)
        images = _read_samples(dataset)
        with show_status("Exporting"):
            program = convert_to_onnx(graph := InferenceGraph(predictor.models))
        program.model.metadata_props.update(_build_metadata(predictor))
        program.save(temporary_path, external_data=False)
        compiled = openvino.Core().compile_model(
            openvino.Core().read_model(temporary_path.read_bytes()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
        )
        check = _check_outputs(
            predictor, images, lambda x: dict(zip(graph.output_names, compiled(x).values(), strict=True))
        )
        if check.agreement is not None and check.agreement < MIN_AGREEMENT:
            raise LabelsetsError(f"the ONNX model reproduces only {check.agreement:.0%} of the run's results")
    return check


def _read_samples(dataset: Dataset) -> list[Image.Image]:
    rows = np.arange(len(dataset))[:: max(1, len(dataset) // SAMPLE_COUNT)][:SAMPLE_COUNT]
    index = DetectionDataset(ensure_image_files(dataset.select(rows, object_rows=[])))
    images = [index.read_image(row) for row in range(len(index))]
    for image in images:
        image.thumbnail((MAX_SAMPLE_SIZE, MAX_SAMPLE_SIZE))
    return images


def _build_metadata(predictor: Detector | Segmenter) -> dict[str, str]:
    config = predictor.run.settings.input
    values = {
        "task": predictor.task,
        "classes": [*["background"] * isinstance(predictor, Segmenter), *predictor.classes],
        "short_side": config.short_side,
        "max_side": config.max_side,
        "size_multiple": SIZE_DIVISOR if config.stretch else 1,
    }
    return {key: json.dumps(value) for key, value in values.items()}


def _check_outputs(
    predictor: Detector | Segmenter, images: list[Image.Image], run_onnx: Callable[[np.ndarray], Outputs]
) -> ExportCheck:
    results: list[Any] = []
    for image in images:
        original_size = np.array([image.size])
        size = compute_input_sizes(original_size, predictor.run.settings.input)
        transform = Transform.from_sizes(original_size, size, np.zeros(1, bool))
        outputs = run_onnx(np.array(transform.apply_to_image(0, image))[None])
        if isinstance(predictor, Detector):
            outputs["boxes"] = transform.invert_boxes(torch.tensor(outputs["boxes"])).numpy()
            results.append(_compare_detections(predictor.predict(image, min_score=0), predictor.classes, outputs))
        else:
            results.append(_compare_pixels(predictor.predict(image), outputs))
    differences = np.concatenate(results)
    reproduced = differences[differences <= MAX_SCORE_DIFFERENCE]
    agreement = len(reproduced) / len(differences) if len(differences) else None
    maximum = float(reproduced.max()) if isinstance(predictor, Detector) and len(reproduced) else None
    return ExportCheck(len(images), len(differences), agreement, maximum)


def _compare_detections(expected: Prediction, classes: Sequence[str], outputs: Outputs) -> np.ndarray:
    """Return the score difference of each leading detection to the same one in `outputs`, or infinity."""
    from pycocotools import mask as codec

    count, boxes = min(len(expected), DETECTIONS_PER_SAMPLE), torch.tensor(outputs["boxes"][0])
    is_same = compute_iou(torch.tensor(expected.boxes[:count]).float(), boxes).numpy() >= MIN_IOU
    is_same &= np.array(expected.names[:count], str)[:, None] == np.array(classes)[outputs["labels"][0]]
    for row, column in np.argwhere(is_same).tolist() if expected.rles else ():
        mask = paste_masks(torch.tensor(outputs["masks"][0, [column]]), boxes[[column]], np.array(expected.size))[0]
        pair: Any = [mask, (expected.rles or ())[row]]
        is_same[row, column] = codec.area(codec.merge(pair, intersect=True)) >= MIN_IOU * codec.area(codec.merge(pair))
    return np.where(is_same, np.abs(expected.scores[:count, None] - outputs["scores"][0]), np.inf).min(1)


def _compare_pixels(expected: Segmentation, outputs: Outputs) -> np.ndarray:
    """Return 0 for each pixel whose class is the same in `outputs`, and infinity for the others."""
    probabilities = F.interpolate(torch.tensor(outputs["probabilities"]), expected.labels.shape, mode="bilinear")
    labels = probabilities[0].argmax(0).numpy()
    return np.where(labels == expected.labels, 0, np.inf).ravel()
