"""Complete a split dataset from another detector's COCO results file, without torch.

Each of 40 images has one cat and three dogs. The split annotates cats in 20 images, and dogs in the other 20. In every
image, the detector finds the cat with a score of 0.9, one of the dogs with 0.8, and a false cat with 0.3.
"""

import json
import subprocess
import sys

import numpy as np
import pytest
from cli_helpers import get_cli_error, run_cli

from labelsets import Dataset, load
from labelsets.split import split

CAT, DOG = 0, 1
CAT_BOX, FALSE_CAT_BOX = [2, 2, 8, 8], [2, 30, 8, 8]
DOG_BOXES = [[20, 2, 8, 8], [32, 2, 8, 8], [44, 2, 8, 8]]
IMAGE_COUNT, SPLIT_SEED = 40, 13  # this seed assigns 20 images to each part

PROGRAM = """
import json, sys

from labelsets.pseudo_labels import complete_from_results

split_directory, results_path, output_path = sys.argv[1:]
completion = complete_from_results(split_directory, results_path, precision=0.9)
completion.data.save(output_path)
print(json.dumps({"summaries": completion.classes, "modules": list(sys.modules)}))
"""


def write_split(directory):
    dataset = Dataset.from_columns(
        name="pets",
        classes=["cat", "dog"],
        file_name=[f"{row}.png" for row in range(IMAGE_COUNT)],
        width=64,
        height=48,
        image=np.arange(IMAGE_COUNT).repeat(4),
        label=[CAT, DOG, DOG, DOG] * IMAGE_COUNT,
        box=[CAT_BOX, *DOG_BOXES] * IMAGE_COUNT,
    )
    split(dataset, mode="disjoint", parts=2, seed=SPLIT_SEED).save(directory)


def write_results_file(dataset, path):
    results = []
    for image_id, has_cat_labels in zip(dataset.images.id.tolist(), dataset.annotated()[:, CAT], strict=True):
        detections = [(CAT, CAT_BOX, 0.9), (DOG, DOG_BOXES[0], 0.8), (CAT, FALSE_CAT_BOX, 0.3)]
        if not has_cat_labels:  # both are discarded: one is a labeled dog, and one is below the ignore threshold
            detections += [(CAT, DOG_BOXES[1], 0.95), (CAT, [30, 30, 8, 8], 0.1)]
        results += [
            {"image_id": image_id, "category_id": dataset.category_ids[label], "bbox": box, "score": score}
            for label, box, score in detections
        ]
    path.write_text(json.dumps(results))


@pytest.fixture(scope="module")
def program_result(tmp_path_factory):
    """The split dataset, the completed dataset, and the JSON output of `PROGRAM`."""
    directory = tmp_path_factory.mktemp("results")
    paths = split_directory, results_path, output_path = [directory / n for n in ("split", "results.json", "out.json")]
    write_split(split_directory)
    dataset = load(split_directory)
    assert dataset.classes == ("cat", "dog")
    assert dataset.annotated().sum(0).tolist() == [20, 20]
    write_results_file(dataset, results_path)
    process = subprocess.run([sys.executable, "-c", PROGRAM, *paths], stdout=subprocess.PIPE, check=True)
    return dataset, load(output_path), json.loads(process.stdout)


def test_torch_and_the_engine_are_not_imported(program_result):
    *_, output = program_result
    assert "labelsets.pseudo_labels.completion" in output["modules"]
    assert not {"torch", "labelsets.engine"} & set(output["modules"])


def test_summaries_match_analytic_values(program_result):
    # For both classes, 20 of 20 detections at the top score are correct in annotated images. With one more failure and
    # minus a standard error, the precision is 20/21 - sqrt(20/21 · 1/21 / 21) = 0.906, so 20 detections are added.
    # A 21st cat, at 0.3, would lower that bound to 0.889. The 20 false cats therefore become ignore regions.
    # The recall for dogs is 20 of 60, which is below `min_recall`, so they stay in C⁻.
    *_, output = program_result
    common = {"added": 20, "calibrated_on": "unseen images", "precision": 1.0}
    assert output["summaries"] == {
        "cat": common | {"doubtful": 20, "threshold": 0.9, "recall": 1.0, "unknown": 0},
        "dog": common | {"doubtful": 0, "threshold": 0.8, "recall": 0.333, "unknown": 20},
    }


def test_each_image_gains_the_detections_of_its_missing_class(program_result):
    dataset, completed, _ = program_result
    objects, gt_count = completed.objects, len(dataset.objects)
    assert objects.model_made.tolist() == [False] * gt_count + [True] * 60
    for column in ("image", "label", "box"):
        assert np.array_equal(getattr(objects, column)[:gt_count], getattr(dataset.objects, column))

    for image_row, has_cat_labels in enumerate(dataset.annotated()[:, CAT]):
        pseudo_labels = [
            (objects.label[row], objects.box[row].tolist(), completed.field(row, "score"), objects.crowd[row])
            for row in np.flatnonzero(objects.model_made & (objects.image == image_row))
        ]
        if has_cat_labels:
            assert pseudo_labels == [(DOG, DOG_BOXES[0], 0.8, False)]
        else:
            assert sorted(pseudo_labels) == [(CAT, CAT_BOX, 0.9, False), (CAT, FALSE_CAT_BOX, 0.3, True)]


def test_class_becomes_annotated_only_at_sufficient_recall(program_result):
    dataset, completed, _ = program_result
    has_dog_labels = dataset.annotated()[:, DOG]
    assert completed.annotated()[:, CAT].all()
    assert np.array_equal(completed.annotated()[:, DOG], has_dog_labels)
    assert np.array_equal(completed.incomplete()[:, DOG], ~has_dog_labels)


@pytest.fixture
def helmets(tmp_path):
    """Two images of 100 × 50 pixels that label only helmets."""
    Dataset.from_columns(
        name="helmets",
        classes=["helmet"],
        file_name=["a.png", "b.png"],
        width=100,
        height=50,
        image=[0],
        label=[0],
        box=[CAT_BOX],
    ).save(tmp_path / "helmets.json")
    return tmp_path / "helmets.json"


def write_files(directory, contents):
    directory.mkdir()
    for name, text in contents.items():
        (directory / name).write_text(text)
    return directory


@pytest.mark.parametrize("format_name", ["coco", "yolo"])
def test_new_class_is_added_by_name_clipped_and_reported_as_uncalibrated(helmets, format_name, tmp_path):
    records = [
        {"image_id": 2, "category_id": 1, "category_name": "Person", "bbox": [80, 10, 40, 30], "score": 0.9},
        {"image_id": 2, "category_id": 2, "category_name": "car", "bbox": [0, 0, 50, 50], "score": 0.9},
    ]
    contents = {"classes.txt": "Person\ncar\n", "b.txt": "0 1 0.5 0.4 0.6 0.9\r\n\r\n1 0.25 0.5 0.5 1 0.9"}
    directory = write_files(tmp_path / "found", contents | {"results.json": json.dumps(records)})
    results = directory if format_name == "yolo" else directory / "results.json"
    result = run_cli("complete", helmets, "--results", results, "--classes", "person", "-o", tmp_path / "out.json")
    assert "No labeled object calibrates" in result.stderr
    completed = load(tmp_path / "out.json")
    assert completed.classes == ("helmet", "Person")
    assert (completed.objects.image[1:].tolist(), completed.objects.box[1:].tolist()) == ([1], [[80, 10, 20, 30]])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"score": 90}, "detection 1 has the score 90"),
        ({"score": -0.5}, "not from 0 to 1"),
        ({"image_id": 7}, "the dataset does not have"),
        ({"category_id": 7}, "lacks the category ids 7"),
    ],
)
def test_invalid_results_file_is_an_error(helmets, changes, message, tmp_path):
    record = {"image_id": 1, "category_id": 1, "bbox": CAT_BOX, "score": 0.9}
    (path := tmp_path / "results.json").write_text(json.dumps([record, record | changes]))
    assert message in get_cli_error("complete", helmets, "--results", path, "-o", tmp_path / "out.json")
    assert not (tmp_path / "out.json").exists()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({}, "has no .txt files"),
        ({"c.txt": ""}, "c.txt has the stem of no images"),
        ({"a.txt": "0 0.5 0.5 0.2 0.2"}, "save_conf=True"),
        ({"a.txt": "\n0 0.5 0.5 0.2 0.2 90"}, "a.txt: line 2: the score"),
        ({"a.txt": "0 50 25 20 20 0.9"}, "fractions of the image"),
        ({"a.txt": "0 nan 0.5 0.2 0.2 0.9"}, "fractions of the image"),
        ({"a.txt": "3 0.5 0.5 0.2 0.2 0.9"}, "classes.txt"),
    ],
)
def test_invalid_yolo_directory_is_an_error(helmets, contents, message, tmp_path):
    directory = write_files(tmp_path / "found", contents)
    assert message in get_cli_error("complete", helmets, "--results", directory, "-o", tmp_path / "out.json")


def test_eval_reads_a_yolo_directory_in_the_class_numbers_of_the_dataset(helmets, tmp_path):
    directory = write_files(tmp_path / "found", {"a.txt": "0 0.06 0.12 0.08 0.16 0.9"})
    scores = json.loads(run_cli("eval", helmets, "--results", directory, "--json").stdout)["bbox"]
    assert (scores["AP"], scores["recall"]) == (1, 1)
