"""Mix files: per-source class edits, image directories and validation."""

import pytest
from coco_cases import get_annotated_classes, make_document, write_document

from labelsets import LabelsetsError, load


@pytest.fixture
def load_mix(tmp_path):
    write_document(
        tmp_path / "in" / "a.json", make_document(("cat", "dog", "no"), [("a", "cat"), ("a", "dog"), ("a", "no")])
    )
    write_document(tmp_path / "in" / "b.json", make_document(("kitty", "007"), [("b", "kitty"), ("b", "007")]))

    def write_and_load(text):
        (tmp_path / "in" / "mix.yaml").write_text(text, "utf-8")
        return load(tmp_path / "in" / "mix.yaml")

    return write_and_load


@pytest.mark.parametrize(
    ("options_a", "options_b", "expected_a", "expected_b"),
    [
        ("", "keep: null", "cat dog no", "kitty 007"),
        ("keep: [Cat, no]", "keep: 007", "cat no", "007"),
        ("drop: [dog]", "rename: {kitty: cat}", "cat no", "cat 007"),
        ("keep: [dog]", "rename: {kitty: cat}, keep: [cat]", "dog", "cat"),
        ("rename: {cat: dog, dog: cat}, drop: [cat]", "", "cat no", "kitty 007"),
        ("keep: &pets [cat]", "rename: {kitty: cat}, keep: *pets", "cat", "cat"),
        ("absent: [007]", "absent: [dog]", "cat dog no 007", "kitty 007 dog"),
    ],
)
def test_a_mix_file_edits_each_source(load_mix, options_a, options_b, expected_a, expected_b):
    dataset = load_mix(f"sources:\n- {{path: a.json, {options_a}}}\n- {{path: b.json, {options_b}}}\n")
    assert get_annotated_classes(dataset) == {"a": set(expected_a.split()), "b": set(expected_b.split())}
    assert set(dataset.classes) == {*expected_a.split(), *expected_b.split()}
    assert not dataset.incomplete().any()


def test_renames_are_stored_in_the_merged_file(load_mix, tmp_path):
    load_mix("sources: [a.json, {path: b.json, rename: {kitty: cat}}]").save(tmp_path / "out.json")
    dataset = load(tmp_path / "out.json")
    assert {source.name: source.renames for source in dataset.sources} == {"a": {}, "b": {"kitty": "cat"}}
    assert [dataset.classes[label] for label in dataset.objects.label] == ["cat", "dog", "no", "cat", "007"]


def test_images_key_overrides_the_image_directory(load_mix, tmp_path):
    (tmp_path / "photos").mkdir()
    for directory in ("in", "photos"):
        (tmp_path / directory / "a").touch()
    assert load_mix("sources: [{path: a.json, images: ..\\photos}]").image_path(0) == tmp_path / "photos" / "a"


ALIAS_EXPANSION_YAML = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sources: [{path: a.json, keep: [cats]}]", r"no class 'cats' to keep \(did you mean 'cat'"),
        ("sources: [{path: a.json, rename: {cow: ox}}]", "no class 'cow' to rename"),
        ("sources: [{path: a.json, rename: {cat: }}]", "no new name"),
        ("sources: [{path: a.json, absent: [cat]}]", "1 objects have that class"),
        ("sources: [{path: a.json, drop: [cat], absent: [cat]}, a.json]", "1 objects have that class"),
        ("sources: [{path: a.json, absent: [cow]}]", "no source has that class"),
        ("sources: [{path: a.json, kept: [cat]}]", "unknown field `kept`"),
        ("sources:\n- path: a.json\n  path: b.json", "line 3: 'path' is given twice"),
        ("sources: [c.json]", "no such file"),
        ("sources: [mix.yaml]", "itself a mix file"),
        ("sources: []", "no sources"),
        ("sources: [a.json", "not valid YAML"),
        ("sources: " + "[" * 20 + "]" * 20, "more than 20 levels"),
        pytest.param("sources: " + "[" * 200_000, "nest", id="nesting"),
        pytest.param(ALIAS_EXPANSION_YAML + "sources: *a30", "more than 100 YAML aliases", id="aliases"),
        pytest.param("#" * (5 << 20), "limit of 4 MB", id="size"),
    ],
)
def test_invalid_mix_file_is_rejected_with_its_cause(load_mix, text, message):
    with pytest.raises(LabelsetsError, match=message):
        load_mix(text)
