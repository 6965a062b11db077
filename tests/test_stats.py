import csv
import json

import pytest
from cli_helpers import run_cli
from coco_cases import make_document, write_document

from labelsets import load
from labelsets.stats import image_stats, stats


@pytest.fixture
def paths(tmp_path):
    pets = make_document(objects=[("a.png", "cat"), ("a.png", "cat"), ("b.png", "dog")])
    pets["annotations"][1]["iscrowd"] = 1
    farm = make_document(("dog", "cow", "hen"), [("c.png", "dog"), ("c.png", "cow"), ("c.png", "hen")])
    return write_document(tmp_path / "pets.json", pets), write_document(tmp_path / "farm.json", farm)


def test_counts_and_intersections(paths):
    result = json.loads(run_cli("stats", *paths, "--json").stdout)
    assert result["datasets"] == [
        {"name": "pets", "images": 2, "classes": 2, "instances": 3},
        {"name": "farm", "images": 1, "classes": 3, "instances": 3},
    ]
    assert (result["intersections"], result["common_classes"]) == ([[2, 1], [1, 3]], ["dog"])
    keys = "name", "instances", "crowds", "images", "annotated", "unknown"
    assert [[row[key] for key in keys] for row in result["classes"][:3]] == [
        ["cat", 2, 1, 1, 2, 1],
        ["dog", 2, 0, 2, 3, 0],
        ["cow", 1, 0, 1, 1, 2],
    ]


def test_frames_and_csv_contain_the_same_tables(paths, tmp_path):
    import pandas as pd

    frames = stats(load(*paths)).frames()
    assert (frames["intersections"].loc["pets", "farm"], frames["classes"].loc["hen", "unknown"]) == (1, 2)
    run_cli("stats", *paths, "--csv", tmp_path / "tables")
    for name, frame in frames.items():
        pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "tables" / f"{name}.csv", index_col="name"), frame)


@pytest.mark.parametrize("image", ["2", "b.png", "b"])
def test_image_is_selected_by_id_or_file_name(paths, image):
    output = run_cli("stats", *paths, "--image", image).stdout
    assert "C⁺, annotated (2): cat, dog\nC⁻, unknown (2): cow, hen" in output


def test_stats_and_image_stats_accept_a_path(paths):
    path = paths[0]
    assert stats(path) == stats(str(path)) == stats(load(path))
    assert image_stats(path, "a.png") == image_stats(load(path), 1)
    assert image_stats(path, "a.png")["objects"] == {"cat": 2}


def test_stats_has_a_short_repr(paths):
    assert repr(stats(load(*paths))) == "<Stats: 3 images, 4 classes, 6 instances, 2 label sets>"


def test_1200_classes_fit_on_a_screen(tmp_path):
    names = [f"class {index}" for index in range(1200)]
    path = write_document(tmp_path / "a.json", make_document(names, [("a.png", name) for name in names]))
    assert len(run_cli("stats", path).stdout.splitlines()) < 45
    assert len(run_cli("stats", path, "--all").stdout.splitlines()) > 1200


def test_class_names_are_escaped_in_the_terminal_csv_and_html(tmp_path):
    names = ["<script>x</script>", "=cmd()", "../up", "[red]", "\x1b[2J"]
    path = write_document(tmp_path / "a.json", make_document(names, [("a.png", name) for name in names]))
    output = run_cli("stats", path, "--csv", tmp_path / "out.csv", "--report", tmp_path / "out.html").stdout
    assert all(name in output for name in [*names[:4], "\\x1b[2J"])
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
        assert {row["name"] for row in csv.DictReader(file)} == {*names, "'=cmd()"} - {"=cmd()"}
    page = (tmp_path / "out.html").read_text("utf-8")
    assert "&lt;script&gt;x" in page
    assert names[0] not in page
