"""BoxSup's candidate masks, and its selection among them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from semantic_cases import collate_shapes, compute_mask_iou

from labelsets.engine.config import SemanticConfig
from labelsets.engine.data.semantic import SemanticDataset
from labelsets.engine.methods.semantic.boxsup import compute_overlap_cost, fill_boxes
from labelsets.engine.methods.semantic.candidates import generate_candidates
from labelsets.weaken import weaken

BACKGROUND = 6


@pytest.mark.parametrize("is_flipped", [False, True])
def test_boxsup_selects_the_candidate_with_the_lowest_model_loss(shapes, is_flipped):
    ground_truth, box_dataset = collate_shapes(shapes, is_flipped).labels, weaken(shapes, "boxes")
    log_p = (4 * F.one_hot(ground_truth, BACKGROUND + 1).permute(0, 3, 1, 2).float()).log_softmax(1)

    def fill_with_candidates(candidates):
        batch = collate_shapes(box_dataset, is_flipped, candidates)
        return fill_boxes(batch, log_p, log_p[:, BACKGROUND], SemanticConfig(best=1))

    candidates, iou, is_object = {}, {}, ground_truth != BACKGROUND
    for method in ("rectangles", "grabcut", "boxsup"):
        candidates[method] = generate_candidates(SemanticDataset(box_dataset, "uniform"), method)
        labels = fill_with_candidates(candidates[method])
        iou[method] = float(((labels == ground_truth) & is_object).sum() / ((labels != BACKGROUND) | is_object).sum())
    assert iou["rectangles"] < 0.7
    assert min(iou["grabcut"], iou["boxsup"]) > 0.8

    # The overlap cost cannot distinguish a correct mask from a full rectangle, so the model's loss must.
    labels = fill_with_candidates(np.concatenate([candidates["rectangles"], candidates["grabcut"]], 1))
    assert compute_mask_iou(labels != BACKGROUND, is_object) > 0.8


def test_overlap_cost_uses_the_bounding_box_of_the_candidate():
    candidates = torch.zeros(1, 1, 1, 8, 8, dtype=torch.uint8)
    candidates[..., 1, 2] = candidates[..., 4, 7] = 1
    assert compute_overlap_cost(candidates).item() == pytest.approx(1 - 4 * 6 / 64)
