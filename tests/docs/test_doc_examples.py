"""Every page of the manual runs from top to bottom on the sample data, and prints what it shows.

`sh` and `python` blocks must succeed. `console` and `pycon` blocks must also match their output, where `...` matches
any text. A `yaml` block is written to the file that its first line names.
"""

import doctest
import json
import math
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from string import Template

import pytest
from cli_helpers import run_cli
from coco_cases import summarize_dataset

from labelsets import Dataset, LabelsetsError, load
from labelsets.convert import convert
from labelsets.data.synthetic import draw_shapes
from labelsets.evaluation import read_results

torch = pytest.importorskip("torch")

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
# The code blocks of architecture.md are diagrams.
PAGES = [page for page in (ROOT / "README.md", *sorted(DOCS.glob("*.md"))) if page.stem != "architecture"]
BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
WRITES_RUN_PATTERN = re.compile(r'-o run$|\btrain\(.*, "run"', re.MULTILINE)
COMPARISON_FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
FAST_OVERRIDES = {"max_steps": 1, "batch_size": 2, "workers": 0, "device": "cpu", "precision": "fp32"}
# These avoid a model download and a minute of compilation. tests/match and tests/report cover the other paths.
EXTRA_FLAGS = {"match": ["--spelling-only"], "analyze": ["--no-umap"]}


def read_blocks(page):
    return BLOCK_PATTERN.findall(page.read_text("utf-8"))


def find_block(page_name, language, text=""):
    [code] = [code for kind, code in read_blocks(DOCS / page_name) if kind == language and text in code]
    return code


class PageRunner:
    """Execute the code blocks of one page, with shared shell variables and one Python namespace."""

    def __init__(self, monkeypatch):
        self.monkeypatch = monkeypatch
        self.variables, self.namespace = {}, {}
        self.exit_code, self.last_output = 0, ""

    def run_block(self, language, code):
        if language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                self.run_line(line)
        elif language == "console":
            for line, expected in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", code, re.MULTILINE):
                actual = self.run_line(line)
                assert doctest.OutputChecker().check_output(expected, actual, COMPARISON_FLAGS), f"$ {line}\n{actual}"
        elif language == "python":
            exec(code, self.namespace)
        elif language == "pycon":
            test, failures = doctest.DocTestParser().get_doctest(code, self.namespace, "pycon", None, 0), []
            doctest.DocTestRunner(optionflags=COMPARISON_FLAGS).run(test, out=failures.append, clear_globs=False)
            assert not failures, "".join(failures)
            self.namespace = test.globs
        elif language == "yaml":
            path = Path(code.splitlines()[0].removeprefix("# "))
            path.write_text(code, "utf-8")
            assert len(load(path)) > 0
        else:
            assert language == "json", f"no runner for {language!r} blocks"
            json.loads(code)  # each JSON example has a separate test below
        self.assert_success()

    def assert_success(self):
        assert self.exit_code == 0, f"unexpected exit status {self.exit_code}: {self.last_output}"

    def run_line(self, line):
        """Run one shell line and return its stdout. A nonzero exit status must be shown with `echo $?`."""
        if line == "echo $?":
            exit_code, self.exit_code = self.exit_code, 0
            return f"{exit_code}\n"
        self.assert_success()
        match shlex.split(Template(line).substitute(self.variables), comments=True):
            case [] | ["source", ".venv/bin/activate"]:
                pass
            case [assignment] if "=" in assignment:
                name, _, self.variables[name] = assignment.partition("=")
            case ["labelsets", *arguments]:
                return self.run_command(arguments)
            case ["torchrun", *arguments]:
                return self.run_command(arguments[arguments.index("labelsets.cli") + 1 :])
            case ["python", script, *arguments] if script.startswith("benchmarks/"):
                # Benchmarks need real data, so only their options are checked.
                source = (ROOT / script).read_text("utf-8")
                assert [option for option in arguments if option.startswith("-") and f'"{option}"' not in source] == []
            case ["python", script, *arguments]:
                self.monkeypatch.setattr(sys, "argv", [script, *arguments])
                runpy.run_path(str(ROOT / script), run_name="__main__")
            case ["make", target]:
                assert f"\n{target}:" in (ROOT / "Makefile").read_text("utf-8")
            case ["pip", "install", requirement]:
                assert f"\n{requirement.strip('.[]')} =" in (ROOT / "setup.cfg").read_text("utf-8")
            case ["cd", directory]:
                self.monkeypatch.chdir(directory)
            case ["rm", path]:
                Path(path).unlink()
            case _:
                pytest.fail(f"no runner for the command {line!r}")
        return ""

    def run_command(self, arguments):
        # A subprocess would not get the patched presets. tests/engine covers several processes.
        for option in {"--devices", "--jobs"}.intersection(arguments):
            arguments[arguments.index(option) + 1] = "1"
        result = run_cli(*arguments, *EXTRA_FLAGS.get(arguments[0], []))
        self.exit_code, self.last_output = result.exit_code, f"{arguments}\n{result.output}"
        return result.stdout


@pytest.fixture(scope="module")
def tiny_presets():
    from labelsets.engine import config

    tiny_config = config.apply_overrides(config.make_demo_config(), FAST_OVERRIDES)
    with pytest.MonkeyPatch.context() as patch:
        for preset in config.PRESETS:
            patch.setitem(config.PRESETS, preset, lambda: tiny_config)
        yield


def write_coco_2017(directory, subset):
    """Write COCO's layout and classes, with one object of each class and ten more people."""
    parts = json.loads((ROOT / "splits/coco-disjoint.json").read_bytes())["parts"]
    classes = [name for names in parts for name in names]
    image_directory = directory / f"{subset}2017"
    Dataset.from_columns(
        name=subset,
        classes=classes,
        file_name=draw_shapes(image_directory, 9).images.file_name.tolist(),
        width=128,
        height=96,
        image=sorted([*range(9)] * 10),
        label=[*range(80), *[classes.index("person")] * 10],
        box=[(10, 10, 40, 40)] * 90,
        extra=[{"segmentation": [[10, 10, 50, 10, 50, 50]]}] * 90,
        image_root=image_directory,
    ).save(directory / f"annotations/instances_{subset}2017.json")


def write_voc_2007(directory, image_directory):
    validation = draw_shapes(image_directory, 2, seed=8)
    convert(draw_shapes(image_directory, 3, seed=2), "voc", directory, val=validation, masks=True)
    for list_directory in (directory / "ImageSets").iterdir():
        (list_directory / "train.txt").replace(list_directory / "trainval.txt")
        (list_directory / "val.txt").replace(list_directory / "test.txt")


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory, tiny_presets):
    """The sample data, a run trained on it, and miniature versions of COCO 2017, VOC 2007 and BCCD."""
    from labelsets.engine import train

    directory = tmp_path_factory.mktemp("inputs") / "sample data"
    runpy.run_path(str(DOCS / "create_sample_data.py"))["create_sample_data"](directory)
    write_voc_2007(directory / "voc2007", tmp_path_factory.mktemp("images"))
    shutil.copytree(directory / "voc2007", directory / "bccd")
    for subset in ("train", "val"):
        write_coco_2017(directory / "coco", subset)
    train(load(directory / "shapes.json"), directory / "run", method="baseline")
    return directory


@pytest.mark.parametrize("page", [page for page in PAGES if read_blocks(page)], ids=lambda page: page.stem)
def test_page_runs_from_top_to_bottom(page, input_directory, tmp_path, monkeypatch):
    blocks = read_blocks(page)
    if page.stem != "tutorial":  # the tutorial generates the sample data itself
        shutil.copytree(input_directory, tmp_path, dirs_exist_ok=True)
        if WRITES_RUN_PATTERN.search(page.read_text("utf-8")):
            shutil.rmtree(tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    runner = PageRunner(monkeypatch)
    for language, code in blocks:
        runner.run_block(language, code)


def test_wrong_output_and_failed_commands_are_detected(input_directory, monkeypatch):
    monkeypatch.chdir(input_directory)
    for language, code in [
        ("console", "$ labelsets stats coco.json\n...\ncoco 31 ...\n"),
        ("pycon", ">>> 1 + 1\n3\n"),
        ("sh", "labelsets stats missing.json\n"),
    ]:
        with pytest.raises(AssertionError):
            PageRunner(monkeypatch).run_block(language, code)


def test_masked_loss_ignores_unannotated_classes():
    namespace = {}
    exec(find_block("python.md", "python", "compute_masked_loss"), namespace)
    annotated = [[True, True, False], [False, True, True]]
    dataset = Dataset.from_columns(
        name="pets", classes=["cat", "dog", "cow"], file_name=["a", "b"], width=9, height=9, annotated=annotated
    )
    logits, targets = torch.zeros(2, 1, 3, requires_grad=True), torch.zeros(2, 1, 3)
    loss = namespace["compute_masked_loss"](dataset, logits, targets, torch.tensor([2, 1]))
    loss.backward()
    assert logits.grad[:, 0].tolist() == [[0, 0.5, 0.5], [0.5, 0.5, 0]]
    assert loss.item() == pytest.approx(4 * math.log(2))
    with pytest.raises(LabelsetsError, match="no image has the id 9"):
        namespace["compute_masked_loss"](dataset, logits, targets, [9, 1])


def write_json_example(page_name, directory):
    path = directory / "example.json"
    path.write_text(find_block(page_name, "json"), "utf-8")
    return path


def test_dataset_format_example(tmp_path):
    images = summarize_dataset(load(write_json_example("format.md", tmp_path)))
    assert [image[:2] for image in images.values()] == [({"cat", "dog"}, set()), ({"cat"}, {"dog"})]


def test_weak_label_example(tmp_path):
    dataset = load(write_json_example("semantic.md", tmp_path))
    assert dataset.field(0, "point") == [40.5, 61.5]
    assert dataset.annotated([1]).tolist() == [[True, False]]
    assert dataset.incomplete([1]).tolist() == [[False, True]]


def test_results_file_example(input_directory, tmp_path):
    detections = read_results(write_json_example("evaluation.md", tmp_path), load(input_directory / "val.json"))
    assert (detections.image.tolist(), detections.label.tolist()) == ([0], [1])


def test_semantic_defaults_match_the_settings_page(input_directory, tmp_path):
    from labelsets.engine import config, train

    train(load(input_directory / "coco.json"), tmp_path / "run", task="semantic")
    stored = config.flatten_mapping(json.loads((tmp_path / "run/config.json").read_bytes())["settings"])
    documented = re.findall(r"`([a-z_.]+)=(\w+)`", (DOCS / "settings.md").read_text("utf-8"))
    assert len(documented) == 4
    expected = config.flatten_config(config.apply_overrides(config.Config(), dict(documented)))
    assert all(stored[key] == expected[key] for key, _ in documented)
