"""Invalid input produces a one-line error and a non-zero exit code, and leaves the directory unchanged."""

import copy
import json
import random
import subprocess
import sys

import pytest
from cli_helpers import run_cli
from coco_cases import make_document, make_random_document, write_document
from PIL import Image

from labelsets import LabelsetsError, load
from labelsets.data import serialization
from labelsets.split import split
from labelsets.stats import stats


def encode_with_fields(key, index, **fields):
    content = make_document()
    content[key][index] |= fields
    return json.dumps(content)


VALID_JSON = json.dumps(make_document())
DEEPLY_NESTED_JSON = "[" * 2_000_000 + "]" * 2_000_000
INVALID_FILES = {
    "not valid JSON": VALID_JSON[:-20],
    "line 1 column 1": "",
    "a list of results, not a dataset": '[{"image_id": 1, "category_id": 1, "bbox": [1, 1, 2, 2], "score": 1}]',
    "it has no 'categories'": '{"images": []}',
    "labelsets_format 2": json.dumps(make_document(labelsets_format=2)),
    "annotations[1].bbox has 3 numbers": encode_with_fields("annotations", 1, bbox=[1, 2, 3]),
    "images[1].width": encode_with_fields("images", 1, width="wide"),
    "both have image id 1": encode_with_fields("images", 1, id=1),
    "both have category id 1": encode_with_fields("categories", 1, id=1),
    "lists 'cats', which is not in 'categories'": encode_with_fields("images", 0, annotated_classes=["cats"]),
    "an invalid mask": encode_with_fields("annotations", 0, area=None, segmentation={"size": [0, 0], "counts": "123"}),
    "'annotations' must be a list of objects": json.dumps(make_document(annotations=[{}, 5])),
    "not UTF-8": encode_with_fields("annotations", 0, note="@").replace("@", "é"),
    "nested too deeply": encode_with_fields("annotations", 0, note="@").replace('"@"', DEEPLY_NESTED_JSON),
    "50,001 classes are more than the limit": json.dumps(make_document(categories=[{}] * 50_001)),
    "2,001 label sets are more than the limit": json.dumps(make_document(label_sets=[{}] * 2001)),
}


@pytest.fixture
def assert_rejected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_document(tmp_path / "a.json", make_document())

    def check_command(command, message):
        before = {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")}
        result = run_cli(*command.split())
        assert (result.exit_code, result.stdout, len(result.stderr.splitlines())) == (1, "", 1), result.stderr
        assert message in result.stderr
        assert {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")} == before
        return result.stderr

    return check_command


@pytest.mark.parametrize("message", INVALID_FILES)
def test_invalid_file_is_rejected(message, assert_rejected, tmp_path):
    (tmp_path / "invalid.json").write_bytes(INVALID_FILES[message].encode("latin-1"))
    assert "invalid.json" in assert_rejected("merge a.json invalid.json -o out.json", message)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("stats missing.json", "missing.json: no such file"),
        ("eval a.json --results missing.json", "missing.json: No such file"),
        ("stats a.json --images missing", "missing: no such image directory"),
        ("stats a.json --image 9", "no image has the id or file name '9'"),
        ("stats a.json --csv a.json --report out.html", "already exists"),
        ("merge a.json -o a.json", "already exists"),
        ("merge a.json -o out", "must end in .json"),
        ("merge a.json --dedupe -o out.json", "--images"),
        ("split a.json --mode disjoint -o .", "already exists"),
        ("split a.json -o out", "give a mode"),
        ("split a.json --mode overlap -o out", "cannot make 3 parts from 2 classes"),
        ("split a.json --mode overlap --parts 0 -o out", "at least 1 part"),
        ("split a.json --mode overlap --seed -1 -o out", "the seed must be"),
        ("split a.json --preset coco-disjoint -o out", "not in the dataset: motorcycle"),
        ("split a.json --preset coco -o out", "there is no preset 'coco'"),
    ],
)
def test_invalid_arguments_are_rejected(command, message, assert_rejected):
    assert_rejected(command, message)


@pytest.mark.parametrize("void", [[1], True, {"a": 1}, {"size": ["x", 64], "counts": "0"}])
def test_invalid_void_region_is_rejected(void, assert_rejected, tmp_path):
    (tmp_path / "invalid.json").write_text(
        encode_with_fields("annotations", 0, segmentation=[[2, 2, 9, 2, 9, 9]], void=void)
    )
    assert_rejected("convert invalid.json --to voc --masks -o out", "a.png: a mask is invalid")


@pytest.mark.parametrize(
    "command", ["convert invalid.json --to voc --masks -o out", "weaken invalid.json --to points -o o.json"]
)
@pytest.mark.parametrize(("x", "width", "message"), [("nan", 64, "annotation 1"), (9, 10**9, "more than the limit")])
def test_mask_that_cannot_be_rasterized_is_rejected(command, x, width, message, assert_rejected, tmp_path):
    content = make_document(objects=[("a.png", "cat")])
    content["annotations"][0]["segmentation"], content["images"][0]["width"] = [[2, 2, x, 2, 9, 9]], width
    write_document(tmp_path / "invalid.json", content)
    assert_rejected(command, message)


def test_deduplication_rejects_keypoints_that_cannot_be_scaled(assert_rejected, tmp_path):
    write_document(tmp_path / "a.json", make_document())
    image = Image.linear_gradient("L")
    image.resize((64, 48)).save(tmp_path / "a.png")
    image.resize((128, 96)).save(tmp_path / "large.png")
    image.rotate(90).resize((64, 48)).save(tmp_path / "b.png")
    content = make_document(objects=[("large.png", "cat", (4, 4, 16, 16))], classes=["cat"])
    content["images"][0] |= {"width": 128, "height": 96}
    content["annotations"][0]["keypoints"] = ["x", 1, 2]
    write_document(tmp_path / "invalid.json", content)
    assert_rejected(
        "merge a.json invalid.json --dedupe -o out.json", "large.png: annotation 1 has points that are not numbers"
    )


def test_split_with_a_missing_part_is_rejected(assert_rejected, tmp_path):
    run_cli("split", "a.json", "--mode", "disjoint", "--parts", 2, "-o", "split")
    assert_rejected("stats split --for-eval", "no validation parts")
    (tmp_path / "split" / "train_1.json").unlink()
    assert_rejected("stats split", "train_1.json is missing")


@pytest.mark.parametrize("command", ["merge a.json -o out.json", "split a.json --mode disjoint --parts 2 -o out"])
def test_full_disk_leaves_no_partial_output(command, assert_rejected, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(serialization, "_encode_annotations", raise_disk_full)
    assert_rejected(command, "No space left")


UNEXPECTED_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2,
    1.5,
    2**63,
    -(2**63),
    10**40,
    1e308,
    float("nan"),
    "",
    "1",
    "cat",
    "²",
    "a\0/b",
    "x" * 300,
]
UNEXPECTED_VALUES += [
    [],
    [[]],
    [None],
    [1],
    ["cat"],
    [1, [2]],
    [[1, 2, 3, 4, 5, "x"]],
    {},
    {"id": 1},
    {"size": [1], "counts": "0"},
]


def make_corrupt_file(rng):
    """Return the bytes of a document in which a few values or bytes are replaced or removed."""
    content = make_random_document(rng, label_sets=rng.random() < 0.5)
    content |= {"licenses": [{"id": 1}], "sources": [{"name": "s", "image_root": "."}], "renames": {"a": "cat"}}
    content["images"][0] |= {"license": 1, "neg_category_ids": [1], "not_exhaustive_category_ids": [2]}
    segmentation = rng.choice([[[1, 1, 5, 1, 5, 5]], {"size": [48, 64], "counts": [5, 3067]}])
    content["annotations"][0] |= {"segmentation": segmentation, "area": None}
    for _ in range(rng.randint(1, 3)):
        node = content
        while node:
            key = rng.choice(list(node)) if isinstance(node, dict) else rng.choice([0, rng.randrange(len(node))])
            if isinstance(node[key], dict | list) and rng.random() < 0.85:
                node = node[key]
                continue
            node[key] = copy.deepcopy(rng.choice(UNEXPECTED_VALUES))
            if rng.random() < 0.15:
                del node[key]
            break
    text = bytearray(json.dumps(content).encode())
    if rng.random() < 0.2:
        offset = rng.randrange(len(text))
        text[offset : offset + rng.randint(0, 3)] = rng.choices(b'{}[]",:\\ 0e\xff', k=rng.randint(0, 2))
    return bytes(text)


def run_all_operations(path, output_directory):
    """Return whether the file at `path` was accepted. If so, assert that its split loads again."""
    try:
        dataset = load(path)
        for row in range(len(dataset.objects)):
            dataset.segmentation(row)
        stats(dataset)
        split(load(path, path), mode="overlap", parts=1).save(output_directory)
    except LabelsetsError:
        return False
    annotations = json.loads((output_directory / "train_0.json").read_bytes())["annotations"]
    assert len(load(output_directory).objects) == len(annotations)
    return True


def test_corrupt_files_are_read_or_rejected_without_a_traceback(tmp_path):
    outcomes = set()
    for seed in range(150):
        path = tmp_path / f"{seed}.json"
        path.write_bytes(make_corrupt_file(random.Random(seed)))
        if is_accepted := run_all_operations(path, tmp_path / str(seed)):
            json.loads(path.read_bytes())
        outcomes.add(is_accepted)
    assert outcomes == {True, False}


def test_the_data_commands_import_neither_torch_nor_pandas(tmp_path):
    write_document(tmp_path / "a.json", make_document())
    script = """
import sys
from labelsets.cli import main
for command in ("split a.json --mode disjoint --parts 2 -o split", "merge split -o b.json", "stats b.json"):
    main(command.split(), standalone_mode=False)
assert not {"torch", "pandas"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
