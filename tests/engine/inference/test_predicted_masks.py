"""The accuracy of predicted instance masks."""

from labelsets.engine.data import sampler
from labelsets.evaluation import evaluate


def test_masks_match_unseen_shapes_with_and_without_a_flip(detector, unseen):
    scores = detector.evaluate(unseen).segm
    assert scores.AP50 > 0.85
    # These shapes are asymmetric, so a flipped or rotated mask would not match.
    assert min(scores.per_class_AP50["triangle"], scores.per_class_AP50["corner"]) > 0.7
    view = sampler.TestTimeAugmentation(is_flipped=True)
    detections = detector.create_runner(unseen).detect_objects(detector.models, view)
    assert evaluate(unseen, detections).segm.per_class_AP50["corner"] > 0.7
