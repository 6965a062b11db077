"""The links, command options and Python names in the manual exist, and every command option is documented."""

import inspect
import re
from functools import reduce
from pathlib import Path

import pytest
from cli_helpers import run_cli

import labelsets

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
OPTION_PATTERN = re.compile(r"(?<![\w-])--[a-z][a-z-]*")


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^a-z0-9_ -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", read_prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in get_anchors(target), f"{path}#{anchor}"


def test_readme_links_to_every_page():
    readme = read_prose(ROOT / "README.md")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}" not in readme] == []


def test_documented_options_equal_the_cli_options():
    commands = re.findall(r"^  (\w+)  ", run_cli("--help").stdout.partition("Options:")[2], re.MULTILINE)
    assert len(commands) == 15
    command_page = read_prose(ROOT / "docs/commands.md")
    assert [command for command in commands if not re.search(rf"`{command}[ `]", command_page)] == []
    help_text = "".join(run_cli(command, "--help").stdout for command in commands)
    cli_options = set(re.findall(r"^  (?:-\w, )?(--[a-z-]+)", help_text, re.MULTILINE))
    user_pages = [page for page in ROOT.glob("docs/*.md") if page.stem not in ("architecture", "performance")]
    assert set(OPTION_PATTERN.findall("".join(map(read_prose, user_pages)))) == cli_options


def test_function_table_matches_the_signatures():
    pytest.importorskip("torch")
    table = read_prose(ROOT / "docs/python.md").partition("## Functions")[2].partition("##")[0]
    first_column = "".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE))
    calls = re.findall(r"`([\w.]+)\((.*?)\)`", first_column)
    assert len(calls) > 15
    for name, arguments in calls:
        function = reduce(getattr, name.split("."), labelsets)
        positional = [argument for argument in arguments.split(", ") if not argument.endswith("=")]
        keywords = [argument.removesuffix("=") for argument in arguments.split(", ") if argument.endswith("=")]
        inspect.signature(function).bind(*positional, **dict.fromkeys(keywords))
