import json
import logging
import tracemalloc

import numpy as np
import pytest
from cli_helpers import run_cli
from evaluation_cases import (
    BOX_A,
    BOX_B,
    BOX_C,
    IMAGE_SIZE,
    encode_diamond,
    load_ground_truth,
    make_detections,
    make_diamond,
    make_perfect_detections,
    with_renames,
    write_json,
)
from labelsets.cli.scores import print_scores
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from labelsets import Dataset, LabelsetsError, load
from labelsets.evaluation import average_precision, ensure_no_model_labels, evaluate, read_results, write_results
from labelsets.split import split


def make_random_case(seed):
    """Include crowds, all sizes, tied scores, unordered ids, and over 100 detections of one class in one image."""
    rng = np.random.default_rng(seed)
    image_ids = rng.permutation(100)[:8].tolist()
    objects, results = [], []
    for index in range(60):
        box = [*rng.uniform(0, 100, 2).round(1).tolist(), *(2 ** rng.uniform(3.5, 7.2, 2)).round(1).tolist()]
        ids = {"image_id": image_ids[rng.integers(7)], "category_id": int(rng.choice([0, 3, 7]))}
        geometry = {"bbox": box, "segmentation": make_diamond(box), "area": box[2] * box[3] / 2}
        objects.append({"id": index + 1, "iscrowd": int(rng.random() < 0.1), **ids, **geometry})
        for _ in range(120 if index == 0 else rng.integers(4)):
            jittered_box = np.abs(box + rng.normal(0, 3, 4)).round(1).tolist()
            wrong_class = {"category_id": int(rng.choice([0, 3, 9]))} if rng.random() < 0.1 else {}
            geometry = {
                "bbox": jittered_box,
                "segmentation": encode_diamond(jittered_box),
                "score": round(rng.random(), 1),
            }
            results.append({**ids, **geometry, **wrong_class})
    document = {
        "info": {},
        "images": [
            {"id": id_, "file_name": f"{id_}.jpg", "width": IMAGE_SIZE, "height": IMAGE_SIZE} for id_ in image_ids
        ],
        "categories": [{"id": id_, "name": f"class {id_}"} for id_ in (7, 0, 3, 9)],
        "annotations": objects,
    }
    return document, results


def run_pycocotools(ground_truth_path, results_path, iou_type, images=None, categories=None):
    coco = COCO(str(ground_truth_path))
    evaluator = COCOeval(coco, coco.loadRes(str(results_path)), iou_type)
    evaluator.params.imgIds = images or evaluator.params.imgIds
    evaluator.params.catIds = categories or evaluator.params.catIds
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator.stats[:6].tolist()


@pytest.mark.parametrize("omitted_key", ["segmentation", "bbox", None])
@pytest.mark.parametrize("seed", range(2))
def test_ap_on_fully_labeled_ground_truth_equals_pycocotools(tmp_path, seed, omitted_key):
    document, results = make_random_case(seed)
    results = [{key: value for key, value in result.items() if key != omitted_key} for result in results]
    paths = write_json(tmp_path / "ground_truth.json", document), write_json(tmp_path / "results.json", results)
    ground_truth = load(paths[0], role="val")
    scores = evaluate(ground_truth, read_results(paths[1], ground_truth)).to_json()
    assert list(scores) == (["bbox"] if omitted_key == "segmentation" else ["bbox", "segm"])
    for iou_type, table in scores.items():
        expected = run_pycocotools(*paths, iou_type)
        metrics = [table["AP"], table["AP50"], table["AP75"], *table["per_size"].values()]
        assert [-1 if value is None else value for value in metrics] == pytest.approx(expected, abs=1e-12)
        assert table["per_class"]["class 9"] is None


@pytest.mark.parametrize("seed", range(3))
def test_class_ap_equals_pycocotools_on_the_images_that_annotate_the_class(tmp_path, seed):
    document, results = make_random_case(seed)
    full_paths = write_json(tmp_path / "full.json", document), write_json(tmp_path / "results.json", results)
    images_by_class = {0: document["images"][:5], 3: document["images"][2:], 7: document["images"][::2]}
    for image in document["images"]:
        image["annotated_classes"] = [f"class {id_}" for id_, images in images_by_class.items() if image in images]
    ids = {id_: [image["id"] for image in images] for id_, images in images_by_class.items()}
    document["annotations"] = [a for a in document["annotations"] if a["image_id"] in ids[a["category_id"]]]
    ground_truth = load(write_json(tmp_path / "partial.json", document), role="val")
    scores = evaluate(ground_truth, read_results(full_paths[1], ground_truth))
    for id_ in ids:
        assert scores.bbox.per_class[f"class {id_}"] == pytest.approx(
            run_pycocotools(*full_paths, "bbox", ids[id_], [id_])[0]
        )


def test_a_perfect_detector_scores_one_on_a_partially_labeled_dataset(tmp_path):
    label_sets = [{"name": "cats", "classes": ["cat"]}, {"name": "dogs", "classes": ["dog"]}]
    images = [{"label_set": "cats"}, {"label_set": "dogs"}]
    ground_truth = load_ground_truth(
        tmp_path, ["cat", "dog"], images, [(0, "cat", BOX_A), (1, "dog", BOX_A)], label_sets=label_sets
    )
    detections = make_detections(
        ["dog", "cat"], [(0, "dog", BOX_B), (1, "cat", BOX_B), (0, "cat", BOX_A), (1, "dog", BOX_A)]
    )
    assert evaluate(ground_truth, detections).bbox.per_label_set == {"cats": 1, "dogs": 1}
    assert pytest.approx(0.5) == evaluate(ground_truth.with_annotated(ground_truth.classes), detections).bbox.AP


def test_an_incomplete_class_counts_true_positives_and_false_negatives_but_no_false_positives(tmp_path):
    images = [{"annotated_classes": [], "incomplete_classes": ["cat"]}]
    ground_truth = load_ground_truth(tmp_path, ["cat"], images, [(0, "cat", BOX_A), (0, "cat", BOX_C)])
    detections = make_detections(["cat"], [(0, "cat", BOX_B), (0, "cat", BOX_A)])
    assert pytest.approx(51 / 101) == evaluate(ground_truth, detections).bbox.AP  # precision 1 up to recall 0.5


@pytest.mark.parametrize(
    ("false_positive_class", "count", "expected"), [("cat", 199, 1 / 200), ("dog", 299, 1), ("dog", 300, 0)]
)
def test_lvis_keeps_300_detections_per_image_regardless_of_class(tmp_path, false_positive_class, count, expected):
    images = [{"neg_category_ids": [], "not_exhaustive_category_ids": []}]
    ground_truth = load_ground_truth(tmp_path, ["cat", "dog"], images, [(0, "cat", BOX_A)], category={"frequency": "r"})
    scores = evaluate(
        ground_truth, make_detections(["cat", "dog"], [(0, false_positive_class, BOX_B)] * count + [(0, "cat", BOX_A)])
    )
    assert scores.bbox.per_frequency == {"rare": pytest.approx(expected), "common": None, "frequent": None}


def test_classes_are_matched_by_name_and_an_unknown_class_scores_zero(tmp_path, caplog):
    ground_truth = load_ground_truth(
        tmp_path, ["Dining Table", "cat"], [{}], [(0, "Dining Table", BOX_A), (0, "cat", BOX_B)]
    )
    detections = make_detections(["yak", "diningtable"], [(0, "yak", BOX_B), (0, "diningtable", BOX_A)])
    with caplog.at_level(logging.WARNING):
        scores = evaluate(ground_truth, detections, label_sets={"home": ["diningtable", "yak"], "wild": ["yak"]}).bbox
    assert scores.per_class == pytest.approx({"Dining Table": 1, "cat": 0})
    assert scores.per_label_set == {"home": pytest.approx(1), "wild": None}
    assert "score 0: cat" in caplog.text
    with pytest.raises(LabelsetsError, match="no name in common"):
        evaluate(ground_truth, make_detections(["yak"], []))


def test_classes_merged_by_renames_are_evaluated_only_where_all_were_annotated(tmp_path):
    images = [{}, {"annotated_classes": ["car"]}]
    ground_truth = load_ground_truth(
        tmp_path, ["car", "truck"], images, [(0, "car", BOX_A), (0, "truck", BOX_B), (1, "car", BOX_A)]
    )
    detections = make_detections(["vehicle"], [(image, "vehicle", box) for image in (1, 0) for box in (BOX_B, BOX_A)])
    scores = evaluate(ground_truth, with_renames(detections, car="vehicle", Truck="vehicle")).bbox
    assert (scores.per_class, scores.instances) == (pytest.approx({"vehicle": 1}), {"vehicle": 3})


def test_a_renamed_class_whose_original_name_another_source_kept(tmp_path):
    detections = make_detections(["computer mouse", "Mouse"], [(0, "computer mouse", BOX_A), (0, "Mouse", BOX_B)])
    detections = with_renames(detections, mouse="computer mouse")
    one_class = load_ground_truth(tmp_path, ["mouse"], [{}], [(0, "mouse", BOX_A)])
    assert evaluate(one_class, detections).bbox.per_class == pytest.approx({"mouse": 1})
    two_classes = load_ground_truth(
        tmp_path, ["Mouse", "Computer mouse"], [{}], [(0, "Computer mouse", BOX_A), (0, "Mouse", BOX_B)]
    )
    assert evaluate(two_classes, detections).bbox.per_class == pytest.approx({"Mouse": 1, "Computer mouse": 1})


def test_box_only_objects_cause_no_false_negatives_or_false_positives_in_mask_ap(tmp_path):
    objects = [(0, "cat", BOX_A, {"segmentation": make_diamond(BOX_A)}), (0, "cat", BOX_B, {"segmentation": []})]
    ground_truth = load_ground_truth(tmp_path, ["cat"], [{}, {}], [*objects, (1, "cat", BOX_A)])
    rows = [(1, "cat", BOX_C), (0, "cat", BOX_B), (0, "cat", BOX_A)]
    scores = evaluate(ground_truth, make_detections(["cat"], rows, with_masks=True)).segm
    assert (scores.AP, scores.instances) == (pytest.approx(1), {"cat": 1})
    with_false_positive = make_detections(["cat"], [(0, "cat", BOX_C), *rows], with_masks=True)
    assert pytest.approx(0.5) == evaluate(ground_truth, with_false_positive).segm.AP


def test_ground_truth_without_masks_has_no_mask_ap(tmp_path):
    ground_truth = load_ground_truth(tmp_path, ["cat"], [{}], [(0, "cat", BOX_A)])
    assert evaluate(ground_truth, make_detections(["cat"], [(0, "cat", BOX_A)], with_masks=True)).segm is None


def test_model_labels_are_rejected_unless_trusted(tmp_path):
    ground_truth = load_ground_truth(tmp_path, ["cat"], [{}], [(0, "cat", BOX_A, {"origin": "model", "score": 0.9})])
    detections = make_detections(["cat"], [(0, "cat", BOX_A)])
    with pytest.raises(LabelsetsError, match="model-labeled"):
        evaluate(ground_truth, detections)
    assert pytest.approx(1) == evaluate(ground_truth, detections, trust_model_labels=True).bbox.AP


def test_printed_scores_are_percentages_and_names_are_not_parsed_as_markup(tmp_path, capsys):
    ground_truth = load_ground_truth(tmp_path, ["[red]cat"], [{}], [(0, "[red]cat", BOX_A)])
    print_scores(
        evaluate(ground_truth, make_detections(["[red]cat"], [(0, "[red]cat", BOX_B), (0, "[red]cat", BOX_A)]))
    )
    assert ["[red]cat", "1", "50.0", "50.0"] in [line.split() for line in capsys.readouterr().out.splitlines()]


def test_ground_truth_may_be_a_path_and_is_loaded_as_validation_data(tmp_path):
    ground_truth = load_ground_truth(tmp_path, ["cat", "dog"], [{}, {}], [(0, "cat", BOX_A), (1, "dog", BOX_B)])
    detections, path = make_perfect_detections(ground_truth), tmp_path / "ground_truth.json"
    assert evaluate(path, detections) == evaluate(str(path), detections) == evaluate(ground_truth, detections)
    ensure_no_model_labels(path)
    split(ground_truth, mode="disjoint", parts=2).save(tmp_path / "split")
    with pytest.raises(LabelsetsError, match="no validation parts"):
        evaluate(tmp_path / "split", detections)


def test_scores_have_short_reprs(tmp_path):
    ground_truth = load_ground_truth(
        tmp_path, ["cat"], [{}, {}], [(0, "cat", BOX_A, {"segmentation": make_diamond(BOX_A)})]
    )
    scores = evaluate(ground_truth, make_detections(["cat"], [(0, "cat", BOX_B), (0, "cat", BOX_A)], with_masks=True))
    assert repr(scores) == "<Scores: box AP 0.500, mask AP 0.500; 2 images>"
    assert repr(scores.bbox) == "<AveragePrecision: AP 0.500, AP50 0.500; 2 images>"
    without_objects = ground_truth.select(object_rows=[])
    assert repr(evaluate(without_objects, make_detections(["cat"], []))) == "<Scores: box AP undefined; 2 images>"


def make_dense_ground_truth(count, **category):
    box = [[index % 30 * 8, index // 30 * 8, 6, 6] for index in range(count)]
    columns = {"width": 256, "height": 256, "image": [0] * count, "label": [0] * count, "box": box}
    return Dataset.from_columns(name="a", classes=["cell"], file_name=["a.png"], class_extra=[category], **columns)


@pytest.mark.parametrize(
    ("count", "category", "limit"),
    [
        (40, {}, 100),
        (170, {}, 170),
        (600, {"frequency": "f"}, 600),
        (600, {"frequency": "f", "synset": "cell.n.02"}, 300),
    ],
)
def test_the_limit_covers_the_densest_image_except_in_lvis_itself(count, category, limit):
    ground_truth = make_dense_ground_truth(count, **category)
    scores = evaluate(ground_truth, make_perfect_detections(ground_truth)).bbox
    assert (scores.max_detections, scores.AP) == (limit, pytest.approx(1 if limit >= count else 51 / 101))


def test_max_detections_sets_the_limit(tmp_path):
    ground_truth = make_dense_ground_truth(200)
    ground_truth.save(tmp_path / "a.json")
    write_results(make_perfect_detections(ground_truth), ground_truth, tmp_path / "d.json")
    result = run_cli("eval", tmp_path / "a.json", "--results", tmp_path / "d.json", "--max-detections", 50, "--json")
    assert json.loads(result.stdout)["bbox"]["AP"] == pytest.approx(26 / 101)


@pytest.mark.parametrize("box", [[0, 0, 0, 0], [5, 5, 0, 9], [np.nan] * 4])
def test_a_box_without_area_is_not_a_false_negative(box):
    ground_truth = make_dense_ground_truth(1)
    scores = evaluate(ground_truth.with_objects([0], [0], [box], None), make_perfect_detections(ground_truth)).bbox
    assert (scores.AP, scores.instances) == (1, {"cell": 1})


def test_many_classes_are_evaluated_in_chunks_with_little_memory(monkeypatch):
    monkeypatch.setattr(average_precision, "CLASSES_PER_CHUNK", 64)
    rows = np.arange(3000)
    names = [str(row) for row in rows]
    columns = {"width": 64, "height": 48, "image": rows, "label": rows, "box": [[2, 2, 10, 10]] * 3000}
    ground_truth = Dataset.from_columns(name="a", classes=names, file_name=names, **columns)
    detections = make_perfect_detections(ground_truth).select(rows % 3 > 0)
    tracemalloc.start()
    scores = evaluate(ground_truth, detections).bbox
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert list(scores.per_class.values()) == [0, 1, 1] * 1000
    assert peak < 20e6  # the precision curves of all the classes would take 97 MB
