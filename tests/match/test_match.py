import json
import subprocess
import sys

import numpy as np
import pytest
import yaml
from cli_helpers import run_cli

from labelsets import Dataset, LabelsetsError, load
from labelsets.match import Matches, Proposal, encoder, match


def write_class_lists(directory, *name_lists):
    paths = [directory / f"list {index}.txt" for index in range(len(name_lists))]
    for path, names in zip(paths, name_lists, strict=True):
        path.write_text("\n".join(names), "utf-8")
    return paths


@pytest.fixture(scope="module")
def models():
    pytest.importorskip("tokenizers")
    try:
        return [encoder.load_encoder(name) for name in (encoder.EMBEDDING_MODEL, encoder.ENTAILMENT_MODEL)]
    except LabelsetsError as error:
        pytest.skip(str(error))


def get_relations(matches):
    return {(row["a"], row["b"]): row["relation"] for row in matches.to_json()}


def write_dataset(path, classes):
    class_count = len(classes)
    columns = {
        "image": [0] * class_count,
        "label": range(class_count),
        "box": [[1, 1, 5, 5]] * class_count,
        "width": 9,
        "height": 9,
    }
    Dataset.from_columns(name=path.stem, classes=classes, file_name=[f"{path.stem}.jpg"], **columns).save(path)
    return path


def test_spelling_finds_variants_plurals_and_listed_synonyms(tmp_path):
    first = ["Dining Table", "knife", "berry", "glass", "bus", "sofa/couch", "left/right hand", "cat"]
    second = ["dining_table", "Knives", "berries", "glasses", "buses", "couch", "LeftHand", "dog"]
    assert get_relations(match(*write_class_lists(tmp_path, first, second), spelling_only=True)) == {
        ("Dining Table", "dining_table"): "same",
        ("knife", "Knives"): "same",
        ("berry", "berries"): "same",
        ("bus", "buses"): "same",
        ("sofa/couch", "couch"): "synonym",
        ("left/right hand", "LeftHand"): "synonym",
    }


def test_meaning_distinguishes_synonyms_subclasses_and_parts_from_similar_names(models, tmp_path):
    first = ["fridge", "hard hat", "automobile", "dog", "oak tree", "bicycle", "cat", "fork"]
    second = ["refrigerator", "hardhat", "car", "poodle", "tree", "bicycle wheel", "horse", "spoon"]
    assert get_relations(match(*write_class_lists(tmp_path, first, second))) == {
        ("hard hat", "hardhat"): "same",
        ("fridge", "refrigerator"): "synonym",
        ("automobile", "car"): "synonym",
        ("dog", "poodle"): "broader",
        ("oak tree", "tree"): "narrower",
        ("bicycle", "bicycle wheel"): "part",
    }


def test_an_ambiguous_name_is_flagged_and_not_renamed(models, tmp_path):
    matches = match(*write_class_lists(tmp_path, ["mouse", "laptop"], ["Mouse", "Computer mouse", "Laptop"]))
    (flagged,) = [p for p in matches.proposals if p.rival]
    assert (flagged.a, flagged.b, flagged.rival) == ("mouse", "Mouse", "Computer mouse")
    matches.save(tmp_path / "mix.yaml")
    text = (tmp_path / "mix.yaml").read_text()
    assert "# mouse: Computer mouse" in text
    assert not any(source.get("rename") for source in yaml.safe_load(text)["sources"])


def test_the_encoder_agrees_with_torch(models):
    torch = pytest.importorskip("torch")
    model, name = models[0], "encoder.layer.0"
    layer = torch.nn.TransformerEncoderLayer(384, 12, 1536, 0, "gelu", 1e-12, batch_first=True)
    module_names = {"self_attn.out_proj": "attention.output.dense", "norm1": "attention.output.LayerNorm"}
    module_names |= {"linear1": "intermediate.dense", "linear2": "output.dense", "norm2": "output.LayerNorm"}
    state = {}
    for parameter in ("weight", "bias"):
        state |= {
            f"{torch_name}.{parameter}": model.weights[f"{name}.{bert_name}.{parameter}"]
            for torch_name, bert_name in module_names.items()
        }
        parts = [model.weights[f"{name}.attention.self.{role}.{parameter}"] for role in ("query", "key", "value")]
        state[f"self_attn.in_proj_{parameter}"] = np.concatenate(parts)
    layer.load_state_dict({key: torch.tensor(value) for key, value in state.items()})
    x = np.random.default_rng(0).normal(0, 0.5, (2, 5, 384)).astype(np.float32)
    np.testing.assert_allclose(model._forward_layer(x, x, name), layer(torch.tensor(x)).detach().numpy(), atol=5e-3)


def test_the_command_writes_a_mix_file_that_merges_synonyms_without_importing_torch(models, tmp_path):
    paths = (
        write_dataset(tmp_path / "a.json", ["automobile", "dog"]),
        write_dataset(tmp_path / "b b.json", ["car", "poodle"]),
    )
    mix = tmp_path / "output" / "mix.yaml"
    code = "import sys; sys.modules['torch'] = None; from labelsets.cli import main; main()"
    command = [sys.executable, "-c", code, "match", *paths, "--json", "-o", mix]
    proposals = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert [(p["a"], p["b"], p["relation"]) for p in proposals] == [
        ("automobile", "car", "synonym"),
        ("dog", "poodle", "broader"),
    ]
    assert load(mix).classes == ("automobile", "dog", "poodle")
    mix.write_text(mix.read_text().replace("# poodle", "poodle"))
    assert load(mix).classes == ("automobile", "dog")


@pytest.mark.parametrize("name", ["no", "1", "1e3", "a: b # c", "[red]", "*x", "null", "tea\ncup", "猫", "-", "a'\"\\"])
def test_any_name_round_trips_through_the_mix_file(tmp_path, name):
    paths = write_dataset(tmp_path / "a.json", [name]), write_dataset(tmp_path / "b: #.json", [f"{name}x"])
    proposal = Proposal(name, f"{name}x", "synonym", 0.9, f"like {name}")
    Matches(paths, ({name: name}, {f"{name}x": f"{name}x"}), (proposal,)).save(tmp_path / "mix.yaml")
    assert load(tmp_path / "mix.yaml").classes == (name,)


def test_renames_chain_over_three_sources_and_never_merge_two_classes_of_one_source(tmp_path):
    paths = write_class_lists(tmp_path, ["sofa/couch", "box"], ["couch/settee", "box", "boxes"], ["settee"])
    match(*paths, spelling_only=True).save(tmp_path / "mix.yaml")
    assert load(tmp_path / "mix.yaml").classes == ("sofa", "box", "boxes")


def test_invalid_input_prints_one_error_line_and_writes_nothing(tmp_path):
    first, second, empty = map(str, write_class_lists(tmp_path, ["cat"], ["cats"], []))
    for arguments, message in [
        ([first], "two or more"),
        ([first, empty], "no class names"),
        ([first, str(tmp_path / "missing.txt")], "no such file"),
        ([first, second, "-o", first], "already exists"),
    ]:
        result = run_cli("match", "--spelling-only", "-o", tmp_path / "mix.yaml", *arguments)
        assert (result.exit_code, len(result.output.splitlines())) == (1, 1)
        assert message in result.output
    assert not (tmp_path / "mix.yaml").exists()


def test_errors_for_a_missing_extra_and_a_failed_download_state_the_remedy(monkeypatch):
    hub = pytest.importorskip("huggingface_hub")

    def raise_connection_error(*_):
        raise ConnectionError

    monkeypatch.setattr(hub, "hf_hub_download", raise_connection_error)
    with pytest.raises(LabelsetsError, match=r"cannot download.*--spelling-only"):
        encoder.Encoder("not/cached")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(LabelsetsError, match="'match' extra"):
        encoder.Encoder("not/cached")


def test_matches_have_a_length_and_a_short_repr(tmp_path):
    matches = match(*write_class_lists(tmp_path, ["cat", "dog", "cow"], ["cats", "Dog"]), spelling_only=True)
    assert (len(matches), repr(matches)) == (2, "<Matches: 2 proposals for 2 datasets>")
