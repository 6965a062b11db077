import sys

from labelsets.utils.progress import show_progress, show_status


def test_status_is_hidden_during_a_progress_bar_and_cleared_on_exit(capsys, monkeypatch):
    with show_status("Reading"):
        assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with show_status("Reading"):
        assert capsys.readouterr().err == "Reading...\r"
        with show_progress("Files", 2), show_status("Scoring"):
            pass
        output = capsys.readouterr().err
        assert "Scoring" not in output and output.endswith("Reading...\r")
    assert capsys.readouterr().err == " " * len("Reading...") + "\r"
