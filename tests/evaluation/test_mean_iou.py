import numpy as np
import pytest
from PIL import Image

from labelsets import Dataset, LabelsetsError, load
from labelsets.convert import convert
from labelsets.data.synthetic import draw_shapes
from labelsets.data.taxonomy import Taxonomy
from labelsets.evaluation.mean_iou import MeanIouEvaluator
from labelsets.geometry.masks import encode_mask

CLASSES = ["cat", "dog"]
CAT, DOG, BACKGROUND = 0, 1, -1


def make_ground_truth(class_map, annotated=(True, True), **options):
    class_map = np.array(class_map)
    labels = [label for label in (CAT, DOG) if (class_map == label).any()]
    height, width = class_map.shape
    return Dataset.from_columns(
        name="pets",
        classes=CLASSES,
        file_name=["a.png"],
        width=width,
        height=height,
        image=[0] * len(labels),
        label=labels,
        box=[[0, 0, width, height]] * len(labels),
        extra=[{"segmentation": encode_mask(class_map == label)} for label in labels],
        annotated=np.array([annotated]),
        **options,
    )


def evaluate_prediction(ground_truth, prediction, classes=CLASSES, **options):
    evaluator = MeanIouEvaluator(ground_truth, Taxonomy(tuple(classes)), **options)
    return evaluator.compute_scores(evaluator.count_pixels(0, np.array(prediction)))


def test_scores_match_analytic_values():
    scores = evaluate_prediction(
        make_ground_truth([[CAT, CAT, DOG, BACKGROUND, BACKGROUND, BACKGROUND]]),
        [[CAT, DOG, DOG, CAT, BACKGROUND, BACKGROUND]],
    )
    assert scores.per_class == {"cat": 1 / 3, "dog": 1 / 2, "background": 2 / 3}
    assert (scores.mIoU, scores.pixel_accuracy) == pytest.approx((0.5, 4 / 6))


def test_scores_have_a_short_repr():
    scores = evaluate_prediction(make_ground_truth([[CAT, DOG]]), [[CAT, CAT]])
    assert repr(scores) == "<SemanticScores: mIoU 0.250; 1 images>"


def test_a_missing_class_is_an_error_on_an_object_but_not_on_the_background():
    ground_truth = make_ground_truth([[CAT, CAT, BACKGROUND, BACKGROUND]], annotated=(True, False))
    assert evaluate_prediction(ground_truth, [[CAT, CAT, DOG, BACKGROUND]]).mIoU == 1
    assert evaluate_prediction(ground_truth, [[CAT, DOG, BACKGROUND, BACKGROUND]]).per_class == {
        "cat": 0.5,
        "dog": None,
        "background": 1,
    }
    assert evaluate_prediction(ground_truth, [[1, 1, 0, BACKGROUND]], classes=["cow", "Cat"]).mIoU == 1


def test_bands_separate_boundary_from_interior():
    row = [CAT] * 5 + [BACKGROUND] * 5
    scores = evaluate_prediction(make_ground_truth([row]), [[CAT] * 6 + [BACKGROUND] * 4], bands=[2])
    assert scores.bands == {"2": {"boundary": pytest.approx((2 / 3 + 1 / 2) / 2), "interior": 1}}


def test_miou_equals_that_of_a_confusion_matrix_of_voc_class_masks(tmp_path):
    dataset = draw_shapes(tmp_path / "images", 6)
    convert(dataset, "voc", tmp_path / "voc", masks=True)
    for path in (tmp_path / "voc").glob("Segmentation*/*.png"):
        image = Image.open(path)
        image.paste(255, (0, 0, 128, 4))  # void pixels outside every object's box
        image.save(path)
    ground_truth, rng = load(tmp_path / "voc"), np.random.default_rng(0)
    evaluator, counts, confusion = MeanIouEvaluator(ground_truth, dataset.taxonomy), 0, np.zeros((7, 7))
    for row, name in enumerate(ground_truth.images.file_name):
        target = np.array(Image.open(tmp_path / "voc/SegmentationClass" / name), int)
        prediction = np.where(
            (rng.random(target.shape) < 0.1) | (target == 255), rng.integers(7, size=target.shape), target
        )
        np.add.at(confusion, (target[target != 255], prediction[target != 255]), 1)
        counts += evaluator.count_pixels(row, prediction - 1)
    ious = confusion.diagonal() / (confusion.sum(0) + confusion.sum(1) - confusion.diagonal())
    assert evaluator.compute_scores(counts).mIoU == pytest.approx(ious[confusion.sum(1) > 0].mean())


def test_ground_truth_without_masks_is_rejected():
    box_dataset = Dataset.from_columns(
        name="a", classes=["cat"], file_name=["a"], width=4, height=4, image=[0], label=[0], box=[[0, 0, 2, 2]]
    )
    with pytest.raises(LabelsetsError, match="mIoU needs masks"):
        MeanIouEvaluator(box_dataset, Taxonomy(("cat",)))
