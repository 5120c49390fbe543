"""Call a step's function in this process, for tests that need many small cases."""

import tempfile
from pathlib import Path

from enginebuild.core.job import Job


def job(tmp_path, params, context=None, warn=print, **inputs):
    folder = Path(tempfile.mkdtemp(dir=tmp_path))
    (folder / "out").mkdir()
    (folder / "scratch").mkdir()
    return Job(params, inputs, folder / "out", folder / "scratch", context or {}, warn=warn)
