"""When two names are one class: within a source, across sources, and between a dataset and a model."""

import random

import numpy as np
import pytest
from cli_helpers import run_cli
from coco_cases import get_annotated_classes, make_document, save_and_parse, write_document

from labelsets import LabelsetsError, load
from labelsets.data.taxonomy import NameIndex, migrate_flat_renames, normalize_name, unify_names
from labelsets.evaluation import Detections, evaluate, read_results, write_results


def write_source(path, *classes):
    """Write one image, named after the file, with an object of each class."""
    name = f"{path.parent.name}-{path.stem}.png"
    return write_document(path, make_document(classes, [(name, label) for label in classes]))


def write_mix(directory, *entries):
    (directory / "mix.yaml").write_text(f"sources: [{', '.join(entries)}]")
    return directory / "mix.yaml"


@pytest.mark.parametrize(
    ("first", "second"),
    [("Dining Table", "diningtable"), ("t-shirt", "T_shirt"), ("F-16", "f16"), ("cafe\u0301", "Café"), ("1-2", "1 2")],
)
def test_equivalent_spellings_normalize_to_one_key(first, second):
    assert normalize_name(first) == normalize_name(second)


@pytest.mark.parametrize(
    ("first", "second"),
    [("A", "A-"), ("5", "-5"), ("Rh- cell", "Rh cell"), ("below -5", "below 5"), ("1-2", "12"), ("B+", "B")],
)
def test_signs_and_digits_distinguish_names_across_sources(first, second):
    assert unify_names([[first], [second]]) == [[0], [1]]


def test_names_in_one_source_stay_distinct_and_can_be_edited(tmp_path):
    write_source(tmp_path / "chess.json", "N", "n", "pawn", "Pawn")
    assert load(tmp_path / "chess.json").classes == ("N", "n", "pawn", "Pawn")
    dataset = load(write_mix(tmp_path, "{path: chess.json, rename: {n: black knight, Pawn: pawn}, drop: N}"))
    assert [dataset.classes[label] for label in dataset.objects.label] == ["black knight", "pawn", "pawn"]


def test_invisible_differences_do_not_separate_classes(tmp_path):
    assert load(write_source(tmp_path / "a.json", "red fox", "red\N{NO-BREAK SPACE}fox ")).classes == ("red fox",)


def test_a_spelling_that_any_source_distinguishes_is_matched_exactly():
    assert unify_names([["n", "dog"], ["N", "Dog"], ["N", "n"], ["n_"]]) == [[0, 1], [2, 1], [2, 0], [3]]
    assert NameIndex(["N", "dog"]).match(["n", "N", "DOG"]).tolist() == [-1, 0, 1]


@pytest.mark.parametrize("seed", range(20))
def test_unifying_never_merges_within_a_source_and_ignores_source_order(seed):
    rng, spellings = random.Random(seed), ["ab", "AB", "a b", "a-b", "ab-", "c", "C", "5", "-5"]
    sources = [rng.sample(spellings, rng.randint(1, 4)) for _ in range(3)]

    def get_partition(lists):
        groups = {}
        for names, numbers in zip(lists, unify_names(lists), strict=True):
            assert len(set(numbers)) == len(names)
            for name, number in zip(names, numbers, strict=True):
                groups.setdefault(number, set()).add(name)
        return sorted(map(sorted, groups.values()))

    assert get_partition(sources) == get_partition(sources[::-1])


@pytest.fixture
def model_taxonomy(tmp_path):
    """The taxonomy of a saved merge of two sources in which `bat` denotes different classes."""
    write_source(tmp_path / "zoo/train.json", "bat", "owl")
    write_source(tmp_path / "sports/train.json", "bat", "ball")
    mix = write_mix(tmp_path, "zoo/train.json", "{path: sports/train.json, rename: {bat: baseball bat}}")
    load(mix).save(tmp_path / "merged.json")
    return load(tmp_path / "merged.json").taxonomy


def resolve_object_classes(dataset, model):
    """Return the model's class for each object."""
    mapping = dataset.taxonomy.map_to(model)
    labels = mapping.to_model[mapping.from_dataset[dataset.images.source[dataset.objects.image], dataset.objects.label]]
    return [model.classes[label] if label >= 0 else None for label in labels]


@pytest.mark.parametrize(
    ("path", "classes", "expected"),
    [
        ("a/val.json", ["bat", "owl"], ["bat", "owl"]),
        ("a/val.json", ["Bat", "ball", "net"], ["baseball bat", "ball", None]),
        ("zoo/val.json", ["bat"], ["bat"]),
        ("zoo/val.json", ["bat", "ball", "owl"], ["bat", "ball", "owl"]),
        ("a/sports_test.json", ["bat"], ["baseball bat"]),
        ("sports/all.json", ["bat", "baseball bat"], ["bat", "baseball bat"]),
    ],
)
def test_a_rename_applies_only_to_its_source(model_taxonomy, tmp_path, path, classes, expected):
    dataset = load(write_source(tmp_path / path, *classes), role="val")
    assert resolve_object_classes(dataset, model_taxonomy) == expected


def test_an_ambiguous_name_is_an_error_that_a_mix_file_resolves(model_taxonomy, tmp_path):
    write_source(tmp_path / "a/val.json", "bat")
    with pytest.raises(LabelsetsError, match=r"'bat' is ambiguous.*'baseball bat'.*rename: \{bat: NAME\}"):
        resolve_object_classes(load(tmp_path / "a/val.json"), model_taxonomy)
    for name in ("bat", "baseball bat"):
        mix = write_mix(tmp_path, f"{{path: a/val.json, rename: {{bat: {name}}}}}")
        assert resolve_object_classes(load(mix), model_taxonomy) == [name]


@pytest.mark.parametrize(
    ("path", "classes"),
    [("zoo/val.json", ["ball"]), ("sports/val.json", ["ball", "owl"]), ("a/val.json", ["ball", "owl"])],
)
def test_conflicting_evidence_is_an_error(model_taxonomy, tmp_path, path, classes):
    with pytest.raises(LabelsetsError, match="'bat' is ambiguous"):
        resolve_object_classes(load(write_source(tmp_path / path, "bat", *classes)), model_taxonomy)


def test_sources_with_equal_class_lists_are_distinguished_by_name(tmp_path):
    paths = [write_source(tmp_path / f"a_set/{name}.json", "bat") for name in "ab"]
    model = load(write_mix(tmp_path, "a_set/a.json", "{path: a_set/b.json, rename: {bat: club}}")).taxonomy
    assert [resolve_object_classes(load(path), model) for path in paths] == [["bat"], ["club"]]


def test_sources_merged_under_their_original_names_are_evaluated_and_written_separately(model_taxonomy, tmp_path):
    paths = write_source(tmp_path / "a/val.json", "bat", "owl"), write_source(tmp_path / "b/val.json", "bat", "ball")
    ground_truth = load(*paths, role="val")
    names = ["bat", "owl", "baseball bat", "ball", "baseball bat", "bat"]  # the last two are in their images' C⁻
    detections = Detections(
        classes=model_taxonomy.classes,
        sources=model_taxonomy.sources,
        image=np.array([0, 0, 1, 1, 0, 1]),
        label=np.array([model_taxonomy.classes.index(name) for name in names]),
        box=np.vstack([ground_truth.objects.box, [[40, 30, 9, 9]] * 2]),
        score=np.array([0.5] * 4 + [0.9] * 2),
    )
    assert evaluate(ground_truth, detections).bbox.per_class == dict.fromkeys(names, 1)
    write_results(detections, ground_truth, tmp_path / "results.json")
    assert read_results(tmp_path / "results.json", ground_truth).label.tolist() == ground_truth.objects.label.tolist()


def test_synonyms_from_two_sources_keep_their_annotated_images(tmp_path):
    paths = write_source(tmp_path / "a.json", "sofa"), write_source(tmp_path / "b.json", "couch")
    model = load(write_mix(tmp_path, "a.json", "{path: b.json, rename: {couch: sofa}}")).taxonomy
    ground_truth = load(*paths, role="val")
    box = np.array([[40, 30, 9, 9], *ground_truth.objects.box])
    columns = {"image": np.array([1, 0, 1]), "label": np.zeros(3, int), "score": np.array([0.9, 0.8, 0.7])}
    scores = evaluate(ground_truth, Detections(classes=model.classes, sources=model.sources, box=box, **columns))
    assert scores.bbox.per_class == pytest.approx({"sofa": 2 / 3})  # a false positive, then both objects


def test_renames_chain_and_survive_a_yolo_export(tmp_path):
    write_document(tmp_path / "a.json", make_document(["kitty"], [("a.png", "kitty")]), with_images=True)
    load(write_mix(tmp_path, "{path: a.json, rename: {kitty: cat}}")).save(tmp_path / "cats.json")
    mix = write_mix(tmp_path, "{path: cats.json, rename: {cat: pet}}")
    run_cli("convert", mix, "--to", "yolo", "-o", tmp_path / "y")
    assert resolve_object_classes(load(tmp_path / "a.json"), load(tmp_path / "y").taxonomy) == ["pet"]


def test_a_flat_rename_table_is_assigned_to_the_source_that_has_its_target(model_taxonomy, tmp_path):
    document = save_and_parse(load(tmp_path / "merged.json"), tmp_path / "copy.json")
    document["sources"] = [{key: source[key] for key in ("name", "image_root")} for source in document["sources"]]
    dataset = load(write_document(tmp_path / "flat.json", document | {"renames": {"bat": "baseball bat"}}))
    assert [source.renames for source in dataset.sources] == [{}, {"bat": "baseball bat"}]
    assert resolve_object_classes(load(tmp_path / "zoo/train.json"), dataset.taxonomy) == ["bat", "owl"]
    assert migrate_flat_renames("a", ["cat", "dog"], {"kitty": "cat", "x": "y"}).classes == ("kitty", "dog")


def test_validation_parts_of_a_split_follow_renames(tmp_path):
    write_source(tmp_path / "a.json", "couch", "cat")
    mix = write_mix(tmp_path, "{path: a.json, rename: {couch: sofa}}")
    run_cli("split", mix, "--val", tmp_path / "a.json", "--mode", "disjoint", "--parts", 2, "-o", tmp_path / "split")
    assert list(get_annotated_classes(load(tmp_path / "split", role="val")).values()) == [{"couch", "cat"}]


@pytest.mark.parametrize("format_name", ["coco", "lvis", "yolo", "voc"])
def test_a_source_converted_alone_merges_as_the_original_does(tmp_path, format_name):
    first = write_document(tmp_path / "a.json", make_document(("cat", "dog"), [("a.png", "cat")]), with_images=True)
    second = write_document(tmp_path / "b.json", make_document(("cat", "dog"), [("b.png", "dog")]), with_images=True)
    converted = tmp_path / ("out.json" if format_name in ("coco", "lvis") else "out")
    run_cli("convert", first, "--to", format_name, "-o", converted)
    for path in (converted, first):
        assert get_annotated_classes(load(path, second)) == {"a.png": {"cat"}, "b.png": {"dog"}}


def test_a_class_that_is_known_to_be_present_cannot_be_absent(tmp_path):
    document = make_document(("cat", "dog"), [("a.png", "cat")])
    document["images"][0] |= {"annotated_classes": ["cat"], "incomplete_classes": ["dog"]}
    write_document(tmp_path / "a.json", document)
    with pytest.raises(LabelsetsError, match="'dog' is listed as absent, but 1 images have"):
        load(write_mix(tmp_path, "{path: a.json, absent: dog}"))
