"""`labelsets compare`, and the table that it builds."""

import json

import pytest
from cli_helpers import get_cli_error, run_cli

from labelsets.engine import Detector
from labelsets.engine.comparison import build_table
from labelsets.engine.runs.metrics import read_metrics


def test_compare_builds_its_table_and_resumes_only_with_the_same_settings(split_directory, tmp_path):
    dataset_path, output_directory = split_directory.parent / "shapes.json", tmp_path / "comparison"
    # Forty steps are enough for an AP well above 0.
    options = ("--preset", "demo", "--set", "workers=0", "--set", "batch_size=4", "--epochs", 10, "--json")
    command = ("compare", dataset_path, "--val", dataset_path, "-o", output_directory, *options)
    run_cli(*command, "--mode", "disjoint", "--seeds", 1)
    weights_path = output_directory / "runs/all-labels/seed_0/model.safetensors"
    modification_time = weights_path.stat().st_mtime_ns
    result = run_cli(*command, "--mode", "disjoint", "--method", "marginal", "--longer-baseline", 1.5, "--jobs", 2)
    assert "6 of 8 runs are pending" in result.stderr
    assert weights_path.stat().st_mtime_ns == modification_time
    assert read_metrics(output_directory / "runs/disjoint/baseline-x1.5/seed_1")[-1]["step"] == 60

    [split] = json.loads(result.stdout)["splits"]
    rows = {row["method"]: row for row in split["rows"]}
    seed_counts = {method: row["seeds"] for method, row in rows.items()}
    assert seed_counts == {"all labels": 2, "baseline": 2, "baseline ×1.5": 2, "marginal": 2, "teacher": 1}
    detectors = [Detector.load(output_directory / f"runs/disjoint/marginal/seed_{seed}") for seed in (0, 1)]
    first_ap, second_ap = (detector.evaluate(dataset_path).bbox.AP for detector in detectors)
    assert min(first_ap, second_ap) > 0.03
    assert first_ap != second_ap
    assert rows["marginal"]["AP"] == pytest.approx((first_ap + second_ap) / 2)
    assert rows["all labels"]["AP"] > rows["baseline"]["AP"] > 0
    assert "marginal" in (output_directory / "report.html").read_text()
    assert get_cli_error(*command, "--set", "optimizer.lr=0.1").endswith("terms.json differs in optimizer.lr")


def test_semantic_task_is_rejected_before_anything_is_written(split_directory, tmp_path):
    dataset_path, options = split_directory.parent / "shapes.json", ("--preset", "demo", "--set", "task=semantic")
    error = get_cli_error("compare", dataset_path, "--val", dataset_path, "-o", tmp_path / "comparison", *options)
    assert "task must be detection" in error and not (tmp_path / "comparison").exists()


def test_gap_closed_matches_its_analytic_value(tmp_path):
    documents = {"splits/s/split.json": {"share_lost": 0.25, "train": [{"name": "p", "classes": ["A"]}]}}
    for directory, aps in {"all-labels": [0.4], "s/baseline": [0.29, 0.31], "s/knn": [0.37]}.items():
        for seed, ap in enumerate(aps):
            box_scores = {"AP": ap, "AP50": 0, "recall": 2 * ap, "per_class": {"a": ap / 2, "b": None}}
            documents[f"runs/{directory}/seed_{seed}/scores.json"] = {"bbox": box_scores, "minutes": 1}
    for relative_path, document in documents.items():
        (tmp_path / relative_path).parent.mkdir(parents=True)
        (tmp_path / relative_path).write_text(json.dumps(document))
    rows = build_table(tmp_path)["splits"][0]["rows"]
    assert [row["gap_closed"] for row in rows] == pytest.approx([1, 0, 0.7])
    assert [row["recall"] for row in rows] == pytest.approx([2 * row["AP"] for row in rows])
    assert (rows[1]["AP_spread"], rows[1]["per_label_set"]["p"]) == pytest.approx((0.01 * 2**0.5, 0.15))
