import json
import random
import shutil
from collections import Counter

import pytest
from cli_helpers import run_cli
from coco_cases import (
    compute_expected_summary,
    get_annotated_classes,
    make_document,
    make_random_document,
    summarize_dataset,
    write_document,
)

from labelsets import Dataset, load
from labelsets.split import load_presets, source_of, split


def make_dataset(instance_counts):
    """Return a dataset with one image for each object."""
    labels = [label for label, count in enumerate(instance_counts.values()) for _ in range(count)]
    rows = range(len(labels))
    images = {"file_name": [f"{row}.png" for row in rows], "width": 9, "height": 9}
    return Dataset.from_columns(
        name="x", classes=list(instance_counts), **images, image=rows, label=labels, box=[[1, 1, 2, 2]] * len(labels)
    )


def get_part_classes(result):
    return [set(part.label_sets[0].classes) for part in result.train]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize(
    ("instance_counts", "parts", "expected"),
    [
        ({"a": 9, "c": 3, "b": 3, "d": 2, "e": 1}, 3, ["ce", "bd", "a"]),  # over a quarter, so it has a separate part
        ({"a": 2, "c": 2, "b": 2, "d": 1, "e": 1}, 3, ["c", "be", "ad"]),  # exactly a quarter
        ({"a": 9, "b": 3, "c": 2}, 2, ["b", "ac"]),
    ],
)
def test_disjoint_mode_assigns_classes_round_robin_by_rank(instance_counts, parts, expected):
    result = split(make_dataset(instance_counts), mode="disjoint", parts=parts)
    assert get_part_classes(result) == list(map(set, expected))


@pytest.mark.parametrize("seed", range(5))
def test_overlap_mode_repeats_the_top_eighth_and_three_sevenths_of_the_rest(seed):
    result = split(make_dataset({f"c{rank}": 32 - rank for rank in range(32)}), mode="overlap", parts=4, seed=seed)
    part_counts = Counter(name for classes in get_part_classes(result) for name in classes)
    assert Counter(part_counts.values()) == {4: 4, 2: 12, 1: 16}
    assert [part_counts[f"c{rank}"] for rank in range(4)] == [4] * 4


def test_assignment_by_content_keeps_objects_that_random_assignment_loses():
    dataset = make_dataset(dict.fromkeys("abcdef", 100))
    assert split(dataset, mode="disjoint").manifest["share_lost"] == 0
    assert split(dataset, mode="disjoint", assign="random").manifest["share_lost"] == pytest.approx(2 / 3, abs=0.06)


def test_presets_match_the_thesis():
    disjoint, overlap = (list(map(set, load_presets()[name]["parts"])) for name in ("coco-disjoint", "coco-overlap"))
    names = set.union(*disjoint)
    assert (list(map(len, disjoint)), len(names), disjoint[2]) == ([39, 40, 1], 80, {"person"})
    assert (list(map(len, overlap)), set.union(*overlap)) == ([40, 46, 44], names)
    common = "person,car,chair,book,bottle,cup,dining table,bowl,traffic light,handbag"
    assert set.intersection(*overlap) == set(common.split(","))
    dataset = make_dataset({name.replace(" ", "_"): 1 for name in sorted(names)})
    for preset, parts in (("coco-disjoint", disjoint), ("coco-overlap", overlap)):
        expected = [{name.replace(" ", "_") for name in part} for part in parts]
        assert get_part_classes(split(dataset, preset=preset)) == expected


def test_validation_parts_keep_every_image_and_their_category_ids(tmp_path):
    val_document = make_document(("owl", "Dog", "cat"), [("v.png", "cat"), ("v.png", "Dog"), ("w.png", "owl")])
    dataset = load(write_document(tmp_path / "a.json", make_document()))
    val = load(write_document(tmp_path / "val.json", val_document))
    split(dataset, mode="disjoint", parts=2, val=val).save(tmp_path / "split")
    for index, name in enumerate(["Dog", "cat"]):
        part = load(tmp_path / "split" / f"val_{index}.json")
        assert get_annotated_classes(part) == {"v.png": {name}, "w.png": {name}}
        assert (len(part.objects), part.category_ids) == (1, (1, 2, 3))
    merged_parts = load(tmp_path / "split", role="val")
    assert get_annotated_classes(merged_parts) == {"v.png": {"cat", "Dog"}, "w.png": {"cat", "Dog"}}


def test_same_seed_gives_the_same_bytes_in_any_directory(tmp_path):
    def run_split(directory, seed):
        root = tmp_path / directory
        path = write_document(root / "a.json", make_random_document(random.Random(1)), with_images=True)
        run_cli("split", path, "--images", root, "--val", path, "--mode", "overlap", "--seed", seed, "-o", root / "out")
        return read_files(root / "out")

    files = run_split("first", 3)
    assert len(files) == 7
    assert files == run_split("nested/second", 3) != run_split("third", 4)


def test_split_of_paths_equals_the_output_of_the_command(tmp_path):
    original = write_document(tmp_path / "a.json", make_random_document(random.Random(1)), with_images=True)
    path = tmp_path / "input"  # a split directory, whose content depends on the role
    run_cli("split", original, "--val", original, "--mode", "overlap", "-o", path)
    run_cli("split", path, "--val", path, "--mode", "overlap", "--seed", 1, "-o", tmp_path / "command")
    split(str(path), val=path, mode="overlap", seed=1).save(tmp_path / "function")
    assert read_files(tmp_path / "function") == read_files(tmp_path / "command")


def test_split_has_a_length_and_a_short_repr():
    result = split(make_dataset(dict.fromkeys("abcd", 5)), mode="disjoint", parts=2)
    assert (len(result), repr(result)) == (2, "<Split: disjoint, 2 parts, 0.0% of the objects lost>")


def test_command_prints_the_counts_and_the_fraction_lost(tmp_path):
    document = make_document(objects=[("a", "cat"), ("a", "dog"), ("b", "cat"), ("c", "dog")])
    path = write_document(tmp_path / "a.json", document)
    output = run_cli("split", path, "--mode", "disjoint", "--parts", 2, "-o", tmp_path / "split").stdout
    rows = [line.split() for line in output.splitlines()]
    assert ["all", "parts", "3", "2", "3"] in rows
    assert ["original", "3", "2", "4"] in rows
    assert "Objects lost: 1 of 4 (25.0%)" in output
    manifest = json.loads((tmp_path / "split" / "split.json").read_bytes())
    assert sorted(row["lost"] for row in manifest["classes"].values()) == [0, 1]


@pytest.fixture
def relocated_split(tmp_path, monkeypatch):
    """Split two files by relative paths and with `--images`, then rename the directory that contains everything."""
    expected_summary = {}
    for index, prefix in enumerate("ab"):
        document = make_random_document(random.Random(index), prefix, label_sets=True)
        path = write_document(tmp_path / "old" / "my images" / f"{index}.json", document, with_images=True)
        path.rename(tmp_path / "old" / path.name)
        expected_summary |= compute_expected_summary(document)
    monkeypatch.chdir(tmp_path / "old")
    run_cli("split", "0.json", "1.json", "--images", "my images", "--mode", "disjoint", "-o", "out/split")
    monkeypatch.chdir(tmp_path)
    return (tmp_path / "old").rename(tmp_path / "new"), expected_summary


def test_source_of_returns_the_original_dataset(relocated_split):
    root, expected_summary = relocated_split
    original = source_of(root / "out/split")
    assert summarize_dataset(original) == expected_summary
    assert original.image_path(0) == load(root / "out/split").sources[0].image_root / "a0.png"
    assert original.image_path(0).is_file()


def shift_box(root):
    document = json.loads((root / "1.json").read_bytes())
    document["annotations"][0]["bbox"][0] += 1
    write_document(root / "1.json", document)


@pytest.mark.parametrize(
    "modify_files",
    [
        shift_box,
        lambda root: (root / "0.json").unlink(),
        lambda root: (root / "0.json").write_text("{"),
        lambda root: (root / "out/split/split.json").write_text("[]"),
        lambda root: shutil.rmtree(root / "out"),
    ],
)
def test_source_of_is_none_if_the_original_is_missing_or_modified(relocated_split, modify_files):
    root, _ = relocated_split
    modify_files(root)
    assert source_of(root / "out/split") is None


def test_source_of_is_none_for_an_in_memory_dataset(tmp_path):
    subset = load(write_document(tmp_path / "a.json", make_document())).select([0])
    for name, dataset in (("from_columns", make_dataset({"a": 1})), ("subset", subset)):
        split(dataset, mode="disjoint", parts=1).save(tmp_path / name)
        assert source_of(tmp_path / name) is None
