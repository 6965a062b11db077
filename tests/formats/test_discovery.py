"""A search may find a moved file, but never a file of another subset, and it drops no file."""

import json
import shutil

import pytest
from cli_helpers import run_cli
from format_samples import (
    get_classes_by_stem,
    join_stems,
    list_boxes,
    make_object_xml,
    make_voc_xml,
    write_coco_file,
    write_file,
    write_image,
    write_voc_dataset,
)

from labelsets import LabelsetsError, load

LABEL_LINE = "0 0.15 0.4 0.2 0.4\n"


def write_yolo_image(root, name, subset="", label=None):
    write_image(root / "images" / subset / name)
    write_file(root / "labels" / subset / (label or f"{name.rpartition('.')[0]}.txt"), LABEL_LINE)


def get_relative_image_paths(dataset, root):
    return [dataset.image_path(row).relative_to(root).as_posix() for row in range(len(dataset))]


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("images", "../extra/images"),
        ("images", "../images"),
        ("images", "/mnt/gone/images"),
        ("/mnt/set/images", "/mnt/set/valid/images"),
        ("/mnt/one/images", "/mnt/two/images"),
        ("images", "val.txt"),
    ],
)
def test_missing_validation_path_never_resolves_to_training_images(tmp_path, train, val):
    write_yolo_image(tmp_path / "set", "a.jpg")
    write_file(tmp_path / "set/val.txt", "/mnt/extra/images/a.jpg\n")
    config = write_file(tmp_path / "set/data.yaml", f"train: {train}\nval: {val}\nnames: [cat]")
    with pytest.raises(LabelsetsError, match=r"data\.yaml: .*does not exist"):
        load(config, role="val")


def test_missing_path_never_resolves_to_another_dataset(tmp_path):
    write_yolo_image(tmp_path, "old.jpg", "val")
    write_yolo_image(tmp_path / "v2", "new.jpg", "train")
    for val in ("images/val", "../v1/images/train"):
        config = write_file(tmp_path / "v2/data.yaml", f"train: images/train\nval: {val}\nnames: [cat]")
        assert join_stems(load(config)) == "new"
        with pytest.raises(LabelsetsError, match="does not exist"):
            load(config, role="val")


@pytest.mark.parametrize(
    ("config", "expected"),
    [("train: [../images/train, images/train]", "ab"), ("path: ..\ntrain: images/train", "a")],
)
def test_existing_path_is_used_unchanged(tmp_path, config, expected):
    write_yolo_image(tmp_path, "a.jpg", "train")
    write_yolo_image(tmp_path / "v2", "b.jpg", "train")
    assert join_stems(load(write_file(tmp_path / "v2/data.yaml", f"{config}\nnames: [cat]"))) == expected


def test_relative_root_resolves_against_the_working_directory_first(tmp_path, monkeypatch):
    write_yolo_image(tmp_path / "sets/pets", "a.jpg")
    write_yolo_image(tmp_path / "project/config", "b.jpg")
    monkeypatch.chdir(tmp_path)
    config = write_file(tmp_path / "project/config/data.yaml", "path: sets/pets\ntrain: images\nnames: [cat]")
    assert join_stems(load(config)) == "a"


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("b.jpg", "b.jpg.txt"),
        ("main road.jpg", "main%20road.txt"),
        ("main road.jpg", "main_road.txt"),
        ("IMG_7.JPG", "img_7.txt"),
        ("caf\u00e9.jpg", "cafe\u0301.txt"),
        ("\u732b.jpg", "%E7%8C%AB.jpg.txt"),
    ],
)
@pytest.mark.parametrize("is_listed", [False, True])
def test_label_files_with_variant_names_are_paired(tmp_path, image, label, is_listed):
    write_yolo_image(tmp_path, "a.jpg")
    write_yolo_image(tmp_path, image, label=label)
    write_file(tmp_path / "train.txt", f"# two images\n./images/a.jpg\n./images/{image}\n")
    dataset = load(write_file(tmp_path / "data.yaml", f"train: {'train.txt' if is_listed else 'images'}\nnames: [cat]"))
    assert sorted(name for name, _, _ in list_boxes(dataset)) == sorted(["a.jpg", image])


@pytest.mark.parametrize("label", ["3f2a-b.txt", "b_jpg.rf.77.txt"])
def test_a_label_file_that_may_belong_to_an_unlabeled_image_is_an_error(tmp_path, label):
    write_yolo_image(tmp_path, "a.jpg")
    write_yolo_image(tmp_path, "b.jpg", label=label)
    with pytest.raises(LabelsetsError, match=r"has no image, and b\.jpg has no label file"):
        load(write_file(tmp_path / "data.yaml", "train: images\nnames: [cat]"))


@pytest.mark.parametrize("train", ["images", "[images/a.bmp, images/a.jpg, images/a.png]"])
def test_images_with_the_same_stem_are_all_read(tmp_path, train):
    for suffix in ("bmp", "jpg", "png"):
        write_yolo_image(tmp_path, f"a.{suffix}")
    write_file(tmp_path / "labels/a.png.txt", LABEL_LINE * 2)
    dataset = load(write_file(tmp_path / "data.yaml", f"train: {train}\nnames: [cat]"))
    assert [name for name, _, _ in list_boxes(dataset)] == ["a.bmp", "a.jpg", "a.png", "a.png"]


def test_unnamed_classes_are_read_but_not_merged_across_datasets(tmp_path):
    for name in "ab":
        write_yolo_image(tmp_path / name, "a.jpg")
        write_file(tmp_path / name / "data.yaml", "train: images\nnc: 2")
    assert load(tmp_path / "a").classes == ("class_0", "class_1")
    with pytest.raises(LabelsetsError, match="without naming them"):
        load(tmp_path / "a", tmp_path / "b")
    mix = write_file(tmp_path / "mix.yaml", "sources: [a, {path: b, rename: {class_0: cat, class_1: dog}}]")
    assert load(mix).classes == ("class_0", "class_1", "cat", "dog")


@pytest.mark.parametrize("lines", [None, "# by day\nmon/1\ntue/1.jpg\n2\n"])
def test_voc_subdirectories_are_read(tmp_path, lines):
    for stem in ("mon/1", "tue/1", "tue/late/2"):
        write_file(tmp_path / f"Annotations/{stem}.xml", make_voc_xml(make_object_xml(), file_name=f"{stem[-1]}.jpg"))
        write_image(tmp_path / f"JPEGImages/{stem}.jpg")
    if lines:
        write_file(tmp_path / "ImageSets/Main/train.txt", lines)
    assert get_relative_image_paths(load(tmp_path), tmp_path / "JPEGImages") == [
        "mon/1.jpg",
        "tue/1.jpg",
        "tue/late/2.jpg",
    ]


@pytest.mark.parametrize("names", [["train/a", "val/b", "test/c"], ["a", "cam/val_set/b"]])
def test_voc_subdirectories_with_subset_names_are_separate_subsets(tmp_path, names):
    write_voc_dataset(tmp_path, names)
    if "a" in names:
        write_file(tmp_path / "Annotations/backup/a.xml", make_voc_xml(make_object_xml("old")))
    assert (join_stems(load(tmp_path)), join_stems(load(tmp_path, role="val"))) == ("a", "b")


@pytest.mark.parametrize(
    ("stored", "actual"),
    [
        (["a.jpg", "D:\\shots\\b.jpg"], ["a.jpg", "b.jpg"]),
        (["images/v1/p0/a.jpg", "images/v2/p1/a.jpg"], ["train/p0/a.jpg", "train/p1/a.jpg"]),
        (["/data/train/a.jpg", "x/b.jpg"], ["images/a.jpg", "images/x/b.jpg"]),
    ],
)
def test_stale_coco_paths_resolve_to_their_longest_tail(tmp_path, stored, actual):
    for name in actual:
        write_image(tmp_path / name)
    assert (
        get_relative_image_paths(
            load(write_coco_file(tmp_path / "set_train.json", dict.fromkeys(stored, ()))), tmp_path
        )
        == actual
    )


def test_stale_coco_path_never_resolves_to_another_subset(tmp_path):
    write_image(tmp_path / "images/1.jpg")
    path = write_coco_file(tmp_path / "held_out.json", {"val/1.jpg": ()})
    assert load(path).image_path(0) == tmp_path / "images/1.jpg"  # there is no other subset
    write_coco_file(tmp_path / "train.json", {"1.jpg": ()})
    with pytest.raises(LabelsetsError, match="--images"):
        load(path).image_path(0)
    assert load(path, images=tmp_path / "images").image_path(0) == tmp_path / "images/1.jpg"


def test_subset_directory_takes_precedence_over_a_generic_directory(tmp_path):
    for directory in ("images", "valid_images"):
        write_image(tmp_path / directory / "1.jpg")
    assert get_relative_image_paths(load(write_coco_file(tmp_path / "val.json", {"1.jpg": ()})), tmp_path) == [
        "valid_images/1.jpg"
    ]


def test_mix_file_image_directory_has_no_search_fallback(tmp_path):
    write_image(tmp_path / "1.jpg")
    write_image(tmp_path / "other/2.jpg")
    write_coco_file(tmp_path / "a.json", {"1.jpg": ()})
    with pytest.raises(LabelsetsError, match=r"1\.jpg, are not in .*other"):
        load(write_file(tmp_path / "mix.yaml", "sources: [{path: a.json, images: other}]"))


@pytest.fixture
def yolo_export(tmp_path):
    """A YOLO export of a cat image and a dog image that are each annotated for only one class."""
    for stem, name in (("a", "cat"), ("b", "dog")):
        write_image(tmp_path / f"{stem}.jpg")
        write_coco_file(tmp_path / f"{stem}.json", {f"{stem}.jpg": [(name, [10, 20, 40, 40])]}, [name])
    run_cli("convert", tmp_path / "a.json", tmp_path / "b.json", "--to", "yolo", "-o", tmp_path / "yolo")
    return tmp_path / "yolo"


@pytest.mark.parametrize("pattern", ["*/train/*", "*/train/a.*"])
def test_renamed_files_of_an_export_are_an_error_that_names_the_sidecar(yolo_export, pattern):
    for path in list(yolo_export.glob(pattern)):
        path.rename(path.with_stem(f"new_{path.stem}"))
    with pytest.raises(LabelsetsError, match=r"labelsets\.json does not list new_a\.jpg"):
        load(yolo_export)


def test_image_added_to_an_export_is_annotated_only_for_its_objects(yolo_export):
    write_yolo_image(yolo_export, "c.jpg", "train")
    dataset = load(yolo_export)
    assert get_classes_by_stem(dataset, dataset.annotated()) == {"a": {"cat"}, "b": {"dog"}, "c": {"cat"}}


def test_sidecar_is_found_if_the_label_directory_has_a_class_list(yolo_export):
    write_file(yolo_export / "labels/train/classes.txt", "cat\ndog\n")
    dataset = load(yolo_export / "images/train")
    assert get_classes_by_stem(dataset, dataset.annotated()) == {"a": {"cat"}, "b": {"dog"}}


def test_sidecar_is_found_from_a_config_outside_the_export(yolo_export, tmp_path):
    dataset = load(write_file(tmp_path / "custom.yaml", "path: yolo\ntrain: images/train\nnames: [cat, dog]"))
    assert get_classes_by_stem(dataset, dataset.annotated()) == {"a": {"cat"}, "b": {"dog"}}
    assert [source.name for source in dataset.sources] == ["a", "b"]


def test_one_stale_absolute_path_is_found_by_its_subset(tmp_path):
    write_yolo_image(tmp_path, "a.jpg", "train")
    write_yolo_image(tmp_path, "b.jpg", "val")
    config = write_file(tmp_path / "data.yaml", "train: /mnt/x/images/train\nval: images/val\nnames: [cat]")
    assert join_stems(load(config)) == "a"


def test_an_export_can_be_moved(yolo_export, tmp_path):
    moved = shutil.move(yolo_export, tmp_path / "moved")
    assert json.loads((moved / "labelsets.json").read_bytes())["sources"][0]["image_root"] == "."
    assert get_relative_image_paths(load(moved), moved) == ["images/train/a.jpg", "images/train/b.jpg"]
