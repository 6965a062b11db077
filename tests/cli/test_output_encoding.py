"""Output in an encoding other than UTF-8. This needs a subprocess, since Python reads the encoding at startup."""

import os
import subprocess
import sys

import pytest
from coco_cases import make_document, write_document

COMMAND = [sys.executable, "-m", "labelsets.cli"]


@pytest.mark.parametrize(("arguments", "expected"), [("--image a", "C+, annotated (1): \\u732b"), ("--help", "C+")])
def test_unencodable_characters_are_substituted(tmp_path, arguments, expected):
    path = write_document(tmp_path / "a.json", make_document(["猫"], [("a.png", "猫")]))
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    result = subprocess.run([*COMMAND, "stats", path, *arguments.split()], env=environment, capture_output=True)
    assert expected in result.stdout.decode("cp1252")
