"""docs/settings.md is current and describes every setting."""

import runpy
from pathlib import Path

import pytest

pytest.importorskip("torch")

from labelsets.engine.config import Config, Section, flatten_config

GENERATOR = runpy.run_path(str(Path(__file__).parents[2] / "docs/generate_settings.py"))


class PartlyDescribedConfig(Section, frozen=True):
    # Described above.
    first: int = 1
    second: int = 2  # Described inline.
    third: int = 3


def test_the_page_is_current():
    assert GENERATOR["PAGE_PATH"].read_text("utf-8") == GENERATOR["render_page"](), "run docs/generate_settings.py"


def test_the_page_lists_every_key():
    page = GENERATOR["render_page"]()
    assert [key for key in flatten_config(Config()) if f"| `{key}`" not in page] == []


def test_descriptions_come_from_trailing_and_preceding_comments():
    expected = {"first": "Described above.", "second": "Described inline.", "third": None}
    assert GENERATOR["read_descriptions"](PartlyDescribedConfig) == expected


def test_a_field_without_a_description_is_rejected():
    class UndescribedConfig(Section, frozen=True):
        seed: int = 0

    with pytest.raises(ValueError, match="seed has no description"):
        GENERATOR["render_section"]("General", UndescribedConfig)
