"""The rules for C⁺ in docs/format.md, on random datasets, against expected values computed with Python sets."""

import json
import operator
import random
from collections import Counter

import pytest
from coco_cases import (
    ANIMALS,
    compute_expected_summary,
    get_annotated_classes,
    make_document,
    make_random_document,
    save_and_parse,
    summarize_dataset,
    write_document,
)

from labelsets import load
from labelsets.convert import convert
from labelsets.split import split


@pytest.fixture(params=range(15))
def rng(request):
    return random.Random(request.param)


def restrict_summary(image, classes):
    annotated, incomplete, objects = image
    return (
        annotated & classes,
        incomplete & classes,
        Counter({key: n for key, n in objects.items() if key[0] in classes}),
    )


def make_random_split(dataset, rng):
    options = {"mode": rng.choice(["overlap", "disjoint"]), "assign": rng.choice(["content", "random"])}
    return split(dataset, parts=rng.randint(1, 3), seed=rng.randrange(99), **options)


def test_a_file_without_label_sets_has_one_with_all_declared_classes(rng, tmp_path):
    document = make_random_document(rng)
    dataset = load(write_document(tmp_path / "a.json", document))
    assert [set(label_set.classes) for label_set in dataset.label_sets] == [{c["name"] for c in document["categories"]}]
    assert summarize_dataset(dataset) == compute_expected_summary(document)


def test_annotated_classes_of_an_image_override_its_label_set(rng, tmp_path):
    document = make_random_document(rng, label_sets=True)
    dataset = load(write_document(tmp_path / "a.json", document))
    saved = save_and_parse(dataset, tmp_path / "b.json")
    assert summarize_dataset(dataset) == compute_expected_summary(saved) == compute_expected_summary(document)


def test_merging_moves_unused_classes_to_c_minus_except_in_negatives_and_ground_truth(rng, tmp_path):
    without_label_sets = [make_random_document(rng, prefix) for prefix in "ab"]
    exempt = [make_random_document(rng, "c") | {"annotations": []}, make_random_document(rng, "d", label_sets=True)]
    paths = [write_document(tmp_path / f"{n}.json", document) for n, document in enumerate(without_label_sets + exempt)]
    expected = {
        name: image
        for document in without_label_sets + exempt
        for name, image in compute_expected_summary(document).items()
    }
    assert summarize_dataset(load(*paths, role="val")) == expected

    for images in map(compute_expected_summary, without_label_sets):
        used = {label for _, _, objects in images.values() for label, *_ in objects}
        expected |= {name: restrict_summary(image, used) for name, image in images.items()}
    assert summarize_dataset(load(*paths)) == expected


def test_a_split_annotates_only_classes_that_were_already_in_c_plus(rng, tmp_path):
    document = make_random_document(rng, label_sets=True)
    make_random_split(load(write_document(tmp_path / "a.json", document)), rng).save(tmp_path / "split")
    before, image_names = compute_expected_summary(document), []
    for file in (tmp_path / "split").glob("train_*.json"):
        part = json.loads(file.read_bytes())
        assert part["categories"] == document["categories"]
        for name, image in compute_expected_summary(part).items():
            assert image == restrict_summary(before[name], set(part["label_sets"][0]["classes"]))
            image_names.append(name)
    assert sorted(image_names) == sorted(before)


def test_a_merged_class_is_in_c_plus_only_if_all_its_members_were(rng, tmp_path):
    document = make_random_document(rng, label_sets=True)
    members = set(rng.sample([category["name"] for category in document["categories"]], 2))
    write_document(tmp_path / "a.json", document)
    mix = {"sources": [{"path": "a.json", "rename": dict.fromkeys(members, "animal")}]}
    after = summarize_dataset(load(write_document(tmp_path / "mix.yaml", mix)))
    for name, (annotated, incomplete, objects) in compute_expected_summary(document).items():
        present = incomplete | {label for label, *_ in objects}
        assert after[name][0] == (annotated - members) | ({"animal"} if members <= annotated else set())
        assert ("animal" in after[name][1]) == bool(members & present and not members <= annotated)
        assert after[name][2].total() == objects.total()


def test_two_records_of_one_file_become_one_image_with_both_label_sets(rng, tmp_path):
    a, b = (make_random_document(rng, label_sets=True) for _ in range(2))
    for entry in b["label_sets"]:
        entry["name"] += "b"
    for image in b["images"]:
        image["label_set"] += "b"
    dataset = load(
        write_document(tmp_path / "a.json", a, with_images=True),
        write_document(tmp_path / "b.json", b, with_images=True),
    )
    empty_summary = set(), set(), Counter()
    summary_a, summary_b = compute_expected_summary(a), compute_expected_summary(b)
    assert set(summarize_dataset(dataset)) == set(summary_a) | set(summary_b)
    for name, image in summarize_dataset(dataset).items():
        annotated, incomplete, objects = map(
            operator.or_, summary_a.get(name, empty_summary), summary_b.get(name, empty_summary)
        )
        assert image == (annotated, incomplete - annotated, objects)
    names = [document["images"][0]["label_set"] for document in (a, b)]
    assert dataset.label_sets[dataset.images.label_set[0]].name == "+".join(names)


def test_split_then_merge_equals_the_concatenated_parts(rng, tmp_path):
    dataset = load(write_document(tmp_path / "a.json", make_random_document(rng, label_sets=True)))
    make_random_split(dataset, rng).save(tmp_path / "split")
    parts = [json.loads(file.read_bytes()) for file in sorted((tmp_path / "split").glob("train_*.json"))]
    concatenated = {
        key: [row for part in parts for row in part[key]] for key in ("images", "annotations", "label_sets")
    }
    assert save_and_parse(load(tmp_path / "split"), tmp_path / "split" / "merged.json") == parts[0] | concatenated


@pytest.mark.parametrize("seed", range(30))
def test_label_sets_survive_any_chain_of_split_merge_and_convert(seed, tmp_path):
    rng = random.Random(seed)
    document = make_random_document(rng, label_sets=True)
    path, expected = write_document(tmp_path / "a.json", document, with_images=True), compute_expected_summary(document)
    for step in range(5):
        dataset, action = load(path), rng.choice(["split", "merge", "coco", "lvis", "yolo", "voc"])
        output_path = tmp_path / str(step) / ("out" if action in ("split", "yolo", "voc") else "out.json")
        if action == "split":
            result = make_random_split(dataset, rng)
            result.save(output_path)
            for part in result.train:
                expected |= {
                    name: restrict_summary(expected[name], set(part.label_sets[0].classes))
                    for name in get_annotated_classes(part)
                }
        elif action == "merge":
            other = make_random_document(rng, f"m{step}_", label_sets=True)
            load(path, write_document(tmp_path / f"other{step}" / "a.json", other, with_images=True)).save(output_path)
            expected |= compute_expected_summary(other)
        else:
            convert(dataset, action, output_path)
        path = output_path
        after = load(path)
        assert summarize_dataset(after) == expected, f"after step {step}, {action}"
        assert all(after.image_path(row).is_file() for row in range(len(after)))


def test_lists_of_classes_match_by_name_when_another_tool_renumbers(tmp_path):
    document = make_document(ANIMALS, label_sets=[{"name": "pets", "classes": ["Dog", "cat"]}])
    document["categories"].reverse()
    assert get_annotated_classes(load(write_document(tmp_path / "a.json", document))) == {
        "a.png": {"cat", "dog"},
        "b.png": {"cat", "dog"},
    }
