"""`merge` accepts paths as well as datasets."""

import pytest
from coco_cases import get_annotated_classes, make_document, save_and_parse, write_document

from labelsets import LabelsetsError, load
from labelsets.merge import merge


@pytest.fixture
def paths(tmp_path):
    """Two files that declare both classes and use one each. Their images have the same content."""
    return [
        write_document(tmp_path / f"{name}.json", make_document(objects=[(f"{name}.png", label)]), with_images=True)
        for name, label in (("a", "cat"), ("b", "dog"))
    ]


@pytest.mark.parametrize("role", ["train", "val"])
@pytest.mark.parametrize("names", [["a.json"], ["a.json", "b.json"], ["mix.yaml", "b.json"]], ids="+".join)
def test_merging_paths_equals_loading_them(paths, tmp_path, names, role):
    # The mix file is valid only together with b.json, which has the class `owl`.
    write_document(tmp_path / "mix.yaml", {"sources": [{"path": "a.json", "absent": "owl"}]})
    write_document(paths[1], make_document(["dog", "owl"], [("b.png", "owl")]))
    arguments = [str(tmp_path / name) for name in names]
    merged, expected = merge(*arguments, role=role), load(*arguments, role=role)
    assert save_and_parse(merged, tmp_path / "merged.json") == save_and_parse(expected, tmp_path / "expected.json")
    assert merged.origin == expected.origin


@pytest.mark.parametrize(
    ("role", "expected"),
    [("train", {"a.png": {"cat"}, "b.png": {"dog"}}), ("val", {"a.png": {"cat", "dog"}, "b.png": {"cat", "dog"}})],
)
def test_paths_and_datasets_can_be_combined(paths, role, expected):
    assert get_annotated_classes(merge(load(paths[0], role=role), paths[1], role=role)) == expected


def test_dedupe_applies_to_paths(paths):
    merged, expected = merge(*paths, dedupe=True), merge(*map(load, paths), dedupe=True)
    assert get_annotated_classes(merged) == {"a.png": {"cat", "dog"}}
    assert merged.objects.label.tolist() == expected.objects.label.tolist() == [0, 1]
    assert merged.label_sets == expected.label_sets


def test_no_arguments_are_rejected():
    with pytest.raises(LabelsetsError, match="at least one dataset"):
        merge()
