"""Merging datasets: ids, the `merge` command and duplicates."""

import json

import numpy as np
import pytest
from cli_helpers import run_cli
from coco_cases import get_annotated_classes, make_document, save_and_parse, write_document
from PIL import Image

from labelsets import load
from labelsets.merge import merge


def test_ids_are_kept_unless_they_collide(tmp_path):
    b = make_document(("cow",), [("c.png", "cow"), ("d.png", "cow")])
    b["images"][1]["id"] = b["annotations"][1]["image_id"] = b["annotations"][1]["id"] = 50
    written = save_and_parse(
        load(write_document(tmp_path / "a.json", make_document()), write_document(tmp_path / "b.json", b)),
        tmp_path / "out.json",
    )
    for key in ("images", "annotations"):
        assert [(row["id"], row.get("source_id")) for row in written[key]] == [
            (1, None),
            (2, None),
            (51, 1),
            (50, None),
        ]
    assert [(a["image_id"], a["category_id"]) for a in written["annotations"]] == [(1, 1), (2, 2), (51, 3), (50, 3)]


@pytest.mark.parametrize(
    "extra_fields", [{}, {"segmentation": None}, {"segmentation": [[1, 2.5]], "source_id": "x"}, {"z": 1}]
)
def test_renumbering_changes_only_ids(extra_fields, tmp_path):
    b = make_document(objects=[("c.png", "cat"), ("d.png", "dog")])
    b["annotations"][1] |= extra_fields
    written = save_and_parse(
        load(write_document(tmp_path / "a.json", make_document()), write_document(tmp_path / "b.json", b)),
        tmp_path / "out.json",
    )
    renumbered = [{"source_id": a["id"], **a, "id": a["id"] + 2, "image_id": a["id"] + 2} for a in b["annotations"]]
    assert written["annotations"][2:] == renumbered


def test_command_prints_input_and_output_counts_and_logs_unused_classes(tmp_path):
    a = write_document(tmp_path / "a.json", make_document())
    b = write_document(tmp_path / "b.json", make_document(("cow", "cat"), [("c.png", "cow")]))
    result = run_cli("merge", a, b, "-o", tmp_path / "out.json", "--json")
    counts = json.loads(result.stdout)
    rows = [[row[key] for key in ("images", "classes", "instances")] for row in (*counts["in"], counts["out"])]
    assert rows == [[2, 2, 2], [1, 1, 1], [3, 3, 3]]
    assert "b declares but never uses cat" in result.stderr


def test_dedupe_merges_a_resized_copy_and_removes_duplicate_boxes(tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (6, 8, 3), np.uint8))
    a = make_document(("cat", "dog"), [("a.png", "cat", (10, 10, 20, 20)), ("a.png", "dog", (0, 0, 9, 9))])
    boxes = [("cat", (22, 20, 40, 40)), ("cat", (30, 30, 40, 40)), ("cow", (20, 20, 40, 40))]  # IoU 0.90, 0.39, 1
    b = make_document(("cat", "cow"), [("b.png", *box) for box in boxes])
    b["images"][0] |= {"width": 128, "height": 96}
    b["annotations"][2]["segmentation"] = [[20, 20, 60, 20, 60, 60]]
    image.resize((64, 48)).save(tmp_path / "a.png")
    image.resize((128, 96)).save(tmp_path / "b.png")
    sources = load(write_document(tmp_path / "a.json", a)), load(write_document(tmp_path / "b.json", b))
    assert len(merge(*sources).images) == 2

    merge(*sources, dedupe=True).save(tmp_path / "out.json")
    dataset = load(tmp_path / "out.json")
    assert get_annotated_classes(dataset) == {"a.png": {"cat", "dog", "cow"}}
    assert [label_set.name for label_set in dataset.label_sets] == ["a+b"]
    assert dataset.objects.box.tolist() == [[10, 10, 20, 20], [0, 0, 9, 9], [15, 15, 20, 20], [10, 10, 20, 20]]
    assert (dataset.segmentation(3), dataset.objects.area[3]) == ([[10, 10, 30, 10, 30, 30]], 400)


def test_ground_truth_takes_precedence_over_an_equal_pseudo_label(tmp_path):
    pseudo_labeled = make_document(["cat"], [("a.png", "cat")])
    pseudo_labeled["annotations"][0] |= {"origin": "model", "score": 0.9}
    paths = (
        write_document(tmp_path / "a.json", pseudo_labeled, with_images=True),
        write_document(tmp_path / "b.json", make_document(["cat"], [("a.png", "cat")])),
    )
    assert load(paths[0]).objects.model_made.tolist() == [True]
    assert load(*paths).objects.model_made.tolist() == [False]
