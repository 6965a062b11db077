"""The Python API of `Dataset`, its tables and `Detections`."""

from dataclasses import replace

import numpy as np
import pytest
from coco_cases import get_annotated_classes, make_document, save_and_parse, summarize_dataset, write_document

from labelsets import Dataset, LabelsetsError, load
from labelsets.data.dataset import as_dataset
from labelsets.data.detections import Detections
from labelsets.split import split


@pytest.fixture
def coco_path(tmp_path):
    objects = [("a.png", "cat"), ("a.png", "dog"), ("b.png", "dog")]
    return write_document(tmp_path / "pets.json", make_document(objects=objects))


def test_len_counts_images(coco_path):
    dataset = load(coco_path)
    assert (len(dataset), len(dataset.images), len(dataset.objects), len(dataset.select([]))) == (2, 2, 3, 0)


def test_dataset_repr_has_counts_and_label_sets(coco_path):
    assert repr(load(coco_path)) == "<Dataset: 2 images, 3 objects, 2 classes; pets>"


def test_dataset_repr_truncates_label_sets(coco_path):
    dataset = load(coco_path)
    label_sets = tuple(replace(dataset.label_sets[0], name=f"set{index}") for index in range(100))
    assert repr(replace(dataset, label_sets=label_sets)).endswith("; set0, set1, set2, set3, set4 and 95 more>")


def test_table_repr_has_row_count_and_column_names(coco_path):
    dataset = load(coco_path)
    for table, prefix, column in (
        (dataset.images, "<Images: 2 rows; ", "file_name"),
        (dataset.objects, "<Objects: 3 rows; ", "box"),
    ):
        text = repr(table)
        assert text.startswith(prefix) and column in text and "\n" not in text and len(text) < 120


def test_detections_len_and_repr():
    columns = {"image": np.array([0, 0, 4]), "label": np.zeros(3, int), "box": np.ones((3, 4)), "score": np.ones(3)}
    detections = Detections(classes=("cat", "dog"), **columns)
    assert len(detections) == 3
    assert repr(detections) == "<Detections: 3 boxes in 2 images, 2 classes>"
    masks = [{"size": [1, 1], "counts": "01"}] * 3
    assert repr(replace(detections, masks=masks)) == "<Detections: 3 masks in 2 images, 2 classes>"


def test_as_dataset_returns_a_dataset_unchanged(coco_path):
    for dataset in (load(coco_path), load(coco_path).select([])):
        assert as_dataset(dataset) is dataset


def test_as_dataset_loads_a_path(coco_path):
    for path in (coco_path, str(coco_path)):
        assert summarize_dataset(as_dataset(path)) == summarize_dataset(load(coco_path))
    with pytest.raises(LabelsetsError, match=r"missing\.json"):
        as_dataset(coco_path.with_name("missing.json"))


def test_as_dataset_loads_with_the_role(coco_path, tmp_path):
    val = load(write_document(tmp_path / "val.json", make_document(objects=[("c.png", "cat"), ("c.png", "dog")])))
    split(load(coco_path), val=val, mode="disjoint", parts=2).save(tmp_path / "split")
    assert set(as_dataset(tmp_path / "split").images.file_name) == {"a.png", "b.png"}
    assert set(as_dataset(tmp_path / "split", role="val").images.file_name) == {"c.png"}


def test_with_boxes_survives_save_and_load(tmp_path):
    document = make_document()
    document["annotations"][1]["note"] = "kept"
    dataset = load(write_document(tmp_path / "a.json", document))
    objects = dataset.objects.with_boxes(np.array([1]), np.array([[1.5, 2, 30, 20]]), np.array([450]))
    first, second = document["annotations"]
    saved = save_and_parse(replace(dataset, objects=objects), tmp_path / "b.json")
    assert saved["annotations"] == [first, second | {"bbox": [1.5, 2, 30, 20], "area": 450}]
    reloaded = load(tmp_path / "b.json").objects
    assert (reloaded.box.tolist(), reloaded.area.tolist()) == ([first["bbox"], [1.5, 2, 30, 20]], [64, 450])
    assert save_and_parse(dataset, tmp_path / "c.json")["annotations"] == [first, second]  # the original is unchanged


def test_from_columns_accepts_a_mask_of_tuples_and_validates_its_shape():
    columns = {"name": "pets", "classes": ["cat", "dog"], "file_name": ["a.png", "b.png"], "width": 9, "height": 9}
    dataset = Dataset.from_columns(**columns, annotated=((False, True), (True, False)))
    assert get_annotated_classes(dataset) == {"a.png": {"dog"}, "b.png": {"cat"}}
    with pytest.raises(LabelsetsError, match=r"shape \(2, 2\)"):
        Dataset.from_columns(**columns, annotated=[[True, True, False, True]])
