"""The contents of the wheel, and the public API."""

import inspect
import re
import shutil
import subprocess
import sys
import zipfile
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pytest

import labelsets

ROOT = Path(__file__).parent.parent
INSTALLED_DIRECTORIES = {"labelsets": "labelsets", "cli": "labelsets/cli", "splits": "labelsets/splits"}
TOP_LEVEL_NAMES = ["Dataset", "LabelsetsError", "load"]
# The documented functions and classes of each public module. The names in a module's `__all__` are tested too.
PUBLIC_MODULES = {
    "check": ["check", "Report"],
    "convert": ["convert"],
    "engine": ["train", "compare", "complete", "load_model", "image_features", "Detector", "Segmenter"],
    "evaluation": ["Detections", "evaluate", "read_results", "write_results"],
    "match": ["match"],
    "merge": ["merge"],
    "report": ["analyze", "analysis_page", "RunOutput", "stats_page", "compare_page"],
    "split": ["split", "source_of", "Split"],
    "stats": ["stats", "image_stats", "Stats"],
    "tags": ["probable_classes", "with_tags"],
    "weaken": ["weaken"],
}


def test_wheel_contains_every_file_in_one_package(tmp_path):
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    expected = set()
    for directory, installed in INSTALLED_DIRECTORIES.items():
        copy = shutil.copytree(ROOT / directory, tmp_path / directory, ignore=shutil.ignore_patterns("__pycache__"))
        expected |= {f"{installed}/{path.relative_to(copy).as_posix()}" for path in copy.rglob("*") if path.is_file()}
    program = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, capture_output=True)
    [wheel] = (tmp_path / "dist").iterdir()
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


def test_dir_lists_exactly_the_public_names_and_modules():
    assert labelsets.load  # this imports internal subpackages, which must not be listed
    assert dir(labelsets) == sorted([*TOP_LEVEL_NAMES, *PUBLIC_MODULES, "__version__"])


def find_any_annotations(name, target):
    """Yield a message for each parameter, return value or attribute of `target` that is annotated as bare `Any`."""
    for key, annotation in inspect.get_annotations(target).items():
        if not key.startswith("_") and re.fullmatch(r"(\w+\.)?Any( \| None)?", str(annotation)):
            yield f"{name}: {key} is annotated as Any"


def find_api_violations(name, target):
    """Yield a message for each bare `Any` and missing docstring in a function, or in a class's public members."""
    if inspect.isclass(target):
        for base in target.__mro__:
            if base.__module__.startswith("labelsets"):
                yield from find_any_annotations(name, base)
                for key, member in vars(base).items():
                    if not key.startswith("_"):
                        yield from find_api_violations(f"{name}.{key}", getattr(target, key, member))
    elif isinstance(target, property | cached_property):
        yield from find_any_annotations(name, target.fget if isinstance(target, property) else target.func)
    elif inspect.isfunction(target) or inspect.ismethod(target):
        yield from find_any_annotations(name, inspect.unwrap(target))
        if not inspect.getdoc(target):
            yield f"{name} has no docstring"


@pytest.mark.parametrize("module_name", ["labelsets", *PUBLIC_MODULES])
def test_public_api_has_types_and_docstrings(module_name):
    if module_name == "engine" and find_spec("torch") is None:
        pytest.skip("torch is not installed")
    module = labelsets if module_name == "labelsets" else getattr(labelsets, module_name)
    names = sorted({*PUBLIC_MODULES.get(module_name, TOP_LEVEL_NAMES), *getattr(module, "__all__", ())})
    assert [message for name in names for message in find_api_violations(name, getattr(module, name))] == []


def test_api_violations_are_detected():
    class Example:
        __module__ = "labelsets.example"
        attribute: Any

        def get_value(self, key: Any, mapping: dict[str, Any]) -> "Any | None": ...

    assert list(find_api_violations("Example", Example)) == [
        "Example: attribute is annotated as Any",
        "Example.get_value: key is annotated as Any",
        "Example.get_value: return is annotated as Any",
        "Example.get_value has no docstring",
    ]
