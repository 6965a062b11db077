"""The cases in which `complete` must leave a class in C⁻."""

import json
import shutil

import numpy as np
from PIL import Image

from labelsets import Dataset
from labelsets.data.synthetic import draw_shapes
from labelsets.engine import Detector, complete


def test_a_class_that_the_model_cannot_detect_stays_unknown(detector, parts, unseen, tmp_path):
    manifest_path = shutil.copytree(detector.directory, tmp_path / "run") / "config.json"
    swapped_classes = ["square", "circle", *detector.classes[2:]]
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_bytes()) | {"classes": swapped_classes}))
    completion = complete(parts, Detector.load(tmp_path / "run"), val=unseen)
    annotated, objects = completion.data.annotated(), completion.data.objects
    assert annotated[:, :2].tolist() == parts.annotated()[:, :2].tolist()
    assert annotated[:, 2:].all()
    assert not (objects.model_made & (objects.label < 2)).any()
    unknown_counts = (~parts.annotated()).sum(0)
    expected = [(False, unknown_counts[0]), (False, unknown_counts[1]), *[(True, 0)] * 4]
    assert [(summary["recall"] > 0.5, summary["unknown"]) for summary in completion.classes.values()] == expected


def test_a_class_without_ground_truth_gets_pseudo_labels_but_stays_incomplete(detector, shapes):
    completion = complete(shapes.rename_classes(["circle", *[None] * 5]), detector, classes=["cross"])
    assert completion.classes["cross"]["added"] > 0
    assert completion.classes["cross"]["recall"] is None
    completed = completion.data
    pseudo_labels = completed.objects[completed.objects.model_made & ~completed.objects.crowd]
    assert not completed.annotated()[:, 1].any()
    assert np.flatnonzero(completed.incomplete()[:, 1]).tolist() == sorted(set(pseudo_labels.image))


def test_a_class_stays_incomplete_in_an_unreadable_image_and_where_it_is_tagged_but_undetected(
    detector, unseen, tmp_path
):
    (tmp_path / "corrupt.png").write_bytes(draw_shapes(tmp_path / "images", 1, seed=5).image_path(0).read_bytes()[:200])
    for file_name in ("tagged.png", "empty.png"):
        Image.new("RGB", (128, 96)).save(tmp_path / file_name)
    dataset = Dataset.from_columns(
        name="a",
        classes=["star"],
        file_name=["corrupt.png", "tagged.png", "empty.png"],
        width=128,
        height=96,
        annotated=[[False]] * 3,
        incomplete=[[True], [True], [False]],
        image_root=tmp_path,
    )
    completed = complete(dataset, detector, val=unseen).data
    assert completed.annotated()[:, 0].tolist() == [False, False, True]
    assert completed.incomplete()[:, 0].tolist() == [True, True, False]
    assert not dataset.annotated().any()
