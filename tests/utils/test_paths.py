"""Atomic outputs and directory locks, with concurrent and interrupted commands."""

import os
import signal
import subprocess
import sys

import pytest
from cli_helpers import get_cli_error, run_cli
from coco_cases import make_document, write_document

from labelsets import LabelsetsError, load
from labelsets.split import source_of
from labelsets.utils.paths import atomic_output, lock_directory


@pytest.fixture
def coco_path(tmp_path):
    return write_document(tmp_path / "in/a.json", make_document(), with_images=True)


@pytest.mark.parametrize("arguments", ["split --mode disjoint --parts 2", "convert --to yolo", "convert --to voc"])
@pytest.mark.parametrize("output", [".", "../../link"])
def test_an_empty_directory_is_filled_in_place(coco_path, tmp_path, monkeypatch, arguments, output):
    directory = tmp_path / "deep/empty"
    directory.mkdir(parents=True)
    (tmp_path / "link").symlink_to(directory)
    monkeypatch.chdir(directory)
    inode = directory.stat().st_ino
    assert run_cli(*arguments.split(), coco_path, "-o", output).exit_code == 0
    assert directory.stat().st_ino == inode and (tmp_path / "link").is_symlink() and not list(directory.glob(".*"))
    dataset = load(directory)
    assert len(dataset.objects) == 2 and all(dataset.image_path(row).is_file() for row in range(2))
    assert (source_of(directory) is not None) == arguments.startswith("split")


def test_a_directory_is_rejected_as_a_file_output(coco_path, tmp_path):
    (tmp_path / "out.json").mkdir()
    assert "already exists" in get_cli_error("merge", coco_path, "-o", tmp_path / "out.json")


@pytest.mark.parametrize("is_directory", [False, True])
def test_the_slower_of_two_writers_is_rejected(tmp_path, is_directory):
    def write_content(path, text):
        (path / "file" if is_directory else path).write_text(text)

    output = tmp_path / "out"
    with (
        pytest.raises(LabelsetsError, match="already exists"),
        atomic_output(output, is_directory=is_directory) as temporary_path,
    ):
        write_content(temporary_path, "slower")
        if is_directory:
            output.mkdir()
        write_content(output, "faster")
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["faster"]


def test_a_directory_that_is_being_written_is_rejected(coco_path, tmp_path):
    (tmp_path / "out").mkdir()
    with atomic_output(tmp_path / "out", is_directory=True):
        assert "another command" in get_cli_error("convert", coco_path, "--to", "voc", "-o", tmp_path / "out")


def test_a_locked_directory_is_rejected_in_other_processes(tmp_path):
    program = (
        "import pathlib, sys; from labelsets.utils.paths import lock_directory\n"
        "with lock_directory(pathlib.Path(sys.argv[1])): pass"
    )
    command = [sys.executable, "-c", program, tmp_path / "run"]
    with lock_directory(tmp_path / "run"):
        assert b"being written by another command" in subprocess.run(command, capture_output=True).stderr
    assert subprocess.run(command).returncode == 0 and not (tmp_path / "run").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="requires forked workers")
def test_sigterm_stops_the_workers_and_removes_the_output(tmp_path):
    names = [f"{n}.png" for n in range(1000)]
    path = write_document(
        tmp_path / "in/a.json", make_document(objects=[(name, "cat") for name in names]), with_images=True
    )
    # The first image that is written signals the command, so the signal always arrives during the work.
    program = (
        "import os, shutil, signal; from labelsets.cli import main\n"
        "copy, parent = shutil.copyfile, os.getpid()\n"
        "shutil.copyfile = lambda a, b: (copy(a, b), a.name == '0.png' and os.kill(parent, signal.SIGTERM))\n"
        "main()"
    )
    command = [sys.executable, "-c", program, "convert", path, "--to", "yolo", "-o", tmp_path / "out"]
    with subprocess.Popen(command, start_new_session=True) as process:
        assert process.wait(60) == 128 + signal.SIGTERM
    assert list(tmp_path.iterdir()) == [path.parent]
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)
