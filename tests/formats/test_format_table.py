"""The `FORMATS` table drives detection, the unsupported-format error and the choices of `convert --to`."""

import subprocess
import sys

import pytest
from cli_helpers import get_cli_error, run_cli
from format_samples import write_file, write_voc_dataset

from labelsets.convert import convert
from labelsets.formats import FORMATS, OUTPUT_FORMATS


def test_importing_the_table_imports_no_reader_or_writer():
    program = "import sys, labelsets.formats; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout.split()
    assert not [name for name in modules if name == "numpy" or name.startswith("labelsets.formats.")]


def test_unsupported_format_error_lists_every_format(tmp_path):
    message = get_cli_error("stats", write_file(tmp_path / "a.pdf", "text"))
    assert "a.pdf: not a supported format" in message
    assert all(format_.description in message for format_ in FORMATS.values())


def test_convert_help_lists_every_output_format():
    assert "--to [coco|lvis|voc|yolo]" in run_cli("convert", "--help").stdout


@pytest.mark.parametrize("name", OUTPUT_FORMATS)
def test_each_format_detects_and_reads_its_output(name, tmp_path):
    format_ = FORMATS[name]
    output_path = tmp_path / ("output" if format_.is_directory else "output.json")
    convert(write_voc_dataset(tmp_path / "voc", "ab"), name, output_path)
    assert output_path.is_dir() == format_.is_directory
    assert {other.reader for other in FORMATS.values() if other.detect(output_path)} == {format_.reader}
    assert len(format_.read(output_path, None, "train").objects) == 2
