"""The command group: help, suggestions and shell completion."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from cli_helpers import get_cli_error, run_cli
from labelsets.cli import COMMAND_GROUPS, main

ROOT = Path(__file__).parents[2]
COMMANDS = [name for names in COMMAND_GROUPS.values() for name in names]


def test_help_does_not_import_slow_libraries():
    program = "import sys; from labelsets.cli import main; main(['--help'], standalone_mode=False); print(*sys.modules)"
    words = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout.split()
    assert set(COMMANDS) <= set(words)
    assert not {"torch", "pandas", "numpy"} & set(words)


def test_help_does_not_truncate_the_command_summaries():
    assert "..." not in run_cli("--help").stdout.partition("Options:")[2]


@pytest.mark.parametrize("name", COMMANDS)
def test_command_help_has_an_example(name):
    assert f"labelsets {name}" in run_cli(name, "--help").stdout.partition("Example")[2]


def test_misspelled_command_gets_a_suggestion():
    assert "'predict'" in get_cli_error("predcit")


def test_shell_completion_lists_matching_commands(monkeypatch):
    # click derives the variable's name from the program name, which is the group's name in tests.
    monkeypatch.setenv(f"_{main.name.upper()}_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", "labelsets com")
    monkeypatch.setenv("COMP_CWORD", "1")
    assert run_cli().stdout.split() == ["plain,compare", "plain,complete"]


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda page: page.name)
def test_options_and_links_in_the_docs_exist(page):
    text = page.read_text("utf-8")
    for name, arguments in re.findall(r"^\s*labelsets (\w+)([^#|>\n]*)", text.replace("\\\n", " "), re.MULTILINE):
        if name in COMMANDS:
            options = {option for parameter in main.get_command(None, name).params for option in parameter.opts}
            assert set(re.findall(r"(?<= )--?[a-z][\w-]*", arguments)) <= options | {"--help"}
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists()
