"""`labelsets predict` with a detector."""

import json
import shutil

import pytest
from cli_helpers import get_cli_error, run_cli
from PIL import Image
from pycocotools.coco import COCO

from labelsets import Dataset, load


def test_a_directory_gives_a_coco_dataset_and_drawings(detector, unseen, tmp_path):
    input_directory, output_directory = tmp_path / "input images", tmp_path / "output"
    for row, file_name in enumerate(["a/same.png", "b/Same.png"]):
        (input_directory / file_name).parent.mkdir(parents=True)
        shutil.copy(unseen.image_path(row), input_directory / file_name)
    (input_directory / "corrupt.jpg").write_text("text")
    result = run_cli("predict", detector.directory, input_directory, "--draw", "-o", output_directory)
    assert "corrupt.jpg" in result.stderr
    assert sorted(path.name for path in output_directory.iterdir()) == ["Same_2.jpg", "predictions.json", "same.jpg"]
    coco = COCO(output_directory / "predictions.json")
    assert [image["file_name"] for image in coco.imgs.values()] == ["a/same.png", "b/Same.png"]
    assert len(coco.anns) >= 4
    for annotation in coco.anns.values():
        assert annotation["origin"] == "model"
        assert annotation["score"] >= 0.3
        assert coco.annToMask(annotation).sum() == annotation["area"]


def test_the_output_dataset_has_no_annotated_class(detector, shapes, tmp_path):
    run_cli("predict", detector.directory, shapes.image_path(0), "-o", tmp_path / "output.json")
    dataset = load(tmp_path / "output.json")
    assert len(dataset.objects)
    assert not dataset.annotated().any()


def test_a_dataset_gives_coco_results_with_the_ap_of_the_model(detector, unseen, tmp_path):
    val_path, results_path = tmp_path / "val.json", tmp_path / "results.json"
    unseen.select(range(20, 30)).save(val_path)
    run_cli("predict", detector.directory, val_path, "-o", results_path)
    assert {result["image_id"] for result in json.loads(results_path.read_text())} == set(range(21, 31))
    model_scores = json.loads(run_cli("eval", val_path, "--model", detector.directory, "--json").stdout)
    results_scores = json.loads(run_cli("eval", val_path, "--results", results_path, "--json").stdout)
    for iou_type in ("bbox", "segm"):
        assert model_scores[iou_type]["AP"] > 0.3
        assert results_scores[iou_type]["AP"] == pytest.approx(model_scores[iou_type]["AP"], abs=2e-3)


@pytest.mark.parametrize(
    ("input_name", "message"),
    [("empty", "contains no images"), ("corrupt.jpg", "not an image"), ("missing.jpg", "no such file")],
)
def test_an_invalid_input_gives_one_error_and_no_output(detector, input_name, message, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "corrupt.jpg").write_text("text")
    options = ("--draw", "-o", tmp_path / "output.json")
    assert message in get_cli_error("predict", detector.directory, tmp_path / input_name, *options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["corrupt.jpg", "empty"]


def test_a_file_name_with_a_parent_component_is_drawn_inside_the_output_directory(detector, tmp_path):
    image_path, image_root = tmp_path / "x.jpg", tmp_path / "images"
    image_root.mkdir()
    Image.new("RGB", (8, 8)).save(image_path)
    original_bytes = image_path.read_bytes()
    Dataset.from_columns(
        name="a", classes=detector.classes, file_name=["../x.jpg"], width=8, height=8, image_root=image_root
    ).save(tmp_path / "dataset.json")
    run_cli("predict", detector.directory, tmp_path / "dataset.json", "--draw", "-o", tmp_path / "output")
    assert (tmp_path / "output" / "x.jpg").exists()
    assert image_path.read_bytes() == original_bytes
