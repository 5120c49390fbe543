"""Call a step's function in this process, for tests that need many small cases."""

import contextlib
import importlib.metadata
import tempfile
from pathlib import Path

import pytest

from enginebuild.core.job import Job
from enginebuild.errors import StepError


def job(tmp_path, params, context=None, warn=print, **inputs):
    folder = Path(tempfile.mkdtemp(dir=tmp_path))
    (folder / "out").mkdir()
    (folder / "scratch").mkdir()
    return Job(params, inputs, folder / "out", folder / "scratch", context or {}, warn=warn)


@contextlib.contextmanager
def skipping_what_rtx_1_4_lacks():
    """.ci/lowest has RTX 1.4, which builds no int8 convolution, and without a GPU no quantised graph at all."""
    try:
        yield
    except StepError as error:
        is_known = any(words in str(error) for words in ("needs a GPU", "lacks int8 ones", "only as quantised values"))
        if is_known and importlib.metadata.version("tensorrt-rtx").startswith("1.4."):
            pytest.skip("tensorrt-rtx 1.4 can't build this quantised graph here")
        raise
