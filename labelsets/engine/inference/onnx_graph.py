"""A run's models as one ONNX graph, for any batch size and image size."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.detection import PADDING_COLOR
from ..data.transforms import SIZE_DIVISOR
from ..models.base import DetectionModel, Model, merge_detections
from ..models.ops.export import exportable

OPSET_VERSION = 18


class InferenceGraph(nn.Module):
    """Maps uint8 RGB images [B, H, W, 3], which are resized and not padded, to the tensors of `output_names`."""

    def __init__(self, models: Sequence[Model]) -> None:
        super().__init__()
        self.models: Any = nn.ModuleList(models)
        self.output_names = ["labels", "probabilities"]
        if isinstance(models[0], DetectionModel):
            self.output_names = ["boxes", "labels", "scores", *["masks"] * models[0].has_mask_head]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        batch_size, height, width, _ = images.shape
        bottom, right = (
            (length + SIZE_DIVISOR - 1) // SIZE_DIVISOR * SIZE_DIVISOR - length for length in (height, width)
        )
        color = torch.tensor(PADDING_COLOR, dtype=torch.float32)
        padded = F.pad(images - color, (0, 0, 0, right, 0, bottom)) + color
        if not isinstance(self.models[0], DetectionModel):
            probabilities = self.models[0](padded).softmax(1).roll(1, 1)  # the background becomes class 0
            probabilities = F.interpolate(probabilities, padded.shape[1:3], mode="bilinear")[:, :, :height, :width]
            return probabilities.argmax(1), probabilities
        sizes = torch.stack([torch.full((batch_size,), length, dtype=torch.float32) for length in (width, height)], 1)
        per_model = [model.predict(model.extract_features(padded), sizes, model.config) for model in self.models]
        return tuple(merge_detections(per_model, self.models[0].config.max_detections).list_tensors())


def convert_to_onnx(graph: InferenceGraph) -> Any:
    """Return the `torch.onnx.ONNXProgram` of `graph`."""
    example = (torch.zeros(2, 215, 301, 3, dtype=torch.uint8),)  # no two sizes are related, so each stays symbolic
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with torch.no_grad(), exportable(), warnings.catch_warnings(action="ignore"):
        axes = dict.fromkeys(range(3), torch.export.Dim.DYNAMIC)
        program = torch.export.export(graph.eval(), example, dynamic_shapes=(axes,))
        decompositions = {torch.ops.aten._upsample_bicubic2d_aa.vec: resize_bicubic}
        return torch.onnx.export(
            program.run_decompositions(decompositions),
            dynamic_shapes=(dict(enumerate(("batch", "height", "width"))),),
            input_names=["images"],
            output_names=graph.output_names,
            opset_version=OPSET_VERSION,
            verbose=False,
        )


def resize_bicubic(planes: Tensor, size: Sequence[int], *_: Any) -> Tensor:
    """Resize `planes` [..., H, W] as antialiased bicubic interpolation does, which few runtimes implement.

    A ViT resizes its position embedding in this way.
    """

    def compute_weights(old_length: int, new_length: int) -> Tensor:
        scale = old_length / torch.full((1,), new_length, dtype=torch.float32)
        centers = (torch.arange(new_length)[:, None] + 0.5) * scale
        x = ((torch.arange(old_length) + 0.5 - centers) / scale.clamp(min=1)).abs().clamp(max=2)
        weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)  # Keys' kernel
        return weights / weights.sum(1, keepdim=True)

    return compute_weights(planes.shape[-2], size[0]) @ planes @ compute_weights(planes.shape[-1], size[1]).T
