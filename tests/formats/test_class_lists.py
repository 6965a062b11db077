import pytest
from format_samples import write_file

from labelsets import LabelsetsError, load


@pytest.mark.parametrize(
    "content",
    [
        "cat\ntraffic light\n7 up",
        "0: cat\n1: traffic light\n2: 7 up\n",
        "\ufeff cat\r\n\r\ntraffic light\r\ncat\r\n7 up",
    ],
)
def test_each_line_is_a_class(tmp_path, content):
    dataset = load(write_file(tmp_path / "street.txt", content))
    assert dataset.classes == ("cat", "traffic light", "7 up")
    assert (len(dataset), dataset.label_sets[0].name) == (0, "street")


def test_synonyms_are_one_class(tmp_path):
    dataset = load(write_file(tmp_path / "a.txt", "sofa/couch\nbow/bow weapon\nbow/ribbon"))
    assert dataset.classes == ("sofa", "bow/bow weapon", "bow/ribbon")
    assert dataset.categories[0]["synonyms"] == ["sofa", "couch"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "no class names"),
        ("0 0.5 0.5 1 1\n", "YOLO labels"),
        ("café".encode("latin-1"), "not UTF-8"),
        ("cat".encode("utf-16-le"), "not UTF-8"),
        ("x" * 5000, "limit of 4,096"),
    ],
    ids=["empty", "labels", "latin-1", "utf-16", "long"],
)
def test_invalid_class_list_is_rejected(tmp_path, content, message):
    with pytest.raises(LabelsetsError, match=message):
        load(write_file(tmp_path / "a.txt", content))
