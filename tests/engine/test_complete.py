"""`complete` with a trained detector, from Python and from the CLI."""

import json

import msgspec
import numpy as np
import pytest
from cli_helpers import get_cli_error, run_cli
from model_harness import ModelHarness
from pycocotools import mask as codec

from labelsets import LabelsetsError, load
from labelsets.data.synthetic import draw_shapes
from labelsets.data.taxonomy import SourceClasses
from labelsets.engine import Detector, complete
from labelsets.engine.data.batch import IGNORE
from labelsets.split import split


@pytest.fixture(scope="module")
def command_result(detector, unseen, tmp_path_factory):
    """A split of `unseen`, the path of the file that the command completed it to, and the summary of each class."""
    directory = tmp_path_factory.mktemp("completed")
    split(unseen, mode="disjoint").save(directory / "split")
    output_path = directory / "completed.json"
    result = run_cli("complete", directory / "split", "--model", detector.directory, "-o", output_path, "--json")
    return load(directory / "split"), output_path, json.loads(result.stdout)


def test_ground_truth_is_preserved_and_withheld_labels_are_recovered(command_result, unseen):
    dataset, output_path, summaries = command_result
    completed, gt_count = load(output_path), len(dataset.objects)
    objects, all_objects = completed.objects, unseen.objects
    assert completed.annotated().all()
    for row in range(gt_count):
        assert objects.records.get_fields(row) == dataset.objects.records.get_fields(row)
    assert objects.model_made.tolist() == [False] * gt_count + [True] * (len(objects) - gt_count)

    rows = np.flatnonzero(objects.model_made & ~objects.crowd)
    assert len(rows) == sum(summary["added"] for summary in summaries.values())
    assert not dataset.annotated()[objects.image[rows], objects.label[rows]].any()
    assert all(completed.field(row, "score") > 0 and completed.segmentation(row) for row in rows)

    is_same_image = completed.images.id[objects.image[rows], None] == unseen.images.id[all_objects.image]
    is_same_class = objects.label[rows, None] == all_objects.label
    iou = codec.iou(objects.box[rows], all_objects.box, [0] * len(all_objects)) * (is_same_image & is_same_class)
    assert (iou.max(1) >= 0.5).mean() >= 0.8  # precision
    assert (iou.max(0) >= 0.5).sum() >= 0.7 * (len(all_objects) - gt_count)  # recall


def test_eval_rejects_model_labels_without_the_flag(command_result, detector):
    arguments = ("eval", command_result[1], "--model", detector.directory)
    assert "model-labeled" in get_cli_error(*arguments)
    assert run_cli(*arguments, "--trust-model-labels").exit_code == 0


def test_low_confidence_detections_become_ignore_regions(detector, parts):
    completion = complete(parts, detector, precision=0.999)  # no lower bound from so few objects reaches it
    ignored_count = completion.data.objects.model_made.sum()
    assert ignored_count == sum(summary["doubtful"] for summary in completion.classes.values()) > 0
    assert (ModelHarness(completion.data, batch_size=16).load_batch().targets.roles == IGNORE).sum() == ignored_count


def test_thresholds_are_calibrated_on_held_out_images(detector, parts, unseen):
    training_subset = draw_shapes(detector.directory.parent / "images", 20, seed=1)
    assert detector.find_training_images(training_subset).all()
    assert not detector.find_training_images(unseen).any()
    summaries = complete(parts, detector, val=unseen).classes
    assert {summary["calibrated_on"] for summary in summaries.values()} == {"--val"}


def test_dataset_model_and_val_may_be_paths(detector, parts, split_directory, unseen, tmp_path):
    val = unseen.select(np.arange(45))
    val.save(tmp_path / "val.json")
    expected = complete(parts, detector, val=val)
    assert "--val" in {summary["calibrated_on"] for summary in expected.classes.values()}
    assert expected.data.objects.model_made.any()

    completion = complete(split_directory, str(detector.directory), val=tmp_path / "val.json")
    assert completion.classes == expected.classes
    assert np.array_equal(completion.data.annotated(), expected.data.annotated())
    for column in ("image", "label", "box", "crowd"):
        assert np.array_equal(getattr(completion.data.objects, column), getattr(expected.data.objects, column))


def test_dataset_keeps_its_class_names_and_gains_only_the_requested_classes(detector, shapes, unseen):
    run = msgspec.structs.replace(detector.run, sources=(SourceClasses("discs", ("disc",), {"disc": "circle"}),))
    detector = Detector(run, detector.models, detector.device_config, detector.directory)
    dataset = shapes.rename_classes(["disc", "square", None, None, None, None])
    completion = complete(dataset, detector)
    assert completion.data.classes == dataset.classes
    assert len(completion.data.objects) == len(dataset.objects)
    assert completion.classes == {}

    completed = complete(dataset, detector, classes=["circle", "Star"], val=unseen).data
    assert completed.classes == ("disc", "square", "star")
    assert completed.annotated().all()
    assert set(completed.objects.label[completed.objects.model_made]) == {2}
    with pytest.raises(LabelsetsError, match=r"has the class 'stat' \(did you mean 'star'"):
        complete(dataset, detector, classes=["stat"])
