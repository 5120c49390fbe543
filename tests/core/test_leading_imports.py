"""Which of a file's imports are made ahead of its code. tests/e2e/test_warm.py has that in a build."""

import pytest

PROGRAM = """
import sys
from enginebuild.common import leading_imports

path = list(sys.path)
leading_imports.run("models/net.py")
assert sys.path == path
print(*(name for name in ("colorsys", "wave", "helper", "models.net") if name in sys.modules))
"""


@pytest.mark.parametrize(
    ("content", "imported"),
    [
        (b"import colorsys as c\nfrom wave import *\n", "colorsys wave"),
        (b'"""A docstring."""\nfrom __future__ import annotations\nimport colorsys, wave\n', "colorsys wave"),
        (b"\xef\xbb\xbfimport colorsys\r\nimport wave\r\n", "colorsys wave"),
        (b"# coding: latin-1\n# \xe9\nimport colorsys\n", "colorsys"),
        (b"import colorsys, os\nos.environ['A'] = '1'\nimport wave\n", "colorsys"),
        (b"import colorsys\nimport helper\nimport wave\n", "colorsys"),
        (b"import colorsys\nfrom . import helper\nimport wave\n", "colorsys"),
        (b"import colorsys\nimport not_installed\nimport wave\n", "colorsys"),
        (b"import colorsys\ntry:\n    import wave\nexcept ImportError:\n    pass\n", "colorsys"),
        (b"import colorsys\ndef broken(:\n", ""),
    ],
)
def test_it_stops_at_the_first_statement_that_imports_no_library(project, content, imported):
    project.write("models/net.py", content)
    project.write("models/helper.py", "")
    assert project.python(PROGRAM).strip() == imported


@pytest.mark.parametrize("file", ["models/__init__.py", "models/colorsys.py", "colorsys.py"])
def test_nothing_is_imported_ahead_of_a_package_or_a_namesake_of_the_users(project, file):
    project.write("models/net.py", "import colorsys\nimport wave\n")
    project.write(file, "raise SystemExit('this is code of the user')")
    assert project.python(PROGRAM).strip() == ""
