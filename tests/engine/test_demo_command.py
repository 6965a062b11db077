"""`labelsets demo`"""

from cli_helpers import run_cli

from labelsets.engine import Detector


def test_the_demo_trains_both_methods_from_random_weights(tmp_path):
    result = run_cli("demo", "--max-steps", 2, "-o", tmp_path / "demo")
    table_rows = result.stdout.split("Box AP50")[1].splitlines()[2:4]
    assert [row.split()[0] for row in table_rows] == ["baseline", "teacher"]
    assert Detector.load(tmp_path / "demo" / "teacher").run.settings.model.weights == "random"
