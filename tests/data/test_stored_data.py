"""Files written by release 0.1.0 still load with the same meaning."""

from pathlib import Path

from coco_cases import get_annotated_classes, summarize_dataset

from labelsets import load
from labelsets.split import source_of

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
ANNOTATED_CLASSES = {"a.png": {"cat", "dog"}, "b.png": {"cat"}, "c.png": {"dog", "cow"}, "d.png": {"dog", "cow"}}


def test_stored_dataset_loads():
    dataset = load(STORED_DIRECTORY / "dataset.json")
    assert get_annotated_classes(dataset) == ANNOTATED_CLASSES
    assert summarize_dataset(dataset)["b.png"][1] == {"dog"}
    assert dataset.objects.id[dataset.objects.model_made].tolist() == [4]
    assert dataset.objects.id[dataset.objects.crowd].tolist() == [6]
    assert [source.renames for source in dataset.sources] == [{"kitty": "cat"}]
    assert dataset.segmentation(0) == [[4, 4, 24, 4, 24, 24, 4, 24]]
    assert dataset.image_path(3).is_file()


def test_stored_split_loads():
    dataset = load(STORED_DIRECTORY / "split")
    parts = {label_set.name: set(label_set.classes) for label_set in dataset.label_sets}
    assert parts == {"part_0": {"cat"}, "part_1": {"dog", "cow"}}
    assert get_annotated_classes(dataset) == {"a.png": {"cat"}, "b.png": set(), "c.png": {"dog", "cow"}, "d.png": set()}
    assert get_annotated_classes(load(STORED_DIRECTORY / "split", role="val")) == ANNOTATED_CLASSES
    assert summarize_dataset(source_of(STORED_DIRECTORY / "split")) == summarize_dataset(
        load(STORED_DIRECTORY / "dataset.json")
    )


def test_stored_mix_file_loads():
    assert get_annotated_classes(load(STORED_DIRECTORY / "mix.yaml"))["c.png"] == {"hound"}
