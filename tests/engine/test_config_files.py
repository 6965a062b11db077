"""Parsing config overrides from files and from KEY=VALUE arguments."""

import pytest

from labelsets import LabelsetsError
from labelsets.engine.config_files import parse_override, read_overrides


def test_a_json_file_is_parsed_as_json(tmp_path):
    # YAML would reject the tabs, and parse 1e-3 as a string.
    (tmp_path / "a.json").write_text('\ufeff{\n\t"optimizer": {\n\t\t"lr": 1e-3\n\t}\n}', "utf-8")
    assert read_overrides(tmp_path / "a.json") == {"optimizer.lr": 0.001}


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("a.yaml", "input:\n  flip: false\ninput:\n  stretch: true", "line 3: 'input' is given twice"),
        ("a.yaml", "input.flip: true\ninput: {flip: false}", "input.flip is given twice"),
        ("a.json", '{"seed": 1, "seed": 2}', "'seed' is given twice"),
        ("a.yaml", "seed: " + "[" * 5000 + "]" * 5000, "nest"),
        ("a.json", '{"a":' * 100_000 + "1" + "}" * 100_000, "nest"),
        ("a.json", '{"a":' * 2000 + "1" + "}" * 2000, "nest"),
        ("a.yaml", "seed: 2001-13-45", "not valid YAML"),
    ],
    ids=lambda value: value[:20],
)
def test_an_invalid_config_file_is_rejected(tmp_path, file_name, content, message):
    (tmp_path / file_name).write_text(content)
    with pytest.raises(LabelsetsError, match=message):
        read_overrides(tmp_path / file_name)


def test_a_deeply_nested_value_is_rejected():
    with pytest.raises(LabelsetsError, match="nest"):
        parse_override("seed=" + "[" * 5000)
