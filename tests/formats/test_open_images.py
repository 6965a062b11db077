import pytest
from cli_helpers import run_cli
from format_samples import get_classes_by_stem, join_stems, list_boxes, write_file, write_image

from labelsets import LabelsetsError, load
from labelsets.formats import open_images

HEADER = "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsGroupOf\n"
CSV = HEADER + "001,xclick,/m/cat,1,0.05,0.25,0.2,0.6,0\n12e4,xclick,/m/dog,1,0,1,0,1,1\n"
EXPECTED_BOXES = [("001.jpg", "Cat", [10, 20, 40, 40]), ("12e4.jpg", "Dog", [0, 0, 200, 100])]
TAGS_HEADER = "ImageID,Source,LabelName,Confidence\n"


def write_open_images(root, content=CSV):
    for stem in ("001", "12e4"):
        write_image(root / f"train/{stem}.jpg")
    write_file(root / "class-descriptions-boxable.csv", "/m/cat,Cat\n/m/dog,Dog\n/m/fox,Fox\n/m/dog2,Dog\n")
    return write_file(root / "train-annotations-bbox.csv", content)


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n") + ",,,,,,,,\r\n",
        CSV.replace("0.05,0.25,0.2,0.6", '"0,05","0,25","0,2","0,6"'),
        CSV.replace(",", ";").replace(".", ","),
        CSV.replace(",0\n", ",0,,\n"),
        "My boxes\n\n" + CSV.lower().replace(",", ", "),
        CSV.replace("001,", "001.jpg,").replace(",0\n", ",\n").replace(",1\n", ",TRUE\n"),
    ],
)
def test_boxes_and_group_flags_are_read_in_every_dialect(tmp_path, content, monkeypatch):
    monkeypatch.setattr(open_images, "CHUNK_SIZE", 1)
    dataset = load(write_open_images(tmp_path, content))
    assert list_boxes(dataset) == EXPECTED_BOXES
    assert dataset.objects.crowd.tolist() == [False, True]
    assert dataset.annotated().tolist() == [[True, False], [False, True]]  # there are no image-level labels


@pytest.mark.parametrize("title", ["", "Verified labels\n"])
def test_image_level_labels_determine_coverage(tmp_path, title):
    rows = "001,v,/m/cat,1\n001,v,/m/dog,0\n001,v,/m/fox,1\n12e4,v,/m/cat,0.7\nunboxed,v,/m/fox,0\n"
    write_file(tmp_path / "train-annotations-human-imagelabels.csv", title + TAGS_HEADER + rows)
    write_file(tmp_path / "test-annotations-human-imagelabels.csv", TAGS_HEADER + "12e4,v,/m/fox,0\n")
    write_image(tmp_path / "train/unboxed.jpg")
    dataset = load(write_open_images(tmp_path))
    assert get_classes_by_stem(dataset, dataset.annotated()) == {
        "001": {"Cat", "Dog"},
        "12e4": {"Dog"},
        "unboxed": {"Fox"},
    }
    assert get_classes_by_stem(dataset, dataset.incomplete()) == {"001": {"Fox"}, "12e4": set(), "unboxed": set()}


def test_two_codes_with_one_description_are_two_classes(tmp_path):
    assert load(write_open_images(tmp_path, CSV.replace("/m/cat", "/m/dog2"))).classes == (
        "Dog (/m/dog)",
        "Dog (/m/dog2)",
    )


def test_match_accepts_an_image_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path, names = write_open_images(tmp_path), write_file(tmp_path / "names.txt", "cats\n")
    (tmp_path / "train").rename("my photos")
    result = run_cli("match", path, names, "--spelling-only", "--images", "my photos", "--out", "my mix.yaml")
    assert "singular and plural" in result.stdout
    assert "labelsets stats 'my mix.yaml' --images 'my photos'" in result.stderr


def test_images_that_were_not_downloaded_are_skipped(tmp_path, caplog):
    dataset = load(write_open_images(tmp_path, CSV + "missing,xclick,/m/cat,1,0,1,0,1,0\n"))
    assert (join_stems(dataset), list_boxes(dataset)) == ("00112e4", EXPECTED_BOXES)
    assert "(missing)" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "cannot be read as CSV"),
        (HEADER, "lists no images"),
        ("name,age\nAnn,3\n", "no ImageID"),
        (CSV.replace("0.25", "n/a"), "record 1: XMax is 'n/a'"),
        (CSV.replace("/m/dog", ""), "record 2: LabelName is missing"),
        (CSV.replace("0.25", "50"), "record 1: .*not pixels"),
        (CSV.replace("0.6", "0,6"), "line 2 has 10 cells, but the header has 9"),
        (CSV.encode("utf-16"), "not UTF-8"),
        (HEADER + "missing,xclick,/m/cat,1,0,1,0,1,0\n", "--images"),
    ],
)
def test_an_error_names_the_record_and_the_cause(tmp_path, content, message):
    with pytest.raises(LabelsetsError, match=rf"bbox\.csv: .*{message}"):
        load(write_open_images(tmp_path, content))
