import json
import shutil
from pathlib import Path

import pytest
from cli_helpers import run_cli
from format_samples import make_exif, make_image, write_coco_file, write_file, write_image, write_voc_dataset

from labelsets import load
from labelsets.check import check
from labelsets.images.duplicates import compute_fingerprints, group_duplicates

CAT = ("cat", [10, 20, 40, 40])


def write_source(root, seeds, objects=(CAT,)):
    """Write a COCO file, and an image for each file name in `seeds`."""
    for name, seed in seeds.items():
        write_image(root / name, seed)
    return write_coco_file(root / f"{root.name}.json", dict.fromkeys(seeds, objects))


def run_check(*arguments):
    """Return the exit status, and each finding's kind and file names."""
    result = run_cli("check", *arguments, "--json")
    report = json.loads(result.stdout)
    findings = report["faults"] + report["notices"]
    return result.exit_code, [(entry["kind"], *(Path(file).name for file in entry["files"])) for entry in findings]


def test_equal_file_names_in_two_sources_are_two_valid_images(tmp_path):
    result = run_cli("check", write_source(tmp_path / "x", {"a.jpg": 1}), write_source(tmp_path / "y", {"a.jpg": 2}))
    assert (result.exit_code, result.stdout) == (0, "Images checked: 2. Faults: none.\n")


def test_missing_and_corrupt_images_are_unreadable(tmp_path):
    path = write_source(tmp_path, {"a.jpg": 1, "missing.jpg": 2, "truncated.jpg": 3, "empty.jpg": 4})
    (tmp_path / "missing.jpg").unlink()
    write_file(tmp_path / "truncated.jpg", (tmp_path / "truncated.jpg").read_bytes()[:-300])
    write_file(tmp_path / "empty.jpg", "")
    assert run_check(path) == (1, [("unreadable", name) for name in ("missing.jpg", "truncated.jpg", "empty.jpg")])


def test_wrong_size_is_a_fault_but_exif_orientation_is_not(tmp_path):
    path = write_source(tmp_path, {"small.jpg": 1, "oriented.jpg": 2, "stored.jpg": 3})
    write_image(tmp_path / "small.jpg", 1, (100, 50))
    write_image(tmp_path / "oriented.jpg", 2, (100, 200), exif=make_exif(6))
    write_image(tmp_path / "stored.jpg", 3, exif=make_exif(6))
    assert run_check(path) == (1, [("wrong_size", "small.jpg")])
    assert "declared 200×100, but it is 100×50" in run_cli("check", path).stdout


def test_duplicates_within_and_across_sources(tmp_path):
    x = write_source(tmp_path / "x", {"a.jpg": 1, "copy.jpg": 1, "b.jpg": 2})
    y = write_source(tmp_path / "y", {"c.png": 2, "d.jpg": 3})
    assert run_check(x, y) == (1, [("duplicate", "a.jpg", "copy.jpg"), ("duplicate_across", "b.jpg", "c.png")])


def test_one_file_in_two_sources_is_not_a_fault(tmp_path):
    dogs = write_coco_file(tmp_path / "dogs.json", {"a.jpg": []}, classes=("dog",))
    assert run_check(write_source(tmp_path, {"a.jpg": 1}), dogs) == (0, [("shared_file", "a.jpg")])


def test_resized_copy_in_validation_is_a_leak(tmp_path):
    train = write_source(tmp_path / "train", {"a.jpg": 1, "b.jpg": 2})
    write_image(tmp_path / "val/small.jpg", 2, (100, 50), quality=85)
    val = write_coco_file(tmp_path / "val/val.json", {"small.jpg": []}, size=(100, 50))
    assert run_check(train, "--val", val) == (1, [("leak", "b.jpg", "small.jpg")])


def test_voc_directory_is_checked_against_its_test_subset(tmp_path):
    write_voc_dataset(tmp_path, "abc", trainval="ab", val="b", test="c")
    assert run_check(tmp_path, "--val", tmp_path) == (0, [])
    assert run_check(tmp_path, "--val", tmp_path / "ImageSets/Main/val.txt") == (1, [("leak", "b.jpg")])
    shutil.copy(tmp_path / "JPEGImages/a.jpg", tmp_path / "JPEGImages/c.jpg")
    assert run_check(tmp_path, "--val", tmp_path) == (1, [("leak", "a.jpg", "c.jpg")])


@pytest.mark.parametrize(
    ("box", "exit_code", "kind"),
    [
        (CAT[1], 1, "repeated_box"),
        ([5, 5, 0, 9], 0, "empty_box"),
        ([210, 5, 30, 9], 0, "empty_box"),
        ([190, 5, 30, 9], 0, "box_over_edge"),
        ([-1.5, 5, 30, 9], 0, "box_over_edge"),
    ],
)
def test_invalid_boxes_are_reported(tmp_path, box, exit_code, kind):
    assert run_check(write_source(tmp_path, {"a.jpg": 1}, [CAT, ("cat", box)])) == (exit_code, [(kind, "a.jpg")])


def test_box_may_exceed_the_image_by_one_pixel(tmp_path):
    assert run_check(write_source(tmp_path, {"a.jpg": 1}, [CAT, ("cat", [-1, -1, 202, 102])])) == (0, [])


def test_frames_that_differ_by_a_small_object_are_not_duplicates(tmp_path):
    frame = make_image(size=(640, 480))
    frame.save(tmp_path / "0.jpg", quality=90)
    frame.save(tmp_path / "1.jpg", quality=70)
    frame.paste((0, 0, 0), (300, 200, 310, 210))
    frame.save(tmp_path / "2.jpg", quality=90)
    assert group_duplicates(compute_fingerprints(sorted(tmp_path.iterdir()))) == [[0, 1]]


def test_duplicates_are_detected_among_many_images(tmp_path):
    paths = [write_image(tmp_path / f"{seed}.jpg", seed, (96, 64), quality=95) for seed in range(300)]
    paths += [write_image(tmp_path / f"copy{seed}.jpg", seed, (96, 64), quality=85) for seed in range(0, 300, 30)]
    assert group_duplicates(compute_fingerprints(paths)) == [[30 * index, 300 + index] for index in range(10)]


def test_long_lists_are_truncated_and_control_characters_escaped(tmp_path):
    write_image(tmp_path / "a.jpg")
    names = ["[red]\x1b[2J.jpg", *(f"missing{index}.jpg" for index in range(11)), "a.jpg"]
    path = write_coco_file(tmp_path / "a.json", dict.fromkeys(names, ()))
    output = run_cli("check", path).stdout
    assert "[red]\\x1b[2J.jpg" in output
    assert "and 2 more" in output
    assert "missing10.jpg" in run_cli("check", path, "--all").stdout


def test_missing_image_directory_is_one_error(tmp_path):
    result = run_cli("check", write_coco_file(tmp_path / "a.json", {"a.jpg": []}))
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "--images" in result.stderr


def test_check_accepts_paths_and_datasets(tmp_path):
    write_voc_dataset(tmp_path, "abc", trainval="ab", test="c")
    shutil.copy(tmp_path / "JPEGImages/a.jpg", tmp_path / "JPEGImages/c.jpg")
    train, val = load(tmp_path), load(tmp_path, role="val")
    expected = check(train, val=[val])
    assert [finding.kind for finding in expected.findings] == ["leak"]
    for val_argument in (val, tmp_path, str(tmp_path), [tmp_path]):
        assert check(tmp_path, val=val_argument) == check(train, val=val_argument) == expected
    assert repr(expected) == "<Report: 3 images, 1 faults, 0 notices>"


def test_check_does_not_repair_the_sizes_of_a_path(tmp_path):
    path = write_source(tmp_path, {"a.jpg": 1}, [("cat", [250, 120, 40, 40])])
    write_image(tmp_path / "a.jpg", 1, (400, 200))
    assert not check(load(path)).faults
    assert [finding.kind for finding in check(path).faults] == ["wrong_size"]
