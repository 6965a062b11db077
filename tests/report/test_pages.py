import json
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from cli_helpers import run_cli
from PIL import Image

from labelsets import Dataset, LabelsetsError, engine, load
from labelsets.data.synthetic import draw_shapes
from labelsets.evaluation import Detections
from labelsets.report import RunOutput, analysis_page, analyze, compare_page, stats_page

HTML_NAME = "<script>document.title='run'</script>"
BOX_A, BOX_B = [10, 10, 20, 20], [60, 30, 20, 20]


class ParsedPage(HTMLParser):
    """The tags of a page, and its tables' rows as lists of text."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.rows, self.in_table = [], [], False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "tr":
            self.in_table = True
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        self.in_table &= tag != "table"

    def handle_data(self, text):
        if self.in_table and self.rows[-1]:
            self.rows[-1][-1] = " ".join((self.rows[-1][-1] + " " + text).split())

    def get_row(self, heading):
        return next([cell for cell in row[1:] if cell] for row in self.rows if row[0] == heading)

    def count_tags(self, tag):
        return sum(name == tag for name, _ in self.tags)


def parse_page(path):
    return ParsedPage(path.read_text("utf-8"))


def make_dataset(directory, classes, image, label, box, image_count=2, **options):
    for index in range(min(image_count, 4)):
        Image.new("RGB", (100, 60), "white").save(directory / f"{index}.png")
    names = [f"{index % 4}.png" for index in range(image_count)]
    columns = {"image": image, "label": label, "box": box, "width": 100, "height": 60}
    return Dataset.from_columns(
        name=HTML_NAME, classes=classes, file_name=names, image_root=directory, **columns, **options
    )


def make_perfect_run(dataset, name="run"):
    objects = dataset.objects
    detections = Detections(
        classes=dataset.classes, image=objects.image, label=objects.label, box=objects.box, score=objects.area
    )
    object_features = np.random.default_rng(0).normal(size=(len(dataset.classes), 8))[objects.label]
    return RunOutput(name, detections, (np.arange(len(objects)), object_features))


def make_comparison_table(classes):
    def make_row(method, ap, spread, gap):
        scores = {"AP": ap, "AP_spread": spread, "AP50": 2 * ap, "gap_closed": gap}
        tables = {"per_label_set": {"a": ap, HTML_NAME: None}, "per_class": dict.fromkeys(classes, ap)}
        return {"method": method, "seeds": 1 if spread is None else 3, "minutes": 1.5, **scores, **tables}

    rows = [
        make_row("all labels", 0.4, None, None),
        make_row("baseline", 0.2, 0.01, 0.0),
        make_row("knn", 0.25, 0.02, 0.25),
    ]
    return {"splits": [{"name": HTML_NAME, "kept": 0.7, "label_sets": ["a", HTML_NAME], "rows": rows}]}


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """A directory with each type of page, for 1,200 classes and options objects than any page shows."""
    directory = tmp_path_factory.mktemp("pages")
    classes, rows = [HTML_NAME, *(f"class {index}" for index in range(1, 1200))], np.arange(4800)
    dataset = make_dataset(directory, classes, rows // 8, rows % 1200, [BOX_A] * len(rows), image_count=600)
    stats_page(dataset, directory / "stats.html")
    analysis_page(
        dataset,
        [make_perfect_run(dataset, HTML_NAME), make_perfect_run(dataset)],
        directory / "analyze.html",
        umap=False,
    )
    compare_page(make_comparison_table(classes), directory / "compare.html")
    return directory


@pytest.mark.parametrize("name", ["stats", "analyze", "compare"])
def test_pages_are_small_and_self_contained_and_names_are_escaped(pages, name):
    page = parse_page(pages / f"{name}.html")
    assert (pages / f"{name}.html").stat().st_size < 3e6
    assert page.count_tags("script") == 1
    assert {HTML_NAME, "class 1199"} <= {row[0] for row in page.rows}
    urls = [value for _, attributes in page.tags for key, value in attributes.items() if key in ("src", "href")]
    assert all(url.startswith("data:image/jpeg") for url in urls)


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_images_load_and_tables_sort_and_filter_in_chromium(pages, tmp_path):
    probe = """<script>onload = () => {
      const container = document.querySelector(".long"), search = container.querySelector("input");
      container.querySelector("th").click();
      container.querySelector("th").click();
      search.value = "CLASS 99";
      search.dispatchEvent(new Event("input"));
      const shown = [...container.querySelectorAll("tbody tr:not([hidden])")].map((row) => row.cells[0].textContent);
      const widths = [...document.images].map((image) => image.naturalWidth);
      document.body.textContent = JSON.stringify({ shown, widths, isInjected: document.title === "run" });
    }</script>"""
    (tmp_path / "page.html").write_text((pages / "stats.html").read_text("utf-8") + probe, "utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
    command = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "page.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    actual = json.loads(re.search(r"<body>(\{.*\})", dom)[1])
    assert actual == {
        "shown": [*(f"class {index}" for index in range(999, 989, -1)), "class 99"],
        "widths": [100] * 12,
        "isInjected": False,
    }


def test_the_report_of_a_split_counts_what_each_class_lost(tmp_path):
    make_dataset(tmp_path, ["cat", "dog"], np.arange(8) // 2, [0, 1] * 4, [BOX_A, BOX_B] * 4, 4).save(
        tmp_path / "all.json"
    )
    split, page = tmp_path / "split", tmp_path / "a page.html"
    assert run_cli("split", tmp_path / "all.json", "--mode=disjoint", "--parts=2", "-o", split).exit_code == 0
    assert run_cli("stats", split, "--report", page).exit_code == 0
    for index in range(2):
        part = json.loads((tmp_path / "split" / f"train_{index}.json").read_text())
        kept, (name,) = len(part["annotations"]), part["label_sets"][0]["classes"]
        assert parse_page(page).get_row(name) == list(map(str, [kept, 4 - kept, 100 - 25 * kept, kept, 4 - kept]))
    original_bytes = page.read_bytes()
    result = run_cli("stats", split, "--report", page)
    assert (result.exit_code, "already exists" in result.output, page.read_bytes()) == (1, True, original_bytes)


def test_a_report_skips_images_that_cannot_be_opened(tmp_path, caplog):
    dataset = make_dataset(tmp_path, ["cat"], [0, 1], [0, 0], [BOX_A, BOX_B])
    (tmp_path / "0.png").write_text("not an image")
    stats_page(dataset, tmp_path / "page.html")
    assert parse_page(tmp_path / "page.html").count_tags("img") == 1
    assert "0.png" in caplog.text


def test_error_counts_match_analytic_values(tmp_path):
    annotated = np.array([[True, True], [True, False]])
    objects = [0, 0, 1, 1], [0, 1, 0, 0], [BOX_A, BOX_B, BOX_A, BOX_B]
    dataset = make_dataset(tmp_path, ["cat", "dog"], *objects, annotated=annotated, crowd=[0, 0, 0, 1])
    rows = [
        (0, 0, BOX_A),  # correct
        (0, 0, BOX_A),  # duplicate
        (0, 0, BOX_B),  # wrong class
        (1, 0, [20, 10, 20, 20]),  # localization error: IoU 1/3
        (0, 1, [35, 35, 10, 10]),  # background
        (1, 1, BOX_A),  # dog is in C⁻
        (1, 0, BOX_B),  # on a crowd
        (0, 1, BOX_B),  # correct, but below min_score
    ]
    image, label, box = (np.array(column) for column in zip(*rows, strict=True))
    detections = Detections(classes=dataset.classes, image=image, label=label, box=box, score=np.linspace(0.9, 0.2, 8))
    analysis_page(dataset, [RunOutput("run", detections)], tmp_path / "page.html", min_score=0.25)
    page = parse_page(tmp_path / "page.html")
    error_types = ["Correct", "Duplicate", "Wrong class", "Localization error", "Background", "Not evaluable", "Missed"]
    assert [page.get_row(error_type)[0] for error_type in error_types] == ["1"] * 6 + ["2"]
    assert page.get_row("cat") == ["2", "50.5", "1", "1", "1", "0", "0", "1"]
    assert page.get_row("dog") == ["1", "50.0", "0", "0", "0", "1", "1", "1"]


def test_analyze_runs_two_run_directories_on_the_dataset(tmp_path):
    pytest.importorskip("torch")
    dataset = draw_shapes(tmp_path / "images", 6)
    dataset.save(tmp_path / "dataset.json")
    engine.train(dataset, tmp_path / "a" / "run", preset="demo", settings={"max_steps": 1, "workers": 0})
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    runs, page = [str(tmp_path / parent / "run") for parent in "ab"], tmp_path / "page.html"
    result = run_cli("analyze", *runs, tmp_path / "dataset.json", "-o", page, "--no-umap")
    assert result.exit_code == 0, result.output
    correct, missed = (list(map(int, parse_page(page).get_row(error_type)[:2])) for error_type in ("Correct", "Missed"))
    assert np.add(correct, missed).tolist() == [len(dataset.objects)] * 2
    assert [parse_page(page).get_row(run)[0] for run in runs] == [str(len(dataset.objects))] * 2
    analyze(runs, tmp_path / "dataset.json", tmp_path / "from_path.html", umap=False)
    assert (tmp_path / "from_path.html").read_bytes() == page.read_bytes()


def test_a_run_without_detections_misses_every_object(tmp_path):
    dataset = make_dataset(tmp_path, ["cat"], [0, 1], [0, 0], [BOX_A, BOX_B])
    no_detections = make_perfect_run(dataset).detections.select(np.zeros(2, bool))
    analysis_page(dataset, [RunOutput("run", no_detections)], tmp_path / "page.html")
    assert parse_page(tmp_path / "page.html").get_row("Missed")[0] == "2"


@pytest.mark.parametrize(
    ("run_count", "options", "message"),
    [(3, {}, "one run, or two"), (1, {"crowd": True}, "no labeled"), (1, {"extra": [{"origin": "model"}]}, "model-")],
)
def test_invalid_analysis_arguments_are_rejected(tmp_path, run_count, options, message):
    dataset = make_dataset(tmp_path, ["cat"], [0], [0], [BOX_A], **options)
    with pytest.raises(LabelsetsError, match=message):
        analysis_page(dataset, [make_perfect_run(dataset)] * run_count, tmp_path / "page.html")
    assert not (tmp_path / "page.html").exists()


def test_the_comparison_shows_percentages_and_dashes(tmp_path):
    compare_page(make_comparison_table(["cat"]), tmp_path / "page.html")
    page = parse_page(tmp_path / "page.html")
    assert page.get_row("knn") == ["25.0 ± 2.0", "50.0", "–", "25%", "25.0", "–", "3", "1.5"]
    assert page.get_row("all labels") == ["40.0", "80.0", "–", "–", "40.0", "–", "1", "1.5"]
    assert page.get_row("cat") == ["40.0", "20.0", "25.0"]


def test_pages_accept_a_dataset_path(tmp_path):
    make_dataset(tmp_path, ["cat"], [0, 1], [0, 0], [BOX_A, BOX_B]).save(tmp_path / "dataset.json")
    dataset = load(tmp_path / "dataset.json")
    for name, argument in ("dataset", dataset), ("path", tmp_path / "dataset.json"):
        stats_page(argument, tmp_path / name / "stats.html")
        analysis_page(argument, [make_perfect_run(dataset)], tmp_path / name / "analyze.html")
    for name in "stats.html", "analyze.html":
        assert (tmp_path / "path" / name).read_bytes() == (tmp_path / "dataset" / name).read_bytes()


def test_run_output_has_a_short_repr(tmp_path):
    dataset = make_dataset(tmp_path, ["cat"], [0, 1], [0, 0], [BOX_A, BOX_B])
    assert repr(make_perfect_run(dataset)) == "<RunOutput: 'run', 2 detections>"
