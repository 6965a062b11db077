"""Importing the library changes no process-wide state."""

import subprocess
import sys


def test_submodules_import_lazily_and_add_no_warning_filter():
    program = (
        "import warnings, numpy, PIL.Image; filters = list(warnings.filters); import labelsets\n"
        "assert labelsets.tags.probable_classes and labelsets.check.check and not hasattr(labelsets, 'nothing')\n"
        "assert warnings.filters == filters"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
