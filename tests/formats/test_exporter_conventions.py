"""Each annotation tool's conventions are either read as the annotator intended, or rejected."""

import json
import logging

import numpy as np
import pytest
from cli_helpers import run_cli
from format_samples import (
    list_boxes,
    make_exif,
    make_object_xml,
    make_voc_xml,
    write_coco_file,
    write_file,
    write_image,
)
from PIL import Image
from pycocotools.coco import COCO

from labelsets import LabelsetsError, load
from labelsets.check import check
from labelsets.convert import convert
from labelsets.images.io import read_image

BOX, POLYGON = [30, 20, 40, 20], [30, 20, 70, 20, 70, 40, 30, 40]
DEFAULT_FIELDS = {"area": 800, "iscrowd": 0}
RLE = {"size": [100, 200], "counts": [3020, *[20, 80] * 39, 20, 13060]}


def round_trip_object(directory, box=BOX, **fields):
    """Return the dataset read from a file with one annotation, and the pycocotools reading of its saved copy."""
    write_image(directory / "a.jpg")
    dataset = load(write_coco_file(directory / "in.json", {"a.jpg": [("cat", box, DEFAULT_FIELDS | fields)]}))
    dataset.save(directory / "out.json")
    reloaded = load(directory / "out.json")
    assert (list_boxes(reloaded), reloaded.objects.crowd.tolist()) == (
        list_boxes(dataset),
        dataset.objects.crowd.tolist(),
    )
    return dataset, COCO(directory / "out.json")


@pytest.mark.parametrize(
    ("fields", "is_crowd"),
    [
        ({"ignore": 1}, True),
        ({"ignore": "true", "iscrowd": None}, True),
        ({"ignore": "0"}, False),
        ({"iscrowd": 1, "segmentation": RLE}, True),
        ({"iscrowd": 1, "segmentation": RLE, "attributes": {"occluded": False}}, False),
        ({"iscrowd": 1, "segmentation": RLE, "attributes": {"is_crowd": True}}, True),
        ({"iscrowd": 1, "segmentation": RLE, "attributes": {}, "ignore": 1}, True),
        ({"iscrowd": 1, "segmentation": [POLYGON], "attributes": {"occluded": False}}, True),
    ],
)
def test_ignore_flags_mark_crowds(tmp_path, fields, is_crowd):
    dataset, coco = round_trip_object(tmp_path, **fields)
    assert dataset.objects.crowd.tolist() == [is_crowd] == [coco.anns[1]["iscrowd"]]
    assert [finding.detail for finding in check(dataset).get_findings("ignored_class")] == ["cat"] * is_crowd


@pytest.mark.parametrize(
    ("box", "fields"),
    [
        ({"x": 30, "y": 20, "w": 40, "h": "20"}, {}),
        ({"xmin": 30, "ymin": 20, "xmax": 70, "ymax": 40}, {}),
        ([70, 40, -40, -20], {}),
        (BOX, {"area": 0}),
        ([0, 0, 0, 0], {"area": 0, "segmentation": [POLYGON]}),
        ([0, 0, 0, 0], {"segmentation": RLE}),
        (BOX, {"segmentation": POLYGON}),
        (BOX, {"segmentation": [[1, 2, 3, 4], POLYGON]}),
        ([40, 10, 20, 40], {"segmentation": [], "attributes": {"rotation": 270.0}}),
        (BOX, {"segmentation": [POLYGON], "attributes": {"rotation": 45}}),
    ],
)
def test_coco_geometry_is_read_and_written_in_standard_form(tmp_path, box, fields):
    _, coco = round_trip_object(tmp_path, box, **fields)
    assert (coco.anns[1]["bbox"], coco.anns[1]["area"]) == (BOX, 800)
    if "segmentation" in fields:
        assert coco.annToMask(coco.anns[1])[20:40, 30:70].sum() == coco.annToMask(coco.anns[1]).sum() == 800


def test_rotation_is_clockwise_and_applied_once(tmp_path):
    dataset, _ = round_trip_object(tmp_path, [40, 49, 40, 2], attributes={"rotation": 30})
    assert dataset.segmentation(0)[0][2:4] == pytest.approx([60 + 17.32 + 0.5, 50 + 10 - 0.866], abs=0.01)
    run_cli("weaken", tmp_path / "in.json", "--to", "boxes", "-o", tmp_path / "boxes.json")
    assert list_boxes(load(tmp_path / "boxes.json")) == list_boxes(dataset)


@pytest.mark.parametrize("first_id", [0, 1])
def test_off_by_one_category_ids_are_rejected(tmp_path, first_id):
    categories = [{"id": first_id + index, "name": name} for index, name in enumerate(["cat", "dog"])]
    objects = [("cat", BOX, {"category_id": 1 - first_id + index}) for index in range(2)]
    with pytest.raises(LabelsetsError, match=f"categories count from {first_id}"):
        load(write_coco_file(tmp_path / "a.json", {"a.jpg": objects}, categories=categories))


BOXES_XYXY = [[120, 50, 190, 90], [100, 10, 160, 60], [20, 60, 50, 95], [5, 5, 30, 30]]


@pytest.mark.parametrize(
    ("objects", "expected"),
    [
        ([("cat", [0.1, 0.2, 0.5, 0.25])], "fractions"),
        ([("cat", [30, 20, 70, 40], {"segmentation": [POLYGON]})], "corners"),
        ([("cat", [30, 20, 70, 40], DEFAULT_FIELDS)], "corners"),
        ([("cat", box) for box in BOXES_XYXY], "corners"),
        ([("cat", [50, 30, 40, 20], {"segmentation": [POLYGON]})], "centers"),
        ([("cat", [offset, offset, 190, 90]) for offset in range(20)], None),
        ([("cat", [0, 0, 1, 1]), ("cat", [180, 80, 40, 40])], None),
    ],
)
def test_boxes_in_another_convention_are_a_fault(tmp_path, objects, expected):
    write_image(tmp_path / "a.jpg")
    path = write_coco_file(tmp_path / "a.json", {"a.jpg": objects})
    faults = json.loads(run_cli("check", path, "--json").stdout)["faults"]
    assert [(fault["kind"], expected in fault["detail"]) for fault in faults] == [("box_format", True)] * bool(expected)
    assert run_cli("convert", path, "--to", "yolo", "-o", tmp_path / "yolo").exit_code == bool(expected)
    assert (tmp_path / "yolo").exists() != bool(expected)


def load_voc(directory, *objects, size=(200, 100)):
    write_image(directory / "JPEGImages/a.jpg")
    write_file(directory / "Annotations/a.xml", make_voc_xml(*objects, size=size))
    return load(directory)


def test_voc_zero_based_coordinates_are_detected(tmp_path):
    dataset = load_voc(tmp_path, make_object_xml(box_xyxy=(0, 0, 15, 25)), make_object_xml(box_xyxy=(30, 20, 70, 40)))
    assert dataset.objects.box.tolist() == [[0, 0, 15, 25], BOX]
    dataset = load_voc(tmp_path, make_object_xml(box_xyxy=(0, 1, 15, 25)), make_object_xml(box_xyxy=(1, 21, 70, 40)))
    assert dataset.objects.box.tolist() == [[0, 0, 15, 25], [0, 20, 70, 20]]


def test_voc_polygons_and_rotations_are_masks(tmp_path):
    vertices = np.reshape(POLYGON, (4, 2))
    numbered = "".join(f"<x{n}>{x}</x{n}><y{n}>{y}</y{n}>" for n, (x, y) in enumerate(vertices, 1))
    nested = "".join(f"<pt><x>{x}</x><y>{y}</y></pt>" for x, y in vertices)
    rotation = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    dataset = load_voc(
        tmp_path,
        make_object_xml(box_xyxy=(31, 21, 70, 40), more=f"<polygon>{numbered}</polygon>"),
        f"<object><name>cat</name><polygon>{nested}</polygon></object>",
        make_object_xml(box_xyxy=(41, 11, 60, 50), more=rotation),
        make_object_xml(),
    )
    assert [dataset.segmentation(row) for row in (0, 1, 3)] == [[POLYGON], [POLYGON], None]
    assert dataset.objects.box[:3].tolist() == [BOX] * 3
    assert dataset.segmentation(2) == [POLYGON[2:] + POLYGON[:2]]


def test_voc_deleted_objects_and_invalid_text_are_skipped(tmp_path):
    attribute = "<attributes><attribute><name>rotation</name><value>left</value></attribute></attributes>"
    content = make_voc_xml(
        make_object_xml("dog", more="<deleted>1</deleted>"),
        make_object_xml(
            box_xyxy=(31, 21, 70, 40), more=f"{attribute}<polygon><x1/><y1/></polygon><path>R&D;\x02</path>"
        ),
    )
    write_file(tmp_path / "a.xml", f'\ufeff\n<?xml version="1.0"?>{content}end')
    assert list_boxes(load(tmp_path)) == [("a.jpg", "cat", BOX)]


def test_voc_tags_in_one_file_do_not_affect_another_file(tmp_path):
    write_file(tmp_path / "a.xml", make_voc_xml(make_object_xml(more="<difficulty>0</difficulty>")))
    write_file(tmp_path / "b.xml", make_voc_xml(make_object_xml(more="<difficult>1</difficult>")))
    assert load(tmp_path).objects.crowd.tolist() == [False, True]


@pytest.mark.parametrize(
    ("declared_size", "box_xyxy"),
    [((400, 200), (31, 21, 70, 40)), ((50, 30), (31, 21, 70, 40)), ((199, 100), (31, 21, 70, 40))],
)
def test_actual_image_size_overrides_an_incorrect_declared_size(tmp_path, declared_size, box_xyxy):
    convert(load_voc(tmp_path, make_object_xml(box_xyxy=box_xyxy), size=declared_size), "yolo", tmp_path / "yolo")
    assert (tmp_path / "yolo/labels/train/a.txt").read_text() == "0 0.250000 0.300000 0.200000 0.200000\n"
    assert "declared {}×{}".format(*declared_size) in run_cli("check", tmp_path).stdout


@pytest.mark.parametrize(
    ("declared_size", "box_xyxy"), [((400, 200), (231, 21, 370, 40)), ((100, 50), (31, 21, 70, 40))]
)
@pytest.mark.parametrize("to", ["yolo", "coco"])
def test_incorrect_size_is_rejected_if_the_boxes_may_refer_to_it(tmp_path, declared_size, box_xyxy, to):
    with pytest.raises(LabelsetsError, match=r"declares {}×{} for .*a\.jpg, which is 200×100".format(*declared_size)):
        convert(load_voc(tmp_path, make_object_xml(box_xyxy=box_xyxy), size=declared_size), to, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_convert_repairs_one_incorrect_size_among_many(tmp_path):
    for index in range(70):
        write_image(tmp_path / f"{index:02}.jpg", size=(100, 50) if index == 1 else (200, 100))
    path = write_coco_file(tmp_path / "a.json", {f"{index:02}.jpg": [("cat", BOX)] for index in range(70)})
    convert(load(path), "yolo", tmp_path / "yolo")
    assert (tmp_path / "yolo/labels/train/01.txt").read_text() == "0 0.500000 0.600000 0.400000 0.400000\n"


@pytest.mark.parametrize(
    ("extra_values", "extra_config"),
    [
        ("12", ""),
        ("0.2 0.3 2", ""),
        ("0.2 0.3 1 0 0 0", ""),
        ("0.2 0.3 2 0.25 0.3 2 5", ""),
        ("0.2 0.3 2.0 0 0 0", ""),
        ("0.2 0.3 1 " * 17, ""),
        ("0.2 0.3 0.25 0.3 0.3 0.35", "kpt_shape: [3, 2]"),
    ],
)
def test_yolo_keypoints_and_track_ids_do_not_affect_the_box(tmp_path, extra_values, extra_config):
    write_image(tmp_path / "images/train/a.jpg")
    write_file(tmp_path / "labels/train/a.txt", f"0 0.25 0.3 0.2 0.2 {extra_values}")
    write_file(tmp_path / "labels/train/classes.txt", "cat")
    write_file(tmp_path / "data.yaml", f"train: images/train\nnames: [cat]\n{extra_config}")
    dataset = load(tmp_path / "images/train")
    assert (list_boxes(dataset), dataset.segmentation(0)) == ([("a.jpg", "cat", BOX)], None)


@pytest.mark.parametrize("track_id", ["", "4"])
def test_yolo_polygon_on_the_image_border_is_not_read_as_keypoints(tmp_path, track_id):
    write_image(tmp_path / "images/a.jpg")
    write_file(tmp_path / "labels/a.txt", f"0 0.5 0.5 0.9 0.1 1 0.5 1 1 0.5 1 {track_id}")
    dataset = load(write_file(tmp_path / "data.yaml", "train: images\nnames: [cat]"))
    assert dataset.segmentation(0) == [[100, 50, 180, 10, 200, 50, 200, 100, 100, 100]]


def test_pose_config_of_another_dataset_does_not_apply(tmp_path):
    write_file(tmp_path / "hands.yaml", "train: hands/images\nnames: [hand]\nkpt_shape: [2, 2]")
    write_image(tmp_path / "pets/images/a.jpg")
    write_file(tmp_path / "pets/labels/a.txt", "0 0.15 0.2 0.35 0.2 0.35 0.4 0.15 0.4")
    write_file(tmp_path / "pets/classes.txt", "cat")
    assert load(tmp_path / "pets").segmentation(0) == [POLYGON]
    write_file(tmp_path / "pets/labels/a.txt", "0 0.25 0.3 0.2 0.2 0.9 2")
    with pytest.raises(LabelsetsError, match="tracker's output with a score"):
        load(tmp_path / "pets")


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("width", [100, 200])
def test_open_images_boxes_follow_the_exif_orientation(tmp_path, orientation, width):
    pixels = np.zeros((100, width), np.uint8)
    pixels[20:30, width // 10 : width * 4 // 10] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=make_exif(orientation))
    dataset = load(write_file(tmp_path / "boxes.csv", "ImageID,LabelName,XMin,XMax,YMin,YMax\na,cat,0.1,0.4,0.2,0.3\n"))
    left, top, right, bottom = read_image(
        dataset.image_path(0), (dataset.images.width[0], dataset.images.height[0])
    ).getbbox()
    assert dataset.objects.box.tolist() == [[left, top, right - left, bottom - top]]


def test_yolo_export_writes_portable_images_and_logs_skipped_annotations(tmp_path, caplog):
    caplog.set_level(logging.WARNING)
    formats = {"a.gif": "GIF", "b.jfif": "JPEG", "c.ppm": "PPM", "d.jpg": "GIF", "e.webp": "WEBP"}
    for name, image_format in formats.items():
        write_image(tmp_path / name, format=image_format)
    fields = {"keypoints": [35, 25, 2], "segmentation": [POLYGON]}
    objects = [("cat", BOX, fields), ("cat", [1, 1, 9, 9])]
    path = write_coco_file(tmp_path / "a.json", dict.fromkeys(formats, objects))
    convert(load(path), "yolo", tmp_path / "yolo")
    written = {path.name: Image.open(path).format for path in (tmp_path / "yolo/images/train").iterdir()}
    assert written == {"a.png": "PNG", "b.jpg": "JPEG", "c.png": "PNG", "d.png": "PNG", "e.webp": "WEBP"}
    assert "keypoints are skipped: 5" in caplog.text and "Masks skipped: 5" in caplog.text
    assert len(load(tmp_path / "yolo").objects) == 10
