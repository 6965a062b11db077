import json
from xml.etree import ElementTree

import hotcoco
import numpy as np
import pytest
from cli_helpers import run_cli
from format_samples import (
    get_classes_by_stem,
    join_stems,
    list_boxes,
    make_exif,
    make_image,
    write_coco_file,
    write_file,
    write_image,
    write_voc_dataset,
)
from PIL import Image
from pycocotools import mask as codec
from pycocotools.coco import COCO

from labelsets import LabelsetsError, load
from labelsets.convert import ConversionSummary, convert
from labelsets.geometry.masks import decode_mask

OUTPUT_NAMES = {"coco": "out.json", "lvis": "out.json", "yolo": "out", "voc": "out"}
CAT, DOG, CROWD = [10, 20, 40, 40], [100, 10, 50, 20], [0, 50, 200, 50]


@pytest.fixture
def sources(tmp_path):
    """Cats and dogs, labeled in separate sources. Both sources have an image called a.jpg."""
    for seed, name in enumerate(["cats/a.jpg", "cats/b.jpg", "dogs/a.jpg"]):
        write_image(tmp_path / name, seed)
    cats = {"a.jpg": [("cat", CAT), ("cat", CROWD, {"iscrowd": 1})], "b.jpg": []}
    return [
        write_coco_file(tmp_path / "cats/cats.json", cats),
        write_coco_file(tmp_path / "dogs/dogs.json", {"a.jpg": [("dog", DOG)]}, classes=("dog",)),
    ]


@pytest.fixture
def completed(tmp_path):
    """An image with a ground-truth cat, a pseudo-labeled dog and a low-confidence dog."""
    write_image(tmp_path / "a.jpg")
    objects = [
        ("cat", CAT),
        ("dog", [100.4, 10.3, 50, 20], {"origin": "model", "score": 0.9}),
        ("dog", [120, 20, 50, 20], {"origin": "model", "score": 0.3, "iscrowd": 1}),
    ]
    return write_coco_file(tmp_path / "complete.json", {"a.jpg": objects}, classes=("cat", "dog"))


def run_convert(tmp_path, to, *arguments):
    result = run_cli("convert", *arguments, "--to", to, "-o", tmp_path / OUTPUT_NAMES[to], "--json")
    assert result.exit_code == 0, result.stderr
    return tmp_path / OUTPUT_NAMES[to], result


def list_coco_objects(coco):
    """Return the objects of a pycocotools or hotcoco dataset as (class, xywh)."""
    annotations = coco.loadAnns(coco.getAnnIds())
    return sorted((coco.loadCats([a["category_id"]])[0]["name"], np.round(a["bbox"], 2).tolist()) for a in annotations)


@pytest.mark.parametrize("to", ["coco", "lvis"])
def test_pycocotools_reads_the_file(tmp_path, sources, to):
    coco = COCO(run_convert(tmp_path, to, *sources)[0])
    assert list_coco_objects(coco) == [("cat", CROWD), ("cat", CAT), ("dog", DOG)]
    assert (len(coco.imgs), len(coco.getAnnIds(iscrowd=True))) == (3, 1)


def test_lvis_exposes_coverage_to_other_tools(tmp_path, sources):
    output_path, result = run_convert(tmp_path, "lvis", *sources)
    coco = COCO(output_path)
    negatives = [[coco.cats[n]["name"] for n in image["neg_category_ids"]] for image in coco.imgs.values()]
    assert negatives == [[], ["cat"], []]
    assert "complete" not in result.stderr


def test_hotcoco_reads_the_yolo_directory(tmp_path, sources):
    output_path, result = run_convert(tmp_path, "yolo", *sources)
    write_file(output_path / "labels/train/data.yaml", (output_path / "data.yaml").read_text())  # hotcoco's location
    coco = hotcoco.COCO.from_yolo(str(output_path / "labels/train"), images_dir=str(output_path / "images/train"))
    assert list_coco_objects(coco) == [("cat", CAT), ("dog", DOG)]
    assert (output_path / "labels/train/b.txt").read_text() == ""
    assert "objects skipped: 1" in result.stderr


def test_third_party_readers_read_the_voc_directory(tmp_path, sources):
    output_path, _ = run_convert(tmp_path, "voc", *sources)
    assert list_coco_objects(hotcoco.COCO.from_voc(str(output_path))) == [("cat", CROWD), ("cat", CAT), ("dog", DOG)]
    root = ElementTree.parse(output_path / "Annotations/a.xml")
    assert [corner.text for corner in root.find("object/bndbox")] == ["11", "21", "50", "60"]
    assert [flag.text for flag in root.iterfind("object/difficult")] == ["0", "1"]


@pytest.mark.parametrize("to", OUTPUT_NAMES)
def test_label_sets_crowds_and_images_round_trip(tmp_path, sources, to):
    output_path, result = run_convert(tmp_path, to, *sources)
    before, after = load(*sources), load(output_path)
    contents = [after.image_path(row).read_bytes() for row in range(3)]
    rows = [contents.index(before.image_path(row).read_bytes()) for row in range(3)]
    assert after.annotated(rows).tolist() == [[True, False], [True, False], [False, True]]
    objects = zip(after.objects.image.tolist(), list_boxes(after), after.objects.crowd.tolist(), strict=True)
    assert sorted((rows.index(row), *box[1:], crowd) for row, box, crowd in objects) == [
        (0, "cat", CROWD, True),
        (0, "cat", CAT, False),
        (2, "dog", DOG, False),
    ]
    assert json.loads(result.stdout)["images_with_unknown_classes"] == 3
    assert ("3 of 3 images have unknown classes" in result.stderr) == ("labelsets complete" in result.stderr)
    assert ("labelsets complete" in result.stderr) == (to != "lvis")


@pytest.mark.parametrize("to", OUTPUT_NAMES)
def test_pseudo_label_flags_round_trip(tmp_path, completed, to):
    output_path, result = run_convert(tmp_path, to, completed)
    dataset = load(output_path)
    assert dataset.objects.model_made.tolist() == [False, True, True]
    assert dataset.objects.crowd.tolist() == [False, False, True]
    assert [dataset.field(row, "score") for row in range(3)] == [None, 0.9, 0.3]
    assert "unknown classes" not in result.stderr


def test_edits_to_a_converted_directory_are_loaded(tmp_path, completed):
    output_path, _ = run_convert(tmp_path, "yolo", completed)
    write_file(output_path / "labels/train/a.txt", "1 0.1 0.9 0.1 0.1\n")  # replaces the pseudo-label by another box
    write_image(output_path / "images/train/new.jpg")
    dataset = load(output_path)
    assert (dataset.objects.model_made & ~dataset.objects.crowd).tolist() == [False, False]
    assert get_classes_by_stem(dataset, dataset.annotated())["new"] == {"cat", "dog"}


@pytest.mark.parametrize("to", ["yolo", "voc"])
def test_validation_subset_is_separate_and_the_directory_is_relocatable(tmp_path, to):
    voc = write_voc_dataset(tmp_path / "voc", "abc", trainval="ab", test="c")
    moved = run_convert(tmp_path, to, voc, "--val", voc)[0].rename(tmp_path / "moved")
    assert (join_stems(load(moved)), join_stems(load(moved, role="val"))) == ("ab", "c")
    assert load(moved).image_path(0).is_relative_to(moved)


@pytest.mark.parametrize("to", ["yolo", "voc"])
def test_masks_keep_their_holes_and_parts(tmp_path, to):
    mask = np.zeros((100, 200), np.uint8, order="F")
    mask[20:60, 10:50], mask[30:40, 20:30], mask[70:80, 90:120] = 1, 0, 1
    rle = {"size": [100, 200], "counts": codec.encode(mask)["counts"].decode()}
    write_image(tmp_path / "a.jpg")
    path = write_coco_file(tmp_path / "a.json", {"a.jpg": [("cat", [10, 20, 110, 60], {"segmentation": rle})]})
    output_path, _ = run_convert(tmp_path, to, path, "--masks")
    if to == "voc":
        with Image.open(output_path / "SegmentationObject/a.png") as png:
            rasterized = np.asarray(png)
    else:
        points = np.loadtxt(output_path / "labels/train/a.txt")[1:].reshape(-1, 2) * (200, 100)
        rasterized = codec.decode(codec.frPyObjects([points.ravel().tolist()], 100, 200))[..., 0]
    assert (rasterized != mask).sum() <= (0 if to == "voc" else 12)  # a polygon may cut off each of the 12 corners
    assert (decode_mask(load(output_path).segmentation(0), 100, 200) != rasterized).sum() <= 2


@pytest.mark.parametrize("to", ["yolo", "voc"])
def test_special_characters_in_names_are_escaped_and_stay_inside_the_output(tmp_path, to):
    classes = ("<script>&", "../x: y", "no", "=cmd()")
    write_image(tmp_path / "<b>.JPG")
    path = write_coco_file(tmp_path / "set/a.json", {"../<b>.JPG": [(name, CAT) for name in classes]}, classes)
    dataset = load(run_convert(tmp_path, to, path)[0])
    assert [name for _, name, _ in list_boxes(dataset)] == list(classes)
    assert dataset.image_path(0).is_file()
    assert {path.name for path in tmp_path.iterdir()} == {"<b>.JPG", "set", "out"}


@pytest.mark.parametrize(("size", "rotation_count"), [((200, 100), 0), ((100, 200), -1)])
def test_rotated_image_is_written_in_the_orientation_of_its_labels(tmp_path, size, rotation_count):
    write_image(tmp_path / "a.png", exif=make_exif(6))
    output_path, _ = run_convert(
        tmp_path, "yolo", write_coco_file(tmp_path / "a.json", {"a.png": [("cat", CAT)]}, size=size)
    )
    with Image.open(output_path / "images/train/a.png") as written:
        assert not written.getexif()
        assert np.array_equal(written, np.rot90(np.asarray(make_image()), rotation_count))


def test_images_are_copied_unless_link_is_set(tmp_path, sources):
    for link in (False, True):
        convert(load(sources[0]), "voc", tmp_path / str(link), link=link)
        assert (tmp_path / f"{link}/JPEGImages/a.jpg").samefile(tmp_path / "cats/a.jpg") == link


def test_boxes_are_clipped_or_skipped(tmp_path):
    write_image(tmp_path / "a.jpg")
    path = write_coco_file(tmp_path / "a.json", {"a.jpg": [("cat", [150, -10, 100, 60]), ("cat", [5, 5, 0, 0])]})
    output_path, _ = run_convert(tmp_path, "yolo", path)
    assert np.loadtxt(output_path / "labels/train/a.txt").tolist() == [0, 0.875, 0.25, 0.25, 0.5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing --to yolo -o out", "missing: no such file"),
        ("invalid --to coco -o out", "a.xml: cannot be read as XML"),
        ("voc --to voc -o voc", "already exists"),
        ("voc --to coco -o names.txt", "already exists"),
        ("voc --val voc --to lvis -o out", "contains one subset"),
        ("names.txt --to yolo -o out", "no images"),
        ("runs.json --to voc --masks -o out", "a.jpg: a mask is invalid"),
        ("oversized.json --to yolo --masks -o out", "limit of 178,956,970 pixels"),
        ("control.json --to voc -o out", "XML cannot store"),
    ],
)
def test_invalid_input_is_rejected_and_nothing_is_written(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_voc_dataset(tmp_path / "voc")
    write_file(tmp_path / "invalid/a.xml", "<annotation>")
    write_file(tmp_path / "names.txt", "cat")
    write_image(tmp_path / "a.jpg")
    write_coco_file(tmp_path / "control.json", {"a.jpg": []}, classes=("a\x01",))
    for name, size in (("runs", [4, 4]), ("oversized", [10**5, 10**5])):
        fields = {"segmentation": {"size": size, "counts": [3, 200]}, "area": 1}
        write_coco_file(tmp_path / f"{name}.json", {"a.jpg": [("cat", CAT, fields)]})
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    result = run_cli("convert", *arguments.split())
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr.splitlines()[-1]
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_coco_output_without_json_suffix_logs_a_warning(tmp_path):
    result = run_cli("convert", write_voc_dataset(tmp_path / "voc"), "--to", "coco", "-o", tmp_path / "out")
    assert result.exit_code == 0 and "ends in .json" in result.stderr


def test_convert_accepts_paths_and_reads_val_as_the_validation_subset(tmp_path):
    voc = write_voc_dataset(tmp_path / "voc", "abc", trainval="ab", test="c")
    summary = convert(str(voc), "yolo", tmp_path / "yolo", val=voc)
    assert summary == ConversionSummary(images=3, classes=1, instances=3, images_with_unknown_classes=0)
    assert repr(summary) == "ConversionSummary(images=3, classes=1, instances=3, images_with_unknown_classes=0)"
    assert (join_stems(load(tmp_path / "yolo")), join_stems(load(tmp_path / "yolo", role="val"))) == ("ab", "c")


def test_empty_validation_dataset_is_not_treated_as_none(tmp_path, sources):
    empty = load(sources[0]).select([])
    with pytest.raises(LabelsetsError, match="contains one subset"):
        convert(sources[0], "coco", tmp_path / "out.json", val=empty)
    with pytest.raises(LabelsetsError, match="no images"):
        convert(sources[0], "yolo", tmp_path / "out", val=empty)


@pytest.mark.parametrize("to", ["png", "open_images"])
def test_format_without_a_writer_is_rejected(tmp_path, sources, to):
    with pytest.raises(LabelsetsError, match=f"cannot convert to '{to}'; choose from coco, lvis, voc, yolo$"):
        convert(sources[0], to, tmp_path / "out")
