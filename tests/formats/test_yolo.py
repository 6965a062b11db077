"""Reading YOLO: configs, directory layouts, label files and errors."""

import pytest
from format_samples import join_stems, list_boxes, make_exif, write_file, write_image

from labelsets import LabelsetsError, load

LABEL_LINES = "1 0.15 0.4 0.2 0.4\n0 0.5 0.5 1 1\n"
EXPECTED_BOXES = [("a.jpg", "dog", [10, 20, 40, 40]), ("a.jpg", "cat", [0, 0, 200, 100])]
NAMES_YAML = "names: [cat, dog]\n"


def write_yolo_dataset(root, config=f"train: images/train\n{NAMES_YAML}", lines=LABEL_LINES, layout="{kind}/{subset}"):
    """Write a.jpg for training and b.jpg for validation. Return the config's path, or `root` if `config` is empty."""
    for subset, stem in (("train", "a"), ("val", "b")):
        write_image(root / layout.format(kind="images", subset=subset) / f"{stem}.jpg")
        write_file(root / layout.format(kind="labels", subset=subset) / f"{stem}.txt", lines)
    return write_file(root / "data.yaml", config) if config else root


@pytest.mark.parametrize(
    ("names", "name_file"),
    [
        (NAMES_YAML, None),
        ("names:\n  1: dog\n  0: cat\n", None),
        ("names: {'1': dog, '0': cat}", None),
        ("names: data/pets.names", "pets.names"),
        ("", "classes.txt"),
    ],
)
def test_names_are_indexed_by_key(tmp_path, names, name_file):
    if name_file:
        write_file(tmp_path / name_file, "\ufeffcat\r\ndog\r\n\r\n")
    assert list_boxes(load(write_yolo_dataset(tmp_path, f"train: images/train\n{names}"))) == EXPECTED_BOXES


def test_names_remain_strings_and_class_numbers_may_have_gaps(tmp_path):
    dataset = load(write_yolo_dataset(tmp_path, "train: images/train\nnames: {0: no, 5: 010}", "5 0.5 0.5 1 1"))
    assert (dataset.classes, dataset.objects.label.tolist()) == (("no", "010"), [1])


@pytest.mark.parametrize(
    ("paths", "layout"),
    [
        ("path: /home/nobody/pets\ntrain: images/train\nval: images/val", "{kind}/{subset}"),
        ("path: ../datasets/pets\ntrain: [images/train]\nval: [images/val]", "{kind}/{subset}"),
        ("train: D:\\pets\\images\\train\nval: D:\\pets\\images\\val", "{kind}/{subset}"),
        ("train: ../train/images\nval: ../val/images", "{subset}/{kind}"),
        ("train: /content/pets/train\nval: /content/pets/val", "{subset}/{kind}"),
    ],
)
def test_stale_paths_resolve_relative_to_the_config(tmp_path, paths, layout):
    path = write_yolo_dataset(tmp_path / "my set", f"{paths}\n{NAMES_YAML}", layout=layout)
    assert list_boxes(load(path)) == list_boxes(load(path.parent)) == EXPECTED_BOXES
    assert join_stems(load(path, role="val")) == "b"
    assert join_stems(load(path.parent / layout.format(kind="images", subset="val"))) == "b"


def test_missing_validation_directory_never_resolves_to_the_training_images(tmp_path):
    path = write_yolo_dataset(tmp_path, f"train: images\nval: ../valid/images\n{NAMES_YAML}", layout="{kind}")
    with pytest.raises(LabelsetsError, match=r"its 'val', \.\./valid/images, does not exist"):
        load(path, role="val")


def test_role_selects_the_subset_of_a_directory_without_a_config(tmp_path):
    write_file(write_yolo_dataset(tmp_path, "") / "classes.txt", "cat\ndog")
    assert (join_stems(load(tmp_path)), join_stems(load(tmp_path, role="val"))) == ("a", "b")


@pytest.mark.parametrize("has_config", [True, False])
def test_darknet_layout(tmp_path, has_config):
    for subset, stem in (("train", "a"), ("test", "b")):
        write_image(tmp_path / f"obj/{stem}.jpg")
        write_file(tmp_path / f"obj/{stem}.txt", LABEL_LINES)
        write_file(tmp_path / f"{subset}.txt", f"data/obj/{stem}.jpg\n")
    write_file(tmp_path / "obj.names", "cat\ndog\n")
    config = "classes = 2\ntrain = data/train.txt\nvalid = data/test.txt\nnames = data/obj.names\n"
    path = write_file(tmp_path / "obj.data", config) if has_config else tmp_path
    assert list_boxes(load(path)) == list_boxes(load(tmp_path / "train.txt")) == EXPECTED_BOXES
    assert join_stems(load(path, role="val")) == "b"


def test_label_directory_requires_images(tmp_path):
    write_file(tmp_path / "set/a.txt", LABEL_LINES)
    write_file(tmp_path / "set/classes.txt", "cat\ndog")
    with pytest.raises(LabelsetsError, match="--images"):
        load(tmp_path / "set")
    assert list_boxes(load(tmp_path / "set", images=write_image(tmp_path / "photos/a.jpg").parent)) == EXPECTED_BOXES


@pytest.mark.parametrize(
    "lines",
    [
        LABEL_LINES.rstrip(),
        "\ufeff" + LABEL_LINES.replace("\n", " \r\n\r\n"),
        LABEL_LINES.replace(" ", ","),
        LABEL_LINES.replace(" ", ", "),
        LABEL_LINES.replace(" ", "\t"),
        LABEL_LINES.replace(".", ","),
        "1.0 1.5e-1 .4 .2 .4\n0.0 0.5 0.5 1.0 1.0",
    ],
)
def test_equivalent_label_variants_give_the_same_boxes(tmp_path, lines):
    assert list_boxes(load(write_yolo_dataset(tmp_path, lines=lines))) == EXPECTED_BOXES


def test_polygons_and_boxes_in_one_file(tmp_path):
    dataset = load(write_yolo_dataset(tmp_path, lines="1 0.05 0.2 0.25 0.2 0.25 0.6\n0 0.5 0.5 1 1"))
    assert list_boxes(dataset) == EXPECTED_BOXES
    assert [dataset.segmentation(0), dataset.segmentation(1)] == [[[10, 20, 50, 20, 50, 60]], None]
    assert dataset.objects.area.tolist() == [800, 20_000]


def test_keypoints_are_not_polygons(tmp_path):
    path = write_yolo_dataset(
        tmp_path, f"train: images/train\nkpt_shape: [1, 2]\n{NAMES_YAML}", LABEL_LINES.replace("\n", " 0.9 0.9\n")
    )
    assert list_boxes(load(path)) == EXPECTED_BOXES


def test_missing_or_empty_label_file_is_background(tmp_path):
    path = write_yolo_dataset(tmp_path)
    for stem in "xy":
        write_image(tmp_path / f"images/train/{stem}.PNG")
    write_file(tmp_path / "labels/train/x.txt", "")
    dataset = load(path)
    assert (join_stems(dataset), list_boxes(dataset)) == ("axy", EXPECTED_BOXES)
    assert dataset.annotated().all()


def test_coordinates_are_normalized_to_the_exif_oriented_image(tmp_path):
    path = write_yolo_dataset(tmp_path)
    write_image(tmp_path / "images/train/a.jpg", size=(100, 200), exif=make_exif(6))
    assert list_boxes(load(path)) == EXPECTED_BOXES


def test_undecodable_image_only_logs_a_warning(tmp_path, caplog):
    path = write_yolo_dataset(tmp_path)
    write_file(tmp_path / "images/train/x.jpg", "not an image")
    assert list_boxes(load(path)) == EXPECTED_BOXES
    assert "x.jpg" in caplog.text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2 0.5 0.5 1 1", "line 3.*class number has no name"),
        ("0.5 0.5 0.5 1 1", "line 3.*class number has no name"),
        ("0 0.5 0.5 1", "line 3.*4 numbers"),
        ("0 0.5 0.5 1 1 0.93", "line 3.*no score"),
        ("cat 0.5 0.5 1 1", "line 3.*'cat', not a number"),
        ("0 30 40 40 40", "line 3.*not pixels"),
    ],
)
def test_error_names_the_line(tmp_path, line, message):
    with pytest.raises(LabelsetsError, match=rf"a\.txt: {message}"):
        load(write_yolo_dataset(tmp_path, lines=LABEL_LINES + line))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("nc: two", "has no 'names'"),
        ("names: {0: cat, 0: dog}", "given twice"),
        ("names: {0: cat, 00: dog}", "one name"),
        ("names: [cat, [dog]]", "entry 1"),
        ("names: [cat", "not valid YAML"),
        ("names: " + "[" * 50 + "]" * 50, "nested"),
        (f"x: &x cat\nnames: [{'*x, ' * 200}]", "aliases"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_config_is_rejected(tmp_path, names, message):
    write_yolo_dataset(tmp_path, f"train: images/train\n{names}")
    with pytest.raises(LabelsetsError, match=rf"data\.yaml: .*{message}"):
        load(tmp_path)


def test_blank_line_between_names_is_rejected(tmp_path):
    write_file(write_yolo_dataset(tmp_path, "") / "classes.txt", "cat\n\ndog")
    with pytest.raises(LabelsetsError, match="line 2 is blank"):
        load(tmp_path)


def test_lists_nested_through_aliases_are_not_compared(tmp_path):
    anchors = "a0: &a0 []\nb0: &b0 []\n"
    for key in "ab":
        for depth in range(16):
            anchors += f"{key}{depth + 1}: &{key}{depth + 1} [{f'*{key}{depth},' * 3}]\n"
    path = write_file(tmp_path / "data.yaml", anchors + "names: [cat]\ntrain: *a16\nval: *b16\n")
    with pytest.raises(LabelsetsError, match="'val' must be a path"):
        load(path, role="val")
