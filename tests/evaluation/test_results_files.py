"""Results files are read correctly however they identify images and classes, and invalid ones are rejected."""

import json

import numpy as np
import pytest
from evaluation_cases import (
    BOX_A,
    BOX_B,
    IMAGE_SIZE,
    encode_diamond,
    load_ground_truth,
    make_detections,
    make_diamond,
    make_perfect_detections,
    with_renames,
)
from PIL import Image

from labelsets import Dataset, LabelsetsError, load
from labelsets.convert import convert
from labelsets.evaluation import evaluate, read_results, write_results

BOXES = [[2, 2, 10, 10], [20, 2, 10, 10], [40, 2, 10, 10]]


def make_ground_truth(names, image_ids=(1, 2, 3), category_ids=(1, 2, 3), **options):
    """Return three images, each with one object of a different class."""
    columns = {"width": 64, "height": 48, "image": [0, 1, 2], "label": [0, 1, 2], "box": BOXES}
    extra = [{"id": id_} for id_ in category_ids]
    return Dataset.from_columns(
        name="a",
        classes=["ant", "bee", "cat"],
        file_name=names,
        image_id=image_ids,
        class_extra=extra,
        **columns,
        **options,
    )


def compute_ap(directory, ground_truth, image_ids, category_ids=(1, 2, 3), file_names=(None,) * 3, ids=None):
    rows = zip(image_ids, category_ids, file_names, BOXES, strict=True)
    results = [{"image_id": i, "category_id": c, "file_name": f, "bbox": b, "score": 0.5} for i, c, f, b in rows]
    (directory / "results.json").write_text(json.dumps(results))
    return evaluate(ground_truth, read_results(directory / "results.json", ground_truth, ids=ids)).bbox.AP


def test_a_file_name_takes_precedence_and_then_a_string_that_equals_a_stem(tmp_path):
    ground_truth = make_ground_truth(["x/003.png", "x/001.png", "x/002.png"])
    assert compute_ap(tmp_path, ground_truth, [3, 1, 2], file_names=["003.png", "D:\\x\\001.png", "002.jpg"]) == 1
    assert compute_ap(tmp_path, ground_truth, ["003", "001", "002"]) == 1
    with pytest.raises(LabelsetsError, match=r"detection 1 is on image 009\.png, which the dataset does not have"):
        compute_ap(tmp_path, ground_truth, [1, 2, 3], file_names=["003.png", "009.png", "002.png"])


def test_ids_and_stems_that_disagree_are_an_error_unless_the_convention_is_specified(tmp_path):
    ground_truth = make_ground_truth(["3.png", "1.png", "2.png"])
    with pytest.raises(LabelsetsError, match=r"image_id 1 is both the id of 3\.png and the stem of 1\.png"):
        compute_ap(tmp_path, ground_truth, [1, 2, 3])
    assert (
        compute_ap(tmp_path, ground_truth, [1, 2, 3], ids="dataset")
        == compute_ap(tmp_path, ground_truth, [3, 1, 2], ids="ultralytics")
        == 1
    )


def test_a_file_name_that_two_images_have_needs_the_image_id(tmp_path):
    ground_truth, names = make_ground_truth(["x/a.png", "y/a.png", "b.png"]), ["a.png", "a.png", "b.png"]
    assert compute_ap(tmp_path, ground_truth, [1, 2, 3], file_names=names) == 1
    with pytest.raises(LabelsetsError, match="is the name of several images"):
        compute_ap(tmp_path, ground_truth, ["a", "a", "b"], file_names=names)


@pytest.mark.parametrize("category_ids", [(1, 3, 4), (3, 1, 2), (0, 1, 2)])
@pytest.mark.parametrize("stems", [("a", "b", "c"), ("7", "8", "9"), ("2", "3", "1")])
def test_ultralytics_results_and_written_results_on_a_yolo_export(tmp_path, category_ids, stems):
    names = [f"{stem}.png" for stem in stems]
    for name in names:
        Image.new("L", (64, 48)).save(tmp_path / name)
    convert(make_ground_truth(names, category_ids=category_ids, image_root=tmp_path), "yolo", tmp_path / "yolo")
    ground_truth = load(tmp_path / "yolo", role="val")
    order = np.argsort(ground_truth.objects.label)
    assert ground_truth.objects.box[order].round().tolist() == BOXES
    image_ids = [int(stem) if stem.isdigit() else stem for stem in stems]
    assert compute_ap(tmp_path, ground_truth, image_ids, file_names=names) == 1
    write_results(make_perfect_detections(ground_truth), ground_truth, tmp_path / "written.json")
    assert evaluate(ground_truth, read_results(tmp_path / "written.json", ground_truth)).bbox.AP == 1
    assert compute_ap(tmp_path, ground_truth, image_ids, category_ids, names) == 1
    if stems[0] != "2":
        assert (
            compute_ap(tmp_path, ground_truth, image_ids)
            == compute_ap(tmp_path, ground_truth, [1, 2, 3], category_ids)
            == 1
        )


@pytest.mark.parametrize(("category_ids", "result_ids"), [((1, 3, 4), (1, 2, 3)), ((1, 2, 3), (0, 1, 2))])
def test_category_ids_that_appear_to_be_indices_are_an_error(tmp_path, category_ids, result_ids):
    with pytest.raises(LabelsetsError, match="appear to be indices"):
        compute_ap(
            tmp_path, make_ground_truth(["a.png", "b.png", "c.png"], category_ids=category_ids), [1, 2, 3], result_ids
        )


def test_class_numbers_that_fit_the_ids_but_not_the_objects_are_an_error(tmp_path):
    ground_truth = make_ground_truth(["a.png", "b.png", "c.png"], category_ids=(2, 3, 1))
    with pytest.raises(LabelsetsError, match="appear to be indices"):
        compute_ap(tmp_path, ground_truth, "abc")
    assert (
        compute_ap(tmp_path, ground_truth, "abc", ids="ultralytics")
        == compute_ap(tmp_path, ground_truth, "abc", (0, 1, 2), ids="yolov5")
        == 1
    )


@pytest.mark.parametrize(("box", "message"), [([0.2, 0.1, 0.3, 0.3], "fractions"), ([40, 20, 60, 40], "corners")])
def test_result_boxes_in_another_format_are_an_error(tmp_path, box, message):
    (tmp_path / "d.json").write_text(json.dumps([{"image_id": 1, "category_id": 1, "bbox": box, "score": 0.5}] * 3))
    with pytest.raises(LabelsetsError, match=message):
        read_results(tmp_path / "d.json", make_ground_truth(["a.png", "b.png", "c.png"]))


def test_results_round_trip_through_a_file(tmp_path):
    ground_truth = load_ground_truth(tmp_path, ["cat", "aeroplane"], [{}, {}], [])
    detections = make_detections(["airplane", "yak"], [(0, "yak", BOX_B), (1, "airplane", BOX_A)], with_masks=True)
    write_results(with_renames(detections, aeroplane="airplane"), ground_truth, tmp_path / "out.json")
    expected = {"image_id": 1, "category_id": 2, "score": 0.1, "bbox": BOX_A, "segmentation": encode_diamond(BOX_A)}
    assert json.loads((tmp_path / "out.json").read_text()) == [expected]
    assert read_results(tmp_path / "out.json", ground_truth).masks == [encode_diamond(BOX_A)]


TRUE_POSITIVE = {"image_id": 0, "category_id": 1, "bbox": BOX_A, "score": 1}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[]", 0),
        ("\ufeff" + json.dumps([TRUE_POSITIVE]), 1),
        (json.dumps([{"image_id": "000", "category_id": "1", "bbox": list(map(str, BOX_A)), "score": "1"}]), 1),
        (json.dumps([TRUE_POSITIVE | {"image_id": "a0"}]), 1),
        (json.dumps([TRUE_POSITIVE | {"segmentation": []}, TRUE_POSITIVE | {"category_id": 5}]), 1),
        (json.dumps([TRUE_POSITIVE | {"bbox": None, "segmentation": make_diamond(BOX_A)}]), 1),
    ],
)
def test_results_from_other_tools_are_read(tmp_path, text, expected):
    ground_truth = load_ground_truth(tmp_path, ["cat"], [{}], [(0, "cat", BOX_A)])
    (tmp_path / "results.json").write_text(text, "utf-8")
    assert (
        pytest.approx(expected)
        == evaluate(ground_truth, read_results(tmp_path / "results.json", ground_truth)).bbox.AP50
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"images": []}', "such as a dataset"),
        ("[{", "not a COCO results list"),
        ('[{"image_id": 0, "category_id": 1}]', "score"),
        (json.dumps([TRUE_POSITIVE, TRUE_POSITIVE | {"image_id": 5}]), "detection 1 is on image 5"),
        (json.dumps([TRUE_POSITIVE | {"category_id": 5}]), "none of its category ids"),
        (json.dumps([TRUE_POSITIVE | {"bbox": [1, 2]}]), "four numbers"),
        (json.dumps([TRUE_POSITIVE | {"score": "nan"}]), "finite"),
        (json.dumps([TRUE_POSITIVE | {"segmentation": {"size": [2, 2], "counts": [4]}}]), "height and width"),
        (
            json.dumps([TRUE_POSITIVE | {"segmentation": {"size": [IMAGE_SIZE, IMAGE_SIZE], "counts": "\1~"}}]),
            "detection 0",
        ),
        (json.dumps([TRUE_POSITIVE | {"segmentation": {"size": [-1, 2], "counts": [4]}}]), "neither polygons nor RLE"),
        pytest.param('[{"note":' + "[" * 2_000_000, "nested too deeply", id="deep"),
        (json.dumps([TRUE_POSITIVE | {"segmentation": encode_diamond(BOX_A)}, TRUE_POSITIVE]), "detection 1 has no"),
    ],
)
def test_errors_for_invalid_results_name_the_file_and_the_cause(tmp_path, text, message):
    ground_truth = load_ground_truth(tmp_path, ["cat"], [{}], [(0, "cat", BOX_A)])
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(LabelsetsError, match=rf"results\.json: .*{message}"):
        read_results(tmp_path / "results.json", ground_truth)


def test_ground_truth_may_be_a_path(tmp_path):
    ground_truth = load_ground_truth(tmp_path, ["cat", "dog"], [{}, {}], [(1, "dog", BOX_A)])
    write_results(make_perfect_detections(ground_truth), tmp_path / "ground_truth.json", tmp_path / "results.json")
    detections = read_results(tmp_path / "results.json", str(tmp_path / "ground_truth.json"))
    assert (detections.image.tolist(), detections.label.tolist(), detections.box.tolist()) == ([1], [1], [BOX_A])
