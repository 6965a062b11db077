"""Run CLI commands in the test process."""

from click.testing import CliRunner
from labelsets.cli import main


def run_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def get_cli_error(*arguments):
    """Assert that the command fails with exactly one error line, and return that line."""
    result = run_cli(*arguments)
    assert result.exit_code != 0
    [line] = [line for line in result.stderr.splitlines() if line.startswith("Error: ")]
    return line
