"""`complete_dataset` on a dataset that has no class to fill."""

import numpy as np
from coco_cases import make_document, write_document

from labelsets import load
from labelsets.evaluation import Detections
from labelsets.pseudo_labels.completion import complete_dataset, select_classes


def test_fully_labeled_dataset_is_unchanged(tmp_path):
    document = make_document(labelsets_format=1, label_sets=[{"name": "pets", "classes": ["dog", "cat"]}])
    for image in document["images"]:
        image["label_set"] = "pets"
    dataset = load(write_document(tmp_path / "pets.json", document))
    zeros, box = np.zeros(1, int), np.array([[30.0, 30, 8, 8]])
    detections = Detections(classes=dataset.classes, image=zeros, label=zeros, box=box, score=np.ones(1))

    completion = complete_dataset(*select_classes(dataset, detections.taxonomy), detections)
    assert completion.classes == {}
    assert completion.data.label_sets == dataset.label_sets
    dataset.save(tmp_path / "expected.json")
    completion.data.save(tmp_path / "completed.json")
    assert (tmp_path / "completed.json").read_bytes() == (tmp_path / "expected.json").read_bytes()
